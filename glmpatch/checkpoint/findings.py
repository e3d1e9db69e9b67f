"""What the audit and the doctor have to say."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from glmpatch.errors import printable

_NAMES_SHOWN = 5
_MAX_LINE = 600


class Use(StrEnum):
    """A part of a checkpoint that some servers never read."""

    MTP = "mtp"
    INPUT_SCALES = "input_scales"
    TOKENIZER = "tokenizer"


@dataclass(frozen=True)
class Finding:
    """An error or a warning. It matters only to a server that makes all the uses in `only_with`."""

    is_error: bool
    message: str
    tensors: Sequence[str] = ()
    only_with: frozenset[Use] = frozenset()

    def __str__(self) -> str:
        lines = [f"{'error' if self.is_error else 'warning'}: {self.message}"]
        lines += [f"    {name}" for name in self.tensors[:_NAMES_SHOWN]]
        if (more := len(self.tensors) - _NAMES_SHOWN) > 0:
            lines.append(f"    and {more:,} more")
        # Names come from the checkpoint, and must not steer or flood the terminal.
        return "\n".join(printable(line, _MAX_LINE) for line in lines)
