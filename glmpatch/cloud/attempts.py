"""Bounds the GPU time that Modal spends by itself, when it starts a function or a server again."""

from collections.abc import Callable
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.host.files import make_writable, write_atomically

ATTEMPTS = 2


def begin_attempt(record: Path, commit: Callable[[], None], advice: str) -> None:
    """Count an attempt before it is made, since a container that is killed cannot count it after.

    `record` has a line for each earlier attempt, which says how it ended.
    """
    earlier = _lines(record)
    if len(earlier) >= ATTEMPTS:
        raise GlmpatchError(
            f"Not starting after {len(earlier)} failed starts. {earlier[-1]} {advice}"
        )
    make_writable(record.parent)
    write_atomically(record, "\n".join([*earlier, "Its container was preempted or killed."]))
    commit()


def end_attempt(record: Path, cause: str | None) -> None:
    """Say why the latest attempt failed. With None, it does not count."""
    causes = [] if cause is None else [" ".join(cause.split())]
    write_atomically(record, "\n".join([*_lines(record)[:-1], *causes]))


def _lines(record: Path) -> list[str]:
    return record.read_text(encoding="utf-8").splitlines() if record.exists() else []
