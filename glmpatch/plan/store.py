"""Plan files: where they are, and how they are read and written."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host.atomic import replace_file
from glmpatch.plan.entry import Entry, Key, Row
from glmpatch.plan.ops import OPS
from glmpatch.plan.shape import Shape

_FORMAT = 1
_SHIPPED = Path(__file__).with_name("shipped")
_NUMBER = (int, float, type(None))
_KEY_TYPES: dict[str, tuple[type, ...]] = {
    "op": (str,),
    "gpu": (str,),
    "shape": (dict,),
    "cache_format": (str, type(None)),
    "libraries": (dict,),
    "source": (str,),
}
_ROW_TYPES: dict[str, tuple[type, ...]] = {
    "tokens": (int,),
    "config": (dict, type(None)),
    "reason": (str,),
    "stock_us": _NUMBER,
    "glmpatch_us": _NUMBER,
    "error": _NUMBER,
}


class NoEntry(GlmpatchError):
    """No plan has a current entry. The message says what is missing, stale or damaged."""


class DamagedPlanError(GlmpatchError):
    """A file that this version cannot read as a plan."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "glmpatch"


def plan_paths() -> list[Path]:
    """The files to search, in order. New entries are written to the first."""
    if chosen := os.environ.get("GLMPATCH_PLAN"):
        return [Path(chosen)]
    return [cache_folder() / "plan.json", *sorted(_SHIPPED.glob("*.json"))]


def lookup(op: str, gpu_name: str, shape: Shape, cache_format: str | None) -> Entry:
    """The current entry for this op on this GPU. Raises `NoEntry` if there is none."""
    return find(Key.current(OPS[op], gpu_name, shape, cache_format), plan_paths())


def find(key: Key, paths: Sequence[Path]) -> Entry:
    """The first entry with exactly this key. Raises `NoEntry` if there is none."""
    problems = []
    for path in paths:
        try:
            entries = read_plan(path)
        except DamagedPlanError as error:
            problems.append(str(error))
            continue
        for entry in entries:
            if entry.key == key:
                return entry
            if entry.key.same_case(key):
                problems.append(f"the plan {path} is stale: {key.changes_since(entry.key)}")
    raise NoEntry("; ".join(problems) or f"no plan covers {key.op} at this shape on {key.gpu}")


def read_plan(path: Path) -> list[Entry]:
    """A file's entries; none if it does not exist."""
    try:
        # Given bytes, json detects BOMs and UTF-16.
        document = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}, not {_FORMAT}")
        return [_parse_entry(entry) for entry in document["entries"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedPlanError(f"the plan {path} is damaged: {cause}") from error


def write_plan(path: Path, entries: Iterable[Entry]) -> None:
    """Replaces the file in one step, so that readers need no lock."""
    document = {"format": _FORMAT, "entries": [asdict(entry) for entry in entries]}
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, [json.dumps(document, indent=1, allow_nan=False).encode(), b"\n"])


def _refuse_constant(word: str) -> None:
    """Python reads NaN and Infinity, but a plan that held one could not be written again."""
    raise ValueError(f"it holds {word}")


def _parse_entry(raw: Any) -> Entry:
    rows = tuple(Row(**_checked(row, _ROW_TYPES)) for row in raw["rows"])
    counts = [row.tokens for row in rows]
    if not counts or counts[0] < 1 or counts != sorted(set(counts)):
        raise ValueError(f"an entry's token counts are {counts}, not positive and ascending")
    return Entry(Key(**_checked(raw["key"], _KEY_TYPES)), rows)


def _checked(raw: Any, types: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    for name, allowed in types.items():
        if type(raw[name]) not in allowed:
            raise ValueError(f"{name} is {raw[name]!r}")
    return {name: raw[name] for name in types}
