"""Which rank owns which rows of a step, and how rows travel to their owners and back."""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from vllm.distributed import get_tp_group
from vllm.models.deepseek_v32 import attention
from vllm.v1.attention.ops.shardq import ShardQMetadata

from glmpatch.ops.adoption import Failed
from glmpatch_kernels.indexer.layout import GROUP
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, ROPE


@dataclass(frozen=True)
class Share:
    """One rank's part of a step. It depends on the step's size alone, so a graph can hold it."""

    groups: range  # of GROUP rows each
    rows: torch.Tensor  # int64, rising
    most: int  # rows of any rank


class Links(Protocol):
    def share(self, tokens: int) -> Share:
        """The first call for a size copies to the GPU, so it must precede a graph's capture."""

    def gather(self, own: torch.Tensor, out: torch.Tensor) -> None:
        """Fills each row of `out` from its owner's `own`, which has `most` rows."""

    def to_owners(self, query: torch.Tensor) -> torch.Tensor:
        """From this rank's heads [T, 8, n] to all heads of its own rows."""

    def from_owners(self, own: torch.Tensor, tokens: int) -> torch.Tensor:
        """The other way. The result lasts until the next exchange."""


@dataclass(frozen=True)
class _Deal:
    share: Share
    sharding: ShardQMetadata
    places: torch.Tensor  # of each row, in the ranks' rows laid end to end with `most` for each


class VllmLinks:
    """vLLM's own collectives. The groups are dealt in turn, so a long context's spread evenly."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._group = device, get_tp_group()
        self._deal = functools.cache(self._new_deal)

    def share(self, tokens: int) -> Share:
        return self._deal(tokens).share

    def gather(self, own: torch.Tensor, out: torch.Tensor) -> None:
        torch.index_select(self._group.all_gather(own, 0), 0, self._deal(len(out)).places, out=out)

    def to_owners(self, query: torch.Tensor) -> torch.Tensor:
        return attention.shard_q(query, self._deal(len(query)).sharding)[1]

    def from_owners(self, own: torch.Tensor, tokens: int) -> torch.Tensor:
        return attention.unshard_out(own, self._deal(tokens).sharding, None)

    def _new_deal(self, tokens: int) -> _Deal:
        ranks, rank = self._group.world_size, self._group.rank_in_group
        row = torch.arange(tokens, device="cpu")
        owner = row // GROUP % ranks
        counts, by_owner = owner.bincount(minlength=ranks), owner.argsort(stable=True)
        most, offsets = int(counts.max()), torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        places = owner * most + row // (GROUP * ranks) * GROUP + row % GROUP
        groups = range(rank, -(-tokens // GROUP), ranks)
        return _Deal(
            Share(groups, row[owner == rank].to(self._device), most),
            ShardQMetadata(0, counts.tolist(), by_owner.to(self._device), offsets.to(self._device)),
            places.to(self._device),
        )


def check(
    links: Links, tokens: int, selected: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Sends known rows each way, which also connects the ranks ahead of any graph's capture.

    `dtype` is that of vLLM's queries. All ranks share a seed.
    """
    group, share = get_tp_group(), links.share(tokens)
    shape = (tokens, group.world_size * HEADS, LATENT + ROPE)
    every = torch.randint(16, shape, device=device).bfloat16()
    heads = every.chunk(group.world_size, 1)[group.rank_in_group]
    positions = torch.randint(2**20, (tokens, selected), dtype=torch.int32, device=device)
    own, gathered = positions.new_zeros(share.most, selected), torch.zeros_like(positions)
    own[: len(share.rows)] = positions[share.rows]
    links.gather(own, gathered)
    sent = links.to_owners(heads.contiguous().to(dtype)).bfloat16().clone()
    back = links.from_owners(every[share.rows, :, :LATENT].contiguous(), tokens)
    pairs = (gathered, positions), (sent, every[share.rows]), (back, heads[..., :LATENT])
    if not all(torch.equal(*pair) for pair in pairs):
        raise Failed("rows from other ranks arrived changed")
