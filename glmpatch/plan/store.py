"""Plan files: where they are, and how they are read and written."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.host.files import MissingFileError, UnreadableFileError, replace_file
from glmpatch.plan.entry import Entry, Key

_FORMAT = 1
_SHIPPED = Path(__file__).with_name("shipped")


class NoEntry(GlmpatchError):
    """No plan has a current entry. The message says what is missing, stale or damaged."""


class DamagedPlanError(GlmpatchError):
    """A file that this version cannot read as a plan."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "glmpatch"


def plan_paths(env: Env | None = None) -> list[Path]:
    """The files to search, in order. New entries are written to the first."""
    if chosen := (env or Env.read()).plan:
        return [Path(chosen)]
    return [cache_folder() / "plan.json", *sorted(_SHIPPED.glob("*.json"))]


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
    from glmpatch.plan.document import read_entries  # pydantic, which a trial's process can spare

    try:
        return read_entries(path)
    except MissingFileError:
        return []
    except UnreadableFileError as error:
        raise DamagedPlanError(str(error).rstrip(".")) from error


def write_plan(path: Path, entries: Iterable[Entry]) -> None:
    """Replaces the file in one step, so that readers need no lock."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, [_document(entries)])


@contextlib.contextmanager
def served_copy(entries: Iterable[Entry]) -> Iterator[str]:
    """The path of a plan in this process's memory, for its children to read.

    They agree even if someone tunes while they start, and no folder can lose it.
    """
    with open(os.memfd_create("plan"), "wb", buffering=0) as file:
        file.write(_document(entries))
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _document(entries: Iterable[Entry]) -> bytes:
    document = {"format": _FORMAT, "entries": [asdict(entry) for entry in entries]}
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"
