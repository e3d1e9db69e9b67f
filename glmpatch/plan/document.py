"""The format of a plan file. Fields that were added to it have defaults."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator

from glmpatch.host.files import read_json, validated
from glmpatch.plan.entry import Entry


class _Plan(BaseModel):
    format: Literal[1]
    entries: list[Entry]

    @field_validator("entries")
    @classmethod
    def _rows_ascend(cls, entries: list[Entry]) -> list[Entry]:
        for counts in ([row.tokens for row in entry.rows] for entry in entries):
            if not counts or counts[0] < 1 or counts != sorted(set(counts)):
                raise ValueError(f"the token counts {counts} are not positive and ascending")
        return entries


def read_entries(path: Path) -> list[Entry]:
    # A plan that held NaN could not be written again.
    return validated(_Plan, read_json(path, "plan", allow_nan=False), path).entries
