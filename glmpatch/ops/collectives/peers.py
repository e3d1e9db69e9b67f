"""An op's mailboxes, in memory that every tensor-parallel rank can write."""

import functools
from typing import Any, NamedTuple

import torch
from torch.distributed import _symmetric_memory as symmetric
from vllm.distributed import get_tp_group

from glmpatch.ops.adoption import from_every_rank
from glmpatch.ops.collectives.watchdog import Watchdog
from glmpatch_kernels.exchange.layout import EMPTY, Mailbox, inbox_shape


class Room(NamedTuple):
    """What one mailbox holds from each rank."""

    rows: int
    row_bytes: int


class Team:
    """Making one needs no peer. The first use of `mailboxes` needs them all."""

    def __init__(self, op: str, rooms: tuple[Room, ...], device: torch.device) -> None:
        self._group = get_tp_group()
        shapes = [inbox_shape(self._group.world_size, *room) for room in rooms]
        self._inboxes = [_empty_inbox(shape, device) for shape in shapes]
        self.watchdog = Watchdog(op, self._group.rank_in_group, device)

    @functools.cached_property
    def mailboxes(self) -> tuple[Mailbox, ...]:
        rank, watch = self._group.rank_in_group, self.watchdog.watch
        return tuple(
            Mailbox.create(rank, inbox, _addresses(inbox, self._group), watch)
            for inbox in self._inboxes
        )


team_of = functools.cache(Team)
"""The target and its draft run in turn on one stream, so they share a team."""


def _empty_inbox(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    inbox = symmetric.empty(shape, dtype=torch.int32, device=device)
    torch.cuda.synchronize(device)  # torch may still be zeroing it, on the default stream.
    inbox.fill_(EMPTY)
    torch.cuda.synchronize(device)  # No peer may write before the fill has ended.
    return inbox


def _addresses(inbox: torch.Tensor, group: Any) -> list[int]:
    blocks = symmetric.rendezvous(inbox, group.cpu_group.group_name).buffer_ptrs
    # Newer versions of torch may put several tensors in one block.
    offsets = from_every_rank(inbox.data_ptr() - blocks[group.rank_in_group])
    return [block + offset for block, offset in zip(blocks, offsets, strict=True)]
