"""A tensor of heads as a kernel's argument."""

from typing import Any, NamedTuple


class Heads(NamedTuple):
    data: Any  # [T, heads, n], its last axis contiguous
    token_stride: int
    head_stride: int
