"""The record that a server stopped inside a collective. It keeps the op stock until it is tuned.

A record is an empty file whose name says who waited for whom, so it is never half written.
"""

import contextlib
from pathlib import Path

from glmpatch.errors import printable
from glmpatch.plan.store import cache_folder

_FORMAT = 1


def _folder(op: str) -> Path:
    return cache_folder() / "stalls" / str(_FORMAT) / op


def record(op: str, rank: int, awaited: int) -> Path:
    """Remove the file if the wait ends well."""
    _folder(op).mkdir(parents=True, exist_ok=True)
    (path := _folder(op) / f"rank {rank} waited for rank {awaited}").touch()
    return path


def objection(op: str) -> str | None:
    if not (first := min(_records(op), default=None)):
        return None
    return (
        f"an earlier server stopped while {printable(first.name)}; "
        f"`glmpatch tune --ops {op}` tries it again"
    )


def clear(op: str) -> None:
    for path in _records(op):
        path.unlink(missing_ok=True)


def _records(op: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(_folder(op).iterdir())
    return []
