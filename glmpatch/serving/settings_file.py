"""A server's whole configuration in one file: `glmpatch optimize` writes it, the launcher reads it.

Importing this imports pydantic.
"""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from glmpatch.host import stored
from glmpatch.host.files import write_json

FILE = "settings.json"
_FORMAT = "glmpatch-settings/1"


def _ours(name: str) -> str:
    if not re.fullmatch(r"GLMPATCH(_[A-Z0-9_]+)?", name):
        raise ValueError("only GLMPATCH and GLMPATCH_* can be set here")
    return name


class SettingsFile(BaseModel):
    """`arguments` are the launcher's, with no model, address or key. `about` is for people."""

    model_config = ConfigDict(extra="forbid")

    format: str = _FORMAT
    arguments: list[str] = []
    environment: dict[Annotated[str, AfterValidator(_ours)], str] = {}
    about: dict[str, str] = {}

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump())

    @classmethod
    def load(cls, path: Path) -> "SettingsFile":
        """`path` is the file, or the folder that `glmpatch optimize` wrote it to."""
        return stored.load(cls, path, "settings file", FILE)
