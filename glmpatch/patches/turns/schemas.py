"""Finds the types of a tool's arguments. GLM writes a string bare, so only they tell 12 from "12".

Remove when vLLM's `find_tool_properties` follows references and combined schemas.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import regex
from vllm.tool_parsers.utils import coerce_to_schema_type, extract_types_from_schema

_IMPLIED = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("pattern", "minLength", "maxLength"),
}
_FIRST_CHARACTERS = {"object": "{", "array": "[", "boolean": "tf"}


class Arguments:
    """A tool's schema. It comes from a client, so any part of it may be malformed."""

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._objects = list(self._branches([schema]))
        self._known: dict[str, tuple[set[str], list[Any]]] = {}

    def _allowed(self, key: str) -> tuple[set[str], list[Any]]:
        """An argument's types, none if the schema does not say, and its listed values."""
        if key not in self._known:
            declared = [each for schema in self._objects for each in _declared(schema, key)]
            if not declared:
                others = ("additionalProperties", "unevaluatedProperties")
                declared = [schema.get(name) for schema in self._objects for name in others]
            branches = list(self._branches(declared))
            types = {name for each in branches for name in _named(each)}
            if all(self._is_text(each) for each in declared):
                types = {"string"}
            self._known[key] = types, [value for each in branches for value in _listed(each)]
        return self._known[key]

    def _is_text(self, schema: Any) -> bool:
        """Whether it demands a string, whatever its alternatives would allow."""
        demands = self._branches([schema], choices=False)
        return any(each.get("type") == "string" and len(_named(each)) == 1 for each in demands)

    def __contains__(self, key: str) -> bool:
        """Whether the value stays a string, and so may be streamed before it ends."""
        return self._allowed(key)[0] <= {"string"}

    def typed(self, key: str, text: str) -> Any:
        types, listed = self._allowed(key)
        if key in self or ("string" in types and text in listed):
            return text
        if "string" in types:  # Then it is something else only if it is spelt as that in JSON.
            try:
                json.loads(text)
            except ValueError:
                return text
            first = text.lstrip()[0]
            types = {name for name in types if first in _FIRST_CHARACTERS.get(name, first)}
        return coerce_to_schema_type(text, list(types))

    def _branches(
        self, schemas: Iterable[Any], *, choices: bool = True
    ) -> Iterator[dict[str, Any]]:
        """These schemas, and all that they refer to or combine."""
        waiting, seen = list(schemas), set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting += [self._referred(schema), *_part(schema, "allOf", list)]
                if choices:
                    waiting += _part(schema, "anyOf", list) + _part(schema, "oneOf", list)
                    waiting += [schema.get("then"), schema.get("else")]
                    waiting += _part(schema, "dependentSchemas", dict).values()

    def _referred(self, schema: dict[str, Any]) -> Any:
        if not (reference := _part(schema, "$ref", str)):
            return None
        found = self._root
        document, _, pointer = reference.partition("#")
        anchor, *path = unquote(pointer).split("/")
        if not anchor and document in ("", _part(found, "$id", str).rstrip("#")):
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


def _declared(schema: dict[str, Any], key: str) -> list[Any]:
    if key in (properties := _part(schema, "properties", dict)):
        return [properties[key]]
    found = []
    for pattern, each in _part(schema, "patternProperties", dict).items():
        with suppress(regex.error, TimeoutError):  # A client's pattern could take any time.
            found += [each] if regex.search(pattern, key, timeout=0.01) else []
    return found


def _listed(schema: dict[str, Any]) -> Any:
    return [schema["const"]] if "const" in schema else _part(schema, "enum", list)


def _named(schema: dict[str, Any]) -> list[str]:
    """The types that a schema names by itself."""
    if schema.get("type"):
        names = list(extract_types_from_schema({"type": schema["type"]}))
    elif values := _listed(schema):
        names = list(extract_types_from_schema({"enum": values}))
    else:
        names = [name for name, keywords in _IMPLIED.items() if schema.keys() & keywords]
    is_nullable = schema.get("nullable") is True or None in _listed(schema)
    return [*names, "null"] if names and is_nullable else names
