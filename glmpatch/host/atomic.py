"""Replaces a file in one step: a reader, or a crash, finds the old content or the new."""

import contextlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """A symbolic link stays a link. Raises OSError, and then leaves no draft behind."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
