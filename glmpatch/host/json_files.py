"""The one reader of JSON files. It needs no pydantic, so a start can use it."""

import json
import stat
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError


class UnreadableFileError(GlmpatchError):
    """The message names the file and the cause."""


class MissingFileError(UnreadableFileError):
    """There is no such file."""


def read_json(
    path: Path,
    what: str,
    *,
    utf8_only: bool = False,
    allow_nan: bool = True,
    max_bytes: int | None = None,
) -> dict[str, Any]:
    """The object in a file, which messages call "the `what`".

    Any Unicode form will do, unless `utf8_only`: vLLM reads no other, and no byte order mark.
    """
    name = f"The {what} {path}"
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):  # Reading a pipe would hang.
            raise UnreadableFileError(f"{name} is not a regular file.")
        if max_bytes is not None and found.st_size > max_bytes:
            raise UnreadableFileError(f"{name} is too large to be what its name says.")
        data = path.read_bytes()
        if utf8_only and (encoding := json.detect_encoding(data)) != "utf-8":
            raise UnreadableFileError(
                f"{name} is saved as {encoding}, which vLLM cannot read. "
                "Save it as UTF-8 with no byte order mark."
            )
        content = json.loads(data, parse_constant=None if allow_nan else _refuse_constant)
    except FileNotFoundError as error:
        state = "a broken link" if path.is_symlink() else "missing"
        raise MissingFileError(f"{name} is {state}.") from error
    except OSError as error:
        raise UnreadableFileError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableFileError(f"{name} is damaged, or is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UnreadableFileError(f"{name} does not hold a JSON object.")
    return content


def _refuse_constant(word: str) -> None:
    raise ValueError(f"it holds {word}")
