"""Reads the files that the scripts store for later runs. Each names its format and version."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from glmpatch.errors import GlmpatchError, printable

Stored = TypeVar("Stored", bound=BaseModel)


def load(kind: type[Stored], path: Path, what: str, name_in_folder: str) -> Stored:
    """`path` is the file, or an earlier run's --out. `kind` has a field `format` with a default."""
    expected = kind.model_fields["format"].default
    try:
        path = path / name_in_folder if path.is_dir() else path
        content = json.loads(path.read_bytes())  # Given bytes, json detects BOMs and UTF-16.
    except OSError as error:
        raise GlmpatchError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise GlmpatchError(f"{path} is damaged or is no {what}: {error}.") from error
    if not isinstance(content, dict) or "format" not in content:
        raise GlmpatchError(f"{path} is no {what}.")
    if content["format"] != expected:
        raise GlmpatchError(f"{path} has format {printable(content['format'])}, not {expected}.")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])) or "the top level")
        raise GlmpatchError(f"{path} is damaged at {where}: {first['msg']}.") from error
