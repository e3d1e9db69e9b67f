"""Reads a user's prompts: one a line, or JSON Lines, however an editor saved them."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from glmpatch.errors import GlmpatchError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = ("prompt", "text")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_PADDING = re.compile(r"(?<=[^\x00-\x1f])\x00+$")  # what fixed-width exports put after a text


def read_prompts(path: Path) -> list[str]:
    """Return the prompts in `path`, of which there is at least one."""
    text = _read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        prompts = [_prompt(value, f"{path}, line {line}") for line, value in _values(text, path)]
    else:
        lines = (line.strip("\ufeff") for line in text.split("\n"))
        prompts = [line.rstrip() for line in lines if line.strip()]
    if not prompts:
        raise GlmpatchError(f"{path} holds no prompts.")
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GlmpatchError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
        print(f"{path} is not Unicode: reading it as Windows-1252.", file=sys.stderr)
    lines = [_PADDING.sub("", line) for line in re.split(r"\r*\n|\r", text.rstrip("\x1a"))]
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise GlmpatchError(
                f"{path} is not a text file: line {number} holds a NUL. Save it as UTF-8 text."
            )
    return "\n".join(lines)


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    if 0 in data:
        # With no mark, the zero half of each ASCII character shows the byte order.
        wide = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
        # A stray NUL is no sign of UTF-16: read as that, most spaces would vanish into pairs.
        as_wide, as_bytes = data.decode(wide, errors="replace"), data.decode("latin-1")
        kept, spaces = (sum(map(text.count, " \r\n")) for text in (as_wide, as_bytes))
        if 2 * kept > spaces or (not spaces and as_wide.isascii()):
            return wide
    return "utf-8-sig"


def _values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line. Values may span lines, or stand in one array."""
    decoder = json.JSONDecoder(strict=False)
    end, counted, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise GlmpatchError(f"{path}, line {line}: not valid JSON ({error}).") from error
        for item in value if isinstance(value, list) else [value]:
            yield line, item


def _prompt(value: object, where: str) -> str:
    if isinstance(value, dict):
        fields = {key.strip().lower(): item for key, item in value.items()}
        value = next((fields[key] for key in _PROMPT_KEYS if key in fields), None)
    if not isinstance(value, str) or not value.strip():
        raise GlmpatchError(f'{where}: expected a string, or {{"prompt": "..."}}, not empty.')
    if re.search("[\ud800-\udfff]", value):
        raise GlmpatchError(f"{where}: the prompt holds half of a surrogate pair.")
    return value
