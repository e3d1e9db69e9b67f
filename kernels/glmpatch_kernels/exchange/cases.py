"""Mailboxes on one device, for checks and benchmarks."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from glmpatch_kernels.exchange import op, reference
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.exchange.layout import EMPTY, Mailbox, Watch, inbox_shape
from glmpatch_kernels.exchange.op import Phases

Result = TypeVar("Result")
_PATIENCE_S = 10.0


def _inbox(ranks: int, rows: int, row_bytes: int, device: str) -> torch.Tensor:
    return torch.full(inbox_shape(ranks, rows, row_bytes), EMPTY, dtype=torch.int32, device=device)


def local_mailboxes(ranks: int, rows: int, row_bytes: int, device: str) -> list[Mailbox]:
    """Those of all ranks."""
    inboxes = [_inbox(ranks, rows, row_bytes, device) for _ in range(ranks)]
    addresses = [inbox.data_ptr() for inbox in inboxes]
    return [
        Mailbox.create(rank, inbox, addresses, Watch.create(_PATIENCE_S, device))
        for rank, inbox in enumerate(inboxes)
    ]


def mirror(ranks: int, rows: int, row_bytes: int, device: str, latency_ns: int = 0) -> Mailbox:
    """Rank 0's, where each peer answers with the row that it was sent."""
    inbox = _inbox(ranks, rows, row_bytes, device)
    addresses = [inbox[0, peer].data_ptr() for peer in range(ranks)]
    return Mailbox.create(0, inbox, addresses, Watch.create(_PATIENCE_S, device), latency_ns)


def in_phases(mailboxes: list[Mailbox], call: Callable[[Mailbox, Phases], Result]) -> list[Result]:
    """Every rank's result. All send before any waits, so it cannot deadlock."""
    for mailbox in mailboxes:
        call(mailbox, Phases.SEND)
    return [call(mailbox, Phases.RECEIVE) for mailbox in mailboxes]


def random_terms(
    ranks: int, tokens: int, hidden: int, device: str | torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """BF16 partial sums [ranks, T, hidden] and a residual, from torch's global generator."""
    terms = torch.randn(ranks + 1, tokens, hidden, device=device).bfloat16()
    return terms[:-1], terms[-1]


def rehearse_all_reduce(config: AllReduceConfig, ranks: int, rows: int, hidden: int) -> None:
    """Call the op on meta tensors, which inside `compile_only` compiles its kernels."""
    mailbox = mirror(ranks, rows, 2 * hidden, "meta")
    _, x = random_terms(ranks, 1, hidden, "meta")
    for residual in (x, None):
        op.all_reduce_norm(x, residual, x[0], 1e-5, mailbox, config)
    if config.push:
        op.all_reduce_norm(x, x, x[0], 1e-5, mailbox, config, Phases.RECEIVE)


def rehearse_rows(config: RowsConfig, ranks: int, rows: int, row_bytes: int) -> None:
    """Both directions are one kernel."""
    x = torch.empty(ranks, row_bytes, dtype=torch.uint8, device="meta")
    op.to_owners(x, 1, mirror(ranks, rows, row_bytes, "meta"), config)


def self_check() -> Iterator[tuple[str, float]]:
    """Errors against FP32, at sizes that the interpreter runs in seconds."""
    partials, residual = random_terms(8, 2, 768, "cpu")
    shared = residual, residual[0], 1e-5

    def run(mailbox: Mailbox, phases: Phases) -> tuple[torch.Tensor, torch.Tensor]:
        own = partials[mailbox.rank]
        return op.all_reduce_norm(own, *shared, mailbox, AllReduceConfig(), phases)

    found = in_phases(local_mailboxes(8, 2, 2 * 768, "cpu"), run)[-1]
    yield "all-reduce", reference.error(found, reference.all_reduce_norm(partials, *shared))
