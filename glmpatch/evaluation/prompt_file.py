"""Reads a user's prompts: text with one a line, JSON, JSON Lines or a table."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.prompt_layouts import (
    LayoutError,
    Prompt,
    names_a_prompt,
    prompt_of,
    records_in,
)

# Three times the ShareGPT file that benchmarks use.
MAX_BYTES = 2 * 10**9
# Only with ASCII in the list does the library settle for sound UTF-8 before it weighs the others.
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("ascii", "cp1252", "gb18030"),
]
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
# An object, an array of them, or an array of strings that no text follows.
_LIKE_JSON = re.compile(r'(\s*\[)*\s*\{\s*"|\s*\[\s*\n\s*"|\s*\[\s*".*"\s*\]\s*\Z')
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_PADDING = re.compile(r"(?<=[^\x00-\x1f])\x00+$", re.MULTILINE)  # as in fixed-width exports

_Records = Iterator[tuple[str, object]]
"""Each with its place in the file."""


def read_requests(path: Path) -> list[Prompt]:
    """Return the prompts and chats in `path`, of which there is at least one."""
    text, suffix = _read_text(path), path.suffix.lower()
    if suffix in _JSON_SUFFIXES or _LIKE_JSON.match(text):
        records = _json_records(text, path)
    elif suffix in _TABLE_SUFFIXES:
        records = _table_records(text, path)
    else:
        lines = (line.strip("\ufeff").rstrip() for line in text.split("\n"))
        records = ((f"line {number}", line) for number, line in enumerate(lines, 1) if line)
    found, unread = [], []
    for where, record in records:
        try:
            prompt, unread_length = prompt_of(record)
        except LayoutError as error:
            raise GlmpatchError(f"{path}, {where}: {error}") from error
        found.append(prompt)
        if unread_length:
            unread.append(f"{where}: {unread_length}")
    prompts = [prompt for prompt in found if prompt]
    if not prompts:
        raise GlmpatchError(f"{path} holds no prompts.")
    if skipped := len(found) - len(prompts):
        print(f"{path}: left out {skipped:,} chats in which no user speaks.", file=sys.stderr)
    if unread:
        print(
            f"{path}: ignored {len(unread):,} output lengths that are not plain counts, "
            f"first at {unread[0]}.",
            file=sys.stderr,
        )
    return prompts


def read_prompts(path: Path) -> list[str]:
    """The text of each prompt in `path`. A chat's is that of its messages, joined."""
    return [prompt.text for prompt in read_requests(path)]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            if path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise GlmpatchError(f"{path} is over {MAX_BYTES / 1e9:g} GB. Give a sample of it.")
    except OSError as error:
        raise GlmpatchError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    # Not preemptive, since a "charset=" in a prompt says nothing of the file.
    found = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if found is None:
        raise GlmpatchError(f"{path} is not a text file, or is damaged. Save it as UTF-8 text.")
    if found.encoding not in ("ascii", "utf_8") and not found.bom:
        name = found.encoding.upper().replace("_", "-").replace("CP", "Windows-")
        remedy = "If that is wrong, save it as UTF-8 with a byte order mark."
        print(f"Reading {path} as {name}. {remedy}", file=sys.stderr)
    text = re.sub(r"\r+\n|\r", "\n", str(found).lstrip("\ufeff").rstrip("\x1a"))
    if "\0" in text and "\0" in (text := _PADDING.sub("", text)):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GlmpatchError(
            f"{path} is not a text file: line {line} holds a NUL. Save it as UTF-8 text."
        )
    return text


def _json_records(text: str, path: Path) -> _Records:
    """Values may span lines, or stand in one array."""
    decoder = json.JSONDecoder(strict=False)
    end, counted, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise GlmpatchError(f"{path}, line {line}: not valid JSON ({error}).") from error
        records = records_in(value)
        for number, record in enumerate(records, 1):
            yield f"line {line}" + f", item {number}" * (len(records) > 1), record


def _table_records(text: str, path: Path) -> _Records:
    """The header names the columns, and shows the separator."""
    text = text.lstrip("\n")
    csv.field_size_limit(MAX_BYTES)
    first = text.partition("\n")[0]
    try:
        headers = {each: next(csv.reader([first], delimiter=each), []) for each in ",;\t"}
        named = [each for each, header in headers.items() if names_a_prompt(header)]
        separator = max(named or headers, key=lambda each: len(headers[each]))
        header = headers[separator]
        rows = csv.reader(
            io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True
        )
        if not named and len(header) == 1 and " " in first.strip():
            header = ["prompt"]  # One column that starts with a sentence has no header.
        else:
            next(rows, None)
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"line {rows.line_num} has more cells than the first: quote them")
            if any(cell.strip() for cell in row):
                yield f"line {rows.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise GlmpatchError(f"{path} is not a valid table ({error}).") from error
