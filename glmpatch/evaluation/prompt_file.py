"""Reads a user's prompts: text with one a line, JSON, JSON Lines or a table."""

import csv
import io
import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.prompt_layouts import (
    LayoutError,
    Prompt,
    names_a_prompt,
    prompt_of,
    records_in,
)

# Three times the ShareGPT file that benchmarks use.
MAX_BYTES = 2 * 10**9
_MAX_NOTICES = 10
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
# An object, an array of them, or an array of strings that no text follows.
_LIKE_JSON = re.compile(r'(\s*\[)*\s*\{\s*"|\s*\[\s*\n\s*"|\s*\[\s*".*"\s*\]\s*\Z')
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")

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
    prompts, left_out = [], defaultdict(list)
    for where, record in records:
        try:
            prompt, losses = prompt_of(record)
        except LayoutError as error:
            raise GlmpatchError(f"{path}, {where}: {error}") from error
        prompts += [prompt] if prompt else []
        for loss in losses:
            left_out[loss].append(where)
    if not prompts:
        raise GlmpatchError(f"{path} holds no prompts.")
    for loss, (first, *later) in itertools.islice(left_out.items(), _MAX_NOTICES):
        more = f" and {len(later):,} more" if later else ""
        print(f"{path}, {first}{more}: left out {loss}.", file=sys.stderr)
    return prompts


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            if path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise GlmpatchError(f"{path} is over {MAX_BYTES / 1e9:g} GB. Give a sample of it.")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise GlmpatchError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise GlmpatchError(
            f"{path}, line {line}: this is not {error.encoding.upper()}, so the file is damaged or "
            'in another encoding. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GlmpatchError(f"{path} is no text file: line {line} holds a NUL. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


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
        if not named:
            raise csv.Error(f'no column is named "prompt" in its header, {printable(first, 60)}')
        separator = max(named, key=lambda each: len(headers[each]))
        rows = csv.reader(
            io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True
        )
        header = next(rows)
        asked = [name.strip().lower() for name in header if names_a_prompt([name])]
        if len(set(asked)) < len(asked):
            raise csv.Error("two columns of prompts have one name, so one would be lost")
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"line {rows.line_num} has more cells than the first: quote them")
            if any(cell.strip() for cell in row):
                yield f"line {rows.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise GlmpatchError(f"{path} is not a valid table ({error}).") from error
