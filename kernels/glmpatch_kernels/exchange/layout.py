"""Mailboxes: what a rank needs to push rows to its peers, and to collect theirs.

A sender stores a row straight into a slot of its peer's inbox, and never waits. The peer polls the
slot until no word of it is `EMPTY`, and empties it again. Every word is its own flag, since a wide
store need not arrive whole.

Each row alternates between two slots. That is enough because exchanges are symmetric: a rank sends
a row's generation g + 2 only after it has received that row's g + 1 from the same peer, who by then
has emptied g. Rows count their generations apart and on the GPU, so graphs of any sizes may take
turns. All ranks must make the same calls in the same order, and a mailbox serves one stream.

An all-reduce's rows are sent by its own kernel or by the GEMM before it, through the `Outbox`.
Peers cannot tell which, so ranks need not agree on that.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from glmpatch_kernels._outbox import EMPTY as EMPTY
from glmpatch_kernels._outbox import Outbox as Outbox
from glmpatch_kernels._outbox import Route

GENERATIONS = 2
RUN = 4
"""Words in one store."""
NOTICE_S = 1.0
"""A kernel that has waited this long tells the host for whom."""


def inbox_shape(ranks: int, rows: int, row_bytes: int) -> tuple[int, int, int, int]:
    """In int32 words: generation, sender, row, word. An inbox starts full of `EMPTY`."""
    if row_bytes % (4 * RUN):
        raise ValueError(f"a row of {row_bytes} bytes is not a multiple of {4 * RUN}")
    return GENERATIONS, ranks, rows, row_bytes // 4


@dataclass(frozen=True)
class Watch:
    """How a kernel's wait is bounded, and how the host sees it."""

    awaited: torch.Tensor  # int32 [1] in pinned memory: 0, or 1 + the rank that is late
    patience_ns: torch.Tensor  # int64 [1]: a longer wait traps, which ends the CUDA context

    @classmethod
    def create(cls, patience_s: float, device: torch.device | str) -> Self:
        patience = torch.tensor([int(patience_s * 1e9)], device=device)
        awaited = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=patience.is_cuda)
        return cls(awaited, patience)


@dataclass(frozen=True)
class Mailbox:
    """One rank's end."""

    rank: int
    inbox: torch.Tensor  # int32, of `inbox_shape`
    addresses: torch.Tensor  # int64 [ranks]: every rank's inbox, as this rank reaches it
    # int32 [rows, ranks]. Each block of a swap has its own count; an all-reduce uses the first.
    generations: torch.Tensor
    sent_ns: torch.Tensor  # int64 [1]: when a push ended, from which `latency_ns` counts
    watch: Watch
    latency_ns: int = 0  # added to every exchange, where one GPU models a node

    @classmethod
    def create(
        cls, rank: int, inbox: torch.Tensor, addresses: list[int], watch: Watch, latency_ns: int = 0
    ) -> Self:
        ranks, rows = inbox.shape[1:3]
        if len(addresses) != ranks or not 0 <= rank < ranks:
            raise ValueError(f"rank {rank} of {len(addresses)} does not fit an inbox for {ranks}")
        if any(address % (4 * RUN) for address in addresses):
            raise ValueError(f"every inbox must start at a multiple of {4 * RUN} bytes")
        peers = torch.tensor(addresses, device=inbox.device)
        own = inbox.new_zeros(rows, ranks), peers.new_zeros(1)
        return cls(rank, inbox, peers, *own, watch, latency_ns)

    @cached_property
    def outbox(self) -> Outbox:
        sent_ns, odd_bytes = self.sent_ns if self.latency_ns else None, self.inbox[0].nbytes
        own_bytes = self.rank * odd_bytes // self.ranks
        route = Route(self.addresses, self.generations, sent_ns, own_bytes, odd_bytes)
        return Outbox(route, self.rows, 2 * self.words)

    @property
    def ranks(self) -> int:
        return self.inbox.shape[1]

    @property
    def rows(self) -> int:
        return self.inbox.shape[2]

    @property
    def words(self) -> int:
        return self.inbox.shape[3]
