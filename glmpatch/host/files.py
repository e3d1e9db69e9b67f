"""Writes results so that an interruption leaves either the old file or the new one."""

import json
import tempfile
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.host.atomic import replace_file


def make_writable(folder: Path) -> Path:
    """Create `folder` and prove that it takes files, before any GPU time is spent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise GlmpatchError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
    return folder


def write_atomically(path: Path, text: str) -> None:
    try:
        replace_file(path, [text.encode(errors="backslashreplace")])
    except OSError as error:
        raise GlmpatchError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: object) -> None:
    """JSON has no NaN or infinity, so those become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_atomically(path, json.dumps(finite, indent=1) + "\n")
