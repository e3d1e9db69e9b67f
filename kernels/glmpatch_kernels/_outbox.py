"""How a GEMM pushes its sums into every rank's inbox. `exchange.layout` has the protocol.

It stands apart from that package, so that a change there leaves the GEMMs' tuning valid.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from glmpatch_kernels._dialect import INTERPRETED, gl, jit

EMPTY = -(2**31)
"""As BF16, E4M3 or FP32 values this word is all zeros, the last negative. It is sent as 0."""
_EMPTY = gl.constexpr(EMPTY)


class Route(NamedTuple):
    """Where a rank's row 0 goes: a peer's address + `own_bytes`, + `odd_bytes` in odd turns."""

    addresses: Any  # int64 [ranks]
    generations: Any  # int32 [rows, ranks], of which the first column counts
    sent_ns: Any  # int64 [1]: when the last word left. None unless one GPU models a node.
    own_bytes: int
    odd_bytes: int


@dataclass
class Outbox:
    """A push starts an all-reduce, so the mailbox's next call must be for that very tensor."""

    route: Route
    rows: int
    width: int
    pusher: str | None = None  # the kernel whose push has not been collected
    _pushed: tuple[int, torch.Size] | None = None

    @property
    def ranks(self) -> int:
        return len(self.route.addresses)

    def start(self, pusher: str, sums: torch.Tensor) -> Route:
        """For the kernel that fills BF16 `sums` [T, width]."""
        if self.pusher:
            raise RuntimeError(f"{pusher} cannot push: {self.pusher}'s sums were never collected")
        if len(sums) > self.rows or sums.shape[1] != self.width:
            raise ValueError(f"{list(sums.shape)} does not fit {self.rows} rows of {self.width}")
        self.pusher, self._pushed = pusher, (sums.data_ptr(), sums.shape)
        return self.route

    def finish(self, sums: torch.Tensor) -> bool:
        """Whether `sums`, which are about to be collected, have been pushed."""
        if not self.pusher:
            return False
        if self._pushed != (sums.data_ptr(), sums.shape):
            raise RuntimeError(f"{self.pusher} pushed other sums than those to be collected")
        self.pusher = None
        return True


@jit
def as_words(low, high):
    """Two FP32 values as a BF16 pair."""
    low = low.to(gl.bfloat16).to(gl.uint16, bitcast=True)
    high = high.to(gl.bfloat16).to(gl.uint16, bitcast=True)
    return high.to(gl.int32) << 16 | low.to(gl.int32)


@jit
def row_offsets(route: Route, token, tokens, WIDTH: gl.constexpr, RANKS: gl.constexpr):
    """In bytes, where each token's row starts in any inbox. The last all-reduce must have ended."""
    odd = gl.load(route.generations + gl.minimum(token, tokens - 1) * RANKS) & 1
    return route.own_bytes + odd * route.odd_bytes + token * (2 * WIDTH)


@jit
def push(route: Route, offsets, words, wanted, RANKS: gl.constexpr, THREADS: gl.constexpr):
    """Store `words` at `offsets` in every inbox.

    Threads from THREADS on hold copies and send nothing: one could arrive in an emptied slot.
    """
    words, addresses = gl.where(words == _EMPTY, 0, words), ()
    for peer in gl.static_range(RANKS):
        addresses += (gl.load(route.addresses + peer),)
    for peer in gl.static_range(RANKS):
        targets = addresses[peer] + offsets
        if INTERPRETED:
            gl.store(targets.to(gl.pointer_type(gl.int32)), words, mask=wanted)
        else:
            gl.inline_asm_elementwise(
                """{
                .reg .pred wanted;
                mov.u32 $0, %tid.x;
                setp.lt.u32 wanted, $0, $3;
                @wanted st.relaxed.sys.global.b32 [$1], $2;
                }""",
                "=&r,l,r,r",
                [targets, words, gl.where(wanted, THREADS, 0)],
                dtype=gl.int32,
                is_pure=False,
                pack=1,
            )
    if route.sent_ns is not None:
        _stamp(route.sent_ns)


@triton.jit
def _stamp(pointer):
    tl.inline_asm_elementwise(
        """{
        .reg .pred first;
        .reg .b64 now;
        mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0;
        mov.u64 now, %globaltimer;
        @first red.relaxed.gpu.global.max.u64 [$1], now;
        }""",
        "=&r,l",
        [pointer.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
