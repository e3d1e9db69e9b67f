"""Exchanges in one launch each. All are safe to capture in a CUDA graph, and every wait is bounded.

Where rows have an owner, each rank owns a `share` of adjacent ones; the last ranks may own fewer.
`phases` lets one stream play all ranks: first every rank's SEND, then every rank's RECEIVE.
"""

import enum
from typing import Any, NamedTuple

import torch

from glmpatch_kernels.arguments import require_tensor
from glmpatch_kernels.exchange import _kernels, _mail
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.exchange.layout import Mailbox
from glmpatch_kernels.launching import launch


class Phases(enum.Flag):
    SEND = enum.auto()
    RECEIVE = enum.auto()
    BOTH = SEND | RECEIVE


def all_reduce_norm(
    partial: torch.Tensor,
    residual: torch.Tensor | None,
    gain: torch.Tensor,
    eps: float,
    mailbox: Mailbox,
    config: AllReduceConfig,
    phases: Phases = Phases.BOTH,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The RMS norm of (all ranks' `partial` + `residual`), and that sum: fresh BF16 [T, hidden].

    Sums are in FP32 and in the order of the ranks, so every rank gets the same bits. If
    `partial` was pushed to the mailbox's outbox, it is not sent again.
    """
    shape = (len(partial), 2 * mailbox.words)
    require_tensor("partial", partial, torch.bfloat16, shape)
    require_tensor("gain", gain, torch.bfloat16, shape[1:])
    if residual is not None:
        require_tensor("residual", residual, torch.bfloat16, shape)
    if Phases.SEND in phases and mailbox.outbox.finish(partial):
        phases &= ~Phases.SEND
    normed, summed = torch.empty_like(partial), torch.empty_like(partial)
    tensors = (partial, residual, gain, normed, summed)
    launch(
        _kernels.all_reduce_norm,
        (_checked(len(partial), mailbox),),
        _post(mailbox),
        *(None if tensor is None else tensor.view(torch.int32) for tensor in tensors),
        eps=eps,
        RELEASE_EARLY=config.release_early,
        **_settings(mailbox, config.warps, phases),
    )
    return normed, summed


def owned(rows: int, share: int, rank: int) -> slice:
    return slice(min(rank * share, rows), min((rank + 1) * share, rows))


def to_owners(
    x: torch.Tensor, share: int, mailbox: Mailbox, config: RowsConfig, phases: Phases = Phases.BOTH
) -> torch.Tensor:
    """Every rank's x [T, width] for the rows that this rank owns: [owned, ranks, width]."""
    received = x.new_empty(share, mailbox.ranks, x.shape[1])
    _swap(_by_token(x, share, mailbox), _by_rank(received, mailbox), share, mailbox, config, phases)
    own = owned(len(x), share, mailbox.rank)
    return received[: own.stop - own.start]


def from_owners(
    parts: torch.Tensor,
    out: torch.Tensor,
    share: int,
    mailbox: Mailbox,
    config: RowsConfig,
    phases: Phases = Phases.BOTH,
) -> None:
    """Fill out [T, width] with what each row's owner has for this rank in parts [n, ranks, width].

    `parts` has a whole share of rows or, on a rank that owns fewer, at least those.
    """
    own = owned(len(out), share, mailbox.rank)
    if len(parts) < own.stop - own.start or parts.dtype != out.dtype:
        raise ValueError(
            f"parts must be {own.stop - own.start} rows of {out.dtype}, "
            f"not {len(parts)} of {parts.dtype}"
        )
    _swap(_by_rank(parts, mailbox), _by_token(out, share, mailbox), share, mailbox, config, phases)


def gather(
    x: torch.Tensor, share: int, mailbox: Mailbox, config: RowsConfig, phases: Phases = Phases.BOTH
) -> None:
    """Give every rank each row of x [T, width] as its owner has it."""
    own = x[owned(len(x), share, mailbox.rank)]
    from_owners(own[:, None].expand(-1, mailbox.ranks, -1), x, share, mailbox, config, phases)


class _Rows(NamedTuple):
    """For each peer a share of rows, of which some exist. Strides are in words."""

    words: torch.Tensor
    peer_stride: int
    row_stride: int
    peer_weight: int  # row i for peer p exists if i + p x peer_weight < limit
    limit: int


def _by_token(x: torch.Tensor, share: int, mailbox: Mailbox) -> _Rows:
    if x.ndim != 2 or len(x) > share * mailbox.ranks:
        raise ValueError(f"{list(x.shape)} is not {mailbox.ranks} shares of {share} rows")
    words = _as_words(x, mailbox)
    return _Rows(words, share * words.stride(0), words.stride(0), share, len(x))


def _by_rank(x: torch.Tensor, mailbox: Mailbox) -> _Rows:
    if x.ndim != 3 or x.shape[1] != mailbox.ranks:
        raise ValueError(f"{list(x.shape)} is not [rows, {mailbox.ranks} ranks, width]")
    words = _as_words(x, mailbox)
    if not len(x):  # It may have no address. Any will do, as nothing is read.
        return _Rows(mailbox.inbox, 0, 0, 0, 0)
    return _Rows(words, words.stride(1), words.stride(0), 0, len(x))


def _as_words(x: torch.Tensor, mailbox: Mailbox) -> torch.Tensor:
    if x.shape[-1] * x.itemsize != 4 * mailbox.words or x.stride(-1) != 1:
        raise ValueError(
            f"a row must be {4 * mailbox.words} contiguous bytes, "
            f"not {x.dtype} {list(x.shape)} with strides {x.stride()}"
        )
    return x.view(torch.int32)


def _swap(
    sent: _Rows, received: _Rows, share: int, mailbox: Mailbox, config: RowsConfig, phases: Phases
) -> None:
    launch(
        _kernels.swap_rows,
        (_checked(share, mailbox), mailbox.ranks),
        *(_post(mailbox), *sent, *received),
        **_settings(mailbox, config.warps, phases),
    )


def _checked(rows: int, mailbox: Mailbox) -> int:
    if not 0 < rows <= mailbox.rows:
        raise ValueError(f"the mailbox takes 1 to {mailbox.rows} rows, not {rows}")
    return rows


def _post(mailbox: Mailbox) -> _mail.Post:
    watch = mailbox.watch
    own = mailbox.inbox, mailbox.addresses, mailbox.generations, mailbox.sent_ns
    return _mail.Post(*own, watch.awaited, watch.patience_ns)


def _settings(mailbox: Mailbox, warps: int, phases: Phases) -> dict[str, Any]:
    return {
        "rank": mailbox.rank,
        "RANKS": mailbox.ranks,
        "ROWS": mailbox.rows,
        "WORDS": mailbox.words,
        "WARPS": warps,
        "SEND": Phases.SEND in phases,
        "RECEIVE": Phases.RECEIVE in phases,
        "LATENCY_NS": mailbox.latency_ns,
        "warps": warps,
    }
