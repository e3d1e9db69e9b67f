"""Reads a YAML file of the kind that `vllm serve --config` takes.

It works on YAML's nodes, which keep a value's text. Loaded, `010` would be 8 and `1.10` be 1.1.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from glmpatch.errors import GlmpatchError, printable
from glmpatch.serving.flags import Flag, parse_flags

# Linux takes no longer argument. It holds for the file, and for its aliases written out.
_MAX_BYTES = 128 * 1024
_TAG = "tag:yaml.org,2002:"
_KINDS = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")
_BOOLEANS = yaml.SafeLoader.bool_values
# In decimal, and with no leading zero: YAML's other numbers, such as 010 and 1:30, stay text.
_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def read_config(path: Path, *, refuse_unknown: bool = True) -> list[Flag]:
    try:
        with path.open("rb") as file:  # It may be a pipe, which has no size to ask for.
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise GlmpatchError(f"it is larger than {_MAX_BYTES // 1024} KiB")
        root = yaml.compose(data, yaml.SafeLoader)
        if root is None or _kind(root) == "null":
            return []
        _check_size(root)
        flags = [_flag(key, node, refuse_unknown) for key, node in _entries(root).items()]
        _check_unique([each.name for each in flags])
        return flags
    except OSError as error:
        cause = str(error.strerror)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = f": {error.problem}" if isinstance(error, yaml.scanner.ScannerError) else ""
        cause = f"it is not valid YAML{where}{problem}"
    except RecursionError:
        cause = "it is nested too deeply"
    except (GlmpatchError, yaml.YAMLError, ValueError) as error:
        cause = str(error)
    raise GlmpatchError(f"cannot read {path}: {cause}")


def _flag(key: str, node: Node, refuse_unknown: bool) -> Flag:
    """One line. Only the option's name is respelled, never a dotted key or a value."""
    if not re.fullmatch(r"[A-Za-z][\w-]*(\.[^=\s]*)?", key):
        raise GlmpatchError(f"{printable(key.partition('=')[0])!r} is no flag's name")
    (named,) = parse_flags([f"--{key}"], refuse_unknown=refuse_unknown)
    count, *kind = named.takes
    if _kind(node) == "null":  # vLLM would pass on the text None, even as an API key.
        raise GlmpatchError(f"{key} has no value. Give it one, or remove the line.")
    if "." in key:
        value = _json(node)
        return named._replace(values=(value if isinstance(value, str) else _dumped(value),))
    if isinstance(node, MappingNode) or (isinstance(node, SequenceNode) and kind == ["json"]):
        return named._replace(values=(_dumped(_json(node)),))
    if isinstance(node, SequenceNode):
        return named._replace(values=tuple(map(_text, node.value))) if node.value else _off(named)
    word = node.value.lower() if _kind(node) == "bool" else None
    if word in _BOOLEANS and (count in "0*" or word == "false" or (count, word) == ("?", "true")):
        return named if _BOOLEANS[word] else _off(named)
    if count == "1" and word in ("true", "no", "off"):
        raise GlmpatchError(f"{key} takes a value. Write false to leave it out, or quote {word}.")
    if kind[:1] == ["number"] and _NUMBER.fullmatch(node.value):  # vLLM's int() cannot read 1e5.
        return named._replace(values=(_whole(node.value),))
    return named._replace(values=(node.value,))


def _off(named: Flag) -> Flag:
    opposite = named.name[5:] if named.name.startswith("--no-") else f"no-{named.name[2:]}"
    return parse_flags([f"--{opposite}"], refuse_unknown=False)[0]


def _whole(number: str) -> str:
    is_whole = "e" in number.lower() and float(number).is_integer()
    return str(int(float(number))) if is_whole else number


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        return _dumped(_json(node))
    if _kind(node) == "null":
        raise GlmpatchError(f"a list has an item with no value, at line {node.start_mark.line + 1}")
    return str(node.value)


def _json(node: Node) -> Any:
    if isinstance(node, MappingNode):
        return {key: _json(each) for key, each in _entries(node).items()}
    if isinstance(node, SequenceNode):
        return list(map(_json, node.value))
    kind, text = _kind(node), node.value
    if kind == "null" and not text:
        raise GlmpatchError(f"line {node.start_mark.line + 1} has no value. Give one, or null.")
    if kind in ("null", "bool"):
        return _BOOLEANS.get(text.lower())
    is_bare = isinstance(node, ScalarNode) and not node.style
    if is_bare and _NUMBER.fullmatch(text) and (kind != "str" or "e" in text.lower()):
        return int(text) if kind == "int" else float(text)
    return text


def _dumped(value: Any) -> str:
    return json.dumps(value, allow_nan=False)


def _entries(node: Node) -> dict[str, Node]:
    """A mapping's own entries, over those that `<<` merges into it."""
    if not isinstance(node, MappingNode) or not all(
        isinstance(k, ScalarNode) for k, _ in node.value
    ):
        raise GlmpatchError(f"line {node.start_mark.line + 1} is not of the form `flag: value`")
    _check_unique([key.value for key, _ in node.value])
    entries: dict[str, Node] = {}
    for key, value in node.value:
        if _kind(key) != "merge":
            entries[key.value] = value
            continue
        for source in value.value if isinstance(value, SequenceNode) else [value]:
            entries = _entries(source) | entries
    return entries


def _check_unique(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise GlmpatchError(f"{printable(name)} is there twice. Keep one, or make a list.")
        seen.add(name)


def _check_size(root: Node) -> None:
    """An alias can repeat a node that repeats others, or that holds the alias itself."""
    waiting, size = [root], 0
    while waiting:
        node = waiting.pop()
        size += len(node.value) or 1
        if size > _MAX_BYTES:
            raise GlmpatchError(f"its aliases make it larger than {_MAX_BYTES // 1024} KiB")
        if _kind(node) not in _KINDS:
            raise GlmpatchError(
                f"line {node.start_mark.line + 1} has a tag that means nothing here"
            )
        if isinstance(node, MappingNode):
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, SequenceNode):
            waiting += node.value


def _kind(node: Node) -> str:
    return str(node.tag).removeprefix(_TAG)
