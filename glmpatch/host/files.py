"""Reads and writes files. A reader, or a crash, finds a file's old content or its new."""

import contextlib
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from glmpatch.errors import GlmpatchError, printable

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")


class UnreadableFileError(GlmpatchError):
    """The message names the file and the cause."""


class MissingFileError(UnreadableFileError):
    """There is no such file."""


def make_writable(folder: Path) -> Path:
    """Create `folder` and prove that it takes files, before any GPU time is spent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise GlmpatchError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
    return folder


def replace_file(path: Path, chunks: Iterable[bytes], *, private: bool = False) -> None:
    """A symbolic link stays a link. Raises OSError, and then leaves no draft behind.

    Only its owner can open a `private` file, or its draft.
    """
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    try:
        replace_file(path, [text.encode(errors="backslashreplace")], private=private)
    except OSError as error:
        raise GlmpatchError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: object, *, private: bool = False) -> None:
    """JSON has no NaN or infinity, so those become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_atomically(path, json.dumps(finite, indent=1) + "\n", private=private)


def file_size(path: Path, what: str = "file") -> int:
    """Refuses all but a regular file, or a link to one: reading a pipe would hang."""
    try:
        found = path.stat()
    except FileNotFoundError as error:
        state = "a broken link" if path.is_symlink() else "missing"
        raise MissingFileError(f"The {what} {path} is {state}.") from error
    except OSError as error:
        raise UnreadableFileError(f"The {what} {path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(found.st_mode):
        raise UnreadableFileError(f"The {what} {path} is not a regular file.")
    return found.st_size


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
    name, size = f"The {what} {path}", file_size(path, what)
    if max_bytes is not None and size > max_bytes:
        raise UnreadableFileError(f"{name} is too large to be what its name says.")
    try:
        data = path.read_text("utf-8") if utf8_only else path.read_bytes()
        content = json.loads(data, parse_constant=None if allow_nan else _refuse_constant)
    except OSError as error:
        raise UnreadableFileError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        form = " in UTF-8 with no byte order mark, as vLLM needs" if utf8_only else ""
        raise UnreadableFileError(
            f"{name} is damaged, or is not valid JSON{form}: {error}."
        ) from error
    if not isinstance(content, dict):
        raise UnreadableFileError(f"{name} does not hold a JSON object.")
    return content


def _refuse_constant(word: str) -> None:
    raise ValueError(f"it holds {word}")


def read_stored(kind: type[Model], path: Path, what: str, name_in_folder: str) -> Model:
    """What an earlier run stored. `path` is the file, or that run's --out.

    `kind` has a field `format`: a Literal of the formats that it reads, or one with a default.
    """
    field = kind.model_fields["format"]
    known = get_args(field.annotation) or (field.default,)
    path = path / name_in_folder if os.path.isdir(path) else path
    content = read_json(path, what)
    if "format" not in content:
        raise UnreadableFileError(f"{path} is no {what}.")
    if content["format"] not in known:
        found, wanted = printable(content["format"]), " or ".join(map(str, known))
        raise UnreadableFileError(f"{path} has format {found}, not {wanted}.")
    return validated(kind, content, path)


def validated(kind: type[Model], content: object, path: Path) -> Model:
    """`content`, which was read from `path`, as a `kind`."""
    from pydantic import ValidationError

    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])) or "the top level")
        raise UnreadableFileError(f"{path} is damaged at {where}: {first['msg']}.") from error
