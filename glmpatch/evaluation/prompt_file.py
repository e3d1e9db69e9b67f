"""Reads a user's prompts: text with one a line, JSON, JSON Lines or a table.

A log may be gigabytes, so the file is never held whole.
"""

import csv
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.conversations import grouped
from glmpatch.evaluation.prompt_layouts import (
    LISTS,
    Prompt,
    names_a_prompt,
    prompts_in,
    records_in,
)
from glmpatch.evaluation.request_bodies import Json, LayoutError

# Three times the ShareGPT file that benchmarks use.
MAX_BYTES = 2 * 10**9
# The longest record, in characters: four times what the longest context holds.
_WINDOW = 2**24
_MAX_NOTICES = 30
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUMS = ("total", "subtotal", "grand total")
# An object, an array of them, or an array of strings that no text follows.
_LIKE_JSON = re.compile(r'(\s*\[)*\s*\{\s*"|\s*\[\s*\n\s*"|\s*\[\s*".*"\s*\]\s*\Z')
_BETWEEN_VALUES, _BETWEEN_ITEMS = re.compile(r"[\s\ufeff]*"), re.compile(r"[\s,]*")
_OPENS_A_LIST = re.compile(rf'(\{{[^{{\[]*?"({"|".join(LISTS)})"\s*:\s*)?\[')

_Records = Iterator[tuple[str, object]]
"""Each with its place in the file."""


def read_requests(path: Path) -> list[Prompt]:
    """Return the conversations in `path`, of which there is at least one."""
    first: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def requests() -> Iterator[tuple[Prompt, list[Json]]]:
        for where, record in _records(path):
            notes: list[str] = []
            try:
                yield from prompts_in(record, where, notes)
            except LayoutError as error:
                raise GlmpatchError(f"{path}, {where}: {error}") from error
            for note in dict.fromkeys(notes):
                first.setdefault(note, where)
                counts[note] += 1

    conversations = grouped(requests())
    for note, where in itertools.islice(first.items(), _MAX_NOTICES):
        more = f" and {counts[note] - 1:,} more" if counts[note] > 1 else ""
        print(f"{path}, {where}{more}: {note}.", file=sys.stderr)
    if len(first) > _MAX_NOTICES:
        print(f"{path}: left out {len(first) - _MAX_NOTICES:,} more kinds.", file=sys.stderr)
    if not conversations:
        raise GlmpatchError(f"{path} holds no prompts.")
    return conversations


def _records(path: Path) -> _Records:
    lines, suffix = _lines(path), path.suffix.lower()
    head = _read(lines, _WINDOW)
    lines = itertools.chain(head, lines)
    if suffix in _JSON_SUFFIXES or _LIKE_JSON.match("".join(head)):
        return _json_records(lines, path)
    if suffix in _TABLE_SUFFIXES:
        return _table_records(lines, path)
    stripped = (line.lstrip("\ufeff").rstrip() for line in lines)
    return ((f"line {number}", line) for number, line in enumerate(stripped, 1) if line)


def _lines(path: Path) -> Iterator[str]:
    """One that is longer than the window comes in pieces."""
    number, size = 1, 0
    try:
        with path.open("rb") as file:
            stated, encoding = path.stat().st_size, json.detect_encoding(file.peek(4))
            text = io.TextIOWrapper(file, encoding, newline="\n")
            while piece := text.readline(_WINDOW):
                if max(stated, size := size + len(piece)) > MAX_BYTES:  # A pipe states no size.
                    raise GlmpatchError(f"{path} is over {MAX_BYTES / 1e9:g} GB. Give a sample.")
                piece = piece.rstrip("\x1a")
                for line in (
                    io.StringIO(re.sub("\r+\n", "\n", piece), None) if "\r" in piece else [piece]
                ):
                    if "\0" in line:
                        raise GlmpatchError(
                            f"{path} is no text file: line {number} holds a NUL. Save it as UTF-8."
                        )
                    yield line.lstrip("\ufeff") if number == 1 else line
                    number += line.endswith("\n")
    except OSError as error:
        raise GlmpatchError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise GlmpatchError(
            f"{path}, line {number}: this is not {error.encoding.upper()}, so the file is damaged "
            'or in another encoding. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from error


def _read(lines: Iterator[str], characters: int) -> list[str]:
    """At least so many, or all that are left."""
    found = []
    while characters > 0 and (line := next(lines, None)) is not None:
        found.append(line)
        characters -= len(line)
    return found


def _json_records(lines: Iterator[str], path: Path) -> _Records:
    """Values may span lines. A list that is longer than the window is read item by item."""
    decoder = json.JSONDecoder(strict=False)
    text, start, end, line, more = "", 0, 0, 1, True
    opening, item = "", 0  # Of such a list.
    while True:
        if gap := (_BETWEEN_ITEMS if opening else _BETWEEN_VALUES).match(text, end):
            end = gap.end()
        line, start = line + text.count("\n", start, end), end
        if more and len(text) - start < _WINDOW:
            more = bool(added := _read(lines, _WINDOW // 2))
            text, start, end = "".join([text[start:], *added]), 0, 0
            continue
        if opening and text.startswith("]", start):  # What is around the list is read without it.
            text, start, end, opening = opening + text[start:], 0, 0, ""
        if start == len(text) and not opening:
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if more and not opening and (found := _OPENS_A_LIST.match(text, start)):
                opening, end = found[0], found.end()
                continue
            line += text.count("\n", start, getattr(error, "pos", start) - 1)
            cause = f"{getattr(error, 'msg', error)}" + f", or over {_WINDOW:,} characters" * more
            raise GlmpatchError(f"{path}, line {line}: not valid JSON ({cause}).") from error
        if opening:
            yield f"line {line}, item {(item := item + 1)}", value
            continue
        records = records_in(value)
        for number, record in enumerate(records, 1):
            yield f"line {line}" + f", item {number}" * (len(records) > 1), record


def _table_records(lines: Iterator[str], path: Path) -> _Records:
    """The header names the columns, and shows the separator."""
    csv.field_size_limit(_WINDOW)
    first = next((line for line in lines if line != "\n"), "")
    try:
        headers = {each: next(csv.reader([first], delimiter=each), []) for each in ",;\t"}
        named = [each for each, header in headers.items() if names_a_prompt(header)]
        if not named:
            shown = printable(first.rstrip(), 60)
            raise csv.Error(f'no column is named "prompt" in its header, {shown}')
        separator = max(named, key=lambda each: len(headers[each]))
        rows = csv.reader(
            itertools.chain([first], lines), delimiter=separator, strict=True, skipinitialspace=True
        )
        header = [name.strip() or f"column {n}" for n, name in enumerate(next(rows), 1)]
        if len({name.lower() for name in header}) < len(header):
            raise csv.Error("two columns have one name, so one would be lost")
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"line {rows.line_num} has more cells than the first: quote them")
            if row[1:] and row[0].strip().lower() in _SUMS:
                raise csv.Error(f"line {rows.line_num} adds up the others: remove it")
            if any(cell.strip() for cell in row):
                yield f"line {rows.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise GlmpatchError(f"{path} is not a valid table ({error}).") from error
