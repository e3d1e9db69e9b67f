"""What each row of a step attends to, and the step's own queries and keys."""

from dataclasses import dataclass
from typing import Self

import torch

NOPE = 192
VALUE = 256


@dataclass(frozen=True)
class Rows:
    """int32 [T] each. Padding has no keys.

    A prompt that is short enough to attend to all its keys reads those of this step in BF16, as
    vLLM's dense attention does. Every other key comes from the cache.
    """

    requests: torch.Tensor  # its row of the page table
    contexts: torch.Tensor  # its keys, up to and including its own
    cached: torch.Tensor  # the first of those, which it reads from the cache
    first: torch.Tensor  # the row at which the others begin, or T if there are none

    @classmethod
    def of(
        cls, starts: torch.Tensor, lengths: torch.Tensor, tokens: int, decode: int, selected: int
    ) -> Self:
        """Works it out on the device, so that a graph which holds this call is never stale.

        `starts` [requests + 1] has each request's first row, and `lengths` [requests] its context
        after the step. Unused requests have no rows. A request that adds at most `decode` tokens
        to a context is no prompt.
        """
        row = torch.arange(tokens, dtype=torch.int32, device=starts.device)
        ends = starts[1:]
        request = torch.searchsorted(ends, row, right=True, out_int32=True).clamp(max=len(ends) - 1)
        start, end, length = starts[request], ends[request], lengths[request]
        real, before = row < end, length - (end - start)
        own = real & (length <= selected) & ((end - start > decode) | (before == 0))
        context = (before + row - start + 1) * real
        return cls(request, context, before.where(own, context), start.where(own, tokens))


@dataclass(frozen=True)
class Queries:
    """BF16, with any strides but a contiguous last axis."""

    nope: torch.Tensor  # [T, 8, NOPE]
    latent: torch.Tensor  # [T, 8, 512]: `nope` through W_UK
    rope: torch.Tensor  # [T, 8, 64], rotated


@dataclass(frozen=True)
class OwnKeys:
    """This step's keys, contiguous."""

    heads: torch.Tensor  # BF16 [T, 8, NOPE + VALUE]: the latent through kv_b_proj
    rope: torch.Tensor  # BF16 [T, 64], rotated
    first: torch.Tensor  # `Rows.first`
