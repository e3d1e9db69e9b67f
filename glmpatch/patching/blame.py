"""Tells the launcher on which patch's behalf this process is working, in case the start fails."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from glmpatch.patching.builtin import RECEIPTS_VARIABLE

_open: list[dict[str, object]] = []


@contextlib.contextmanager
def on(patch: str, doing: str, limit_s: float | None = None) -> Iterator[None]:
    """The patch is at fault if the process raises out of this, dies in it, or outstays `limit_s`.

    `doing` reads as in "while capturing its graphs". Of nested ones, the innermost counts.
    """
    _open.append({"patch": patch, "doing": doing, "limit_s": limit_s, "since": time.monotonic()})
    _report()
    try:
        yield
    finally:
        _open.pop()
    _report()


def _report() -> None:
    if folder := os.environ.get(RECEIPTS_VARIABLE):
        with contextlib.suppress(OSError):
            Path(folder, f"{os.getpid()}.blame").write_text(json.dumps(_open))
