"""Reads the files that the scripts store for later runs. Each names its format and version."""

import os
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError

from glmpatch.errors import printable
from glmpatch.host.json_files import UnreadableFileError, read_json

Stored = TypeVar("Stored", bound=BaseModel)


def load(kind: type[Stored], path: Path, what: str, name_in_folder: str) -> Stored:
    """`path` is the file, or an earlier run's --out.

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


def validated(kind: type[Stored], content: object, path: Path) -> Stored:
    """`content`, which was read from `path`, as a `kind`."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])) or "the top level")
        raise UnreadableFileError(f"{path} is damaged at {where}: {first['msg']}.") from error
