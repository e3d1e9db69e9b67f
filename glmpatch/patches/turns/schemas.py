"""Finds the types of a tool's arguments. GLM writes a string bare, so only they tell 12 from "12".

Remove when vLLM's `find_tool_properties` follows references and combined schemas.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from vllm.tool_parsers.utils import coerce_to_schema_type, extract_types_from_schema

_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
_FIRST_CHARACTERS = {"object": "{", "array": "[", "boolean": "tf"}


class Arguments:
    """A tool's schema. It comes from a client, so any part of it may be malformed."""

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._objects = list(self._branches([schema]))
        self._types: dict[str, set[str]] = {}

    def types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        if key not in self._types:
            declared = [_part(each, "properties", dict).get(key) for each in self._objects]
            if all(each is None for each in declared):
                # A client's pattern could take any time to match, so each counts for every key.
                for each in self._objects:
                    declared += _part(each, "patternProperties", dict).values()
                    declared.append(each.get("additionalProperties"))
            self._types[key] = {name for each in self._branches(declared) for name in _named(each)}
        return self._types[key]

    def __contains__(self, key: str) -> bool:
        """Whether the value stays a string, and so may be streamed before it ends."""
        return self.types(key) <= {"string"}

    def typed(self, key: str, text: str) -> Any:
        if key in self:
            return text
        types = self.types(key)
        if "string" in types:  # Then it is something else only if it is spelt as that in JSON.
            try:
                json.loads(text)
            except ValueError:
                return text
            first = text.lstrip()[0]
            types = {name for name in types if first in _FIRST_CHARACTERS.get(name, first)}
        return coerce_to_schema_type(text, list(types))

    def _branches(self, schemas: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """These schemas, and all that they refer to or combine."""
        waiting, seen = list(schemas), set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting += [self._referred(schema), schema.get("then"), schema.get("else")]
                for keyword in ("allOf", "anyOf", "oneOf"):
                    waiting += _part(schema, keyword, list)

    def _referred(self, schema: dict[str, Any]) -> Any:
        if not (reference := _part(schema, "$ref", str)):
            return None
        found = self._root
        start, *path = unquote(reference).split("/")
        if start == "#":
            for step in path:
                parts = {str(i): v for i, v in enumerate(found)} if type(found) is list else found
                name = step.replace("~1", "/").replace("~0", "~")
                found = parts.get(name) if isinstance(parts, dict) else None
            return found
        for each in (_part(found, "$defs", dict) | _part(found, "definitions", dict)).values():
            if reference in (_part(each, "$id", str), "#" + _part(each, "$anchor", str)):
                return each
        return None


def value_format(original: Callable[..., Any]) -> Callable[..., Any]:
    """`true` is the schema of any value. Remove when vLLM's grammar does not fail on it."""
    return lambda prop: original(prop if isinstance(prop, dict) else {})


def _part(schema: Any, keyword: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is missing or of another kind."""
    found = schema.get(keyword) if isinstance(schema, dict) else None
    return found if isinstance(found, kind) else kind()


def _named(schema: dict[str, Any]) -> list[str]:
    """The types that a schema names by itself."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if schema.get("type") or values:
        names = list(extract_types_from_schema({"type": schema.get("type"), "enum": values}))
    else:
        names = [name for keyword, name in _IMPLIED.items() if keyword in schema]
    return [*names, "null"] if names and schema.get("nullable") is True else names
