"""Posting and collecting on the device."""

import time
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glmpatch_kernels._dialect import INTERPRETED, gl, jit
from glmpatch_kernels.exchange import layout

_EMPTY = gl.constexpr(layout.EMPTY)
_RUN = gl.constexpr(layout.RUN)
_GENERATIONS = gl.constexpr(layout.GENERATIONS)
_NOTICE_NS = gl.constexpr(int(layout.NOTICE_S * 1e9))
# A wait's state is 1 + the rank that is missing, plus one of these.
_LATE = gl.constexpr(2**8)
_GIVEN_UP = gl.constexpr(2**9)


class Post(NamedTuple):
    """The tensors of a `layout.Mailbox`."""

    inbox: Any
    addresses: Any
    generations: Any
    sent_ns: Any
    awaited: Any
    patience_ns: Any


if INTERPRETED.value:

    def _now_ns():
        return gl.to_tensor(time.monotonic_ns()).to(gl.int64)

    def _tell_host(pointer, value):
        gl.store(pointer, value)
        time.sleep(0.001)

    def _trap():
        raise TimeoutError("a peer's row did not arrive")

else:

    @triton.jit
    def _now_ns():
        return tl.inline_asm_elementwise(
            "mov.u64 $0, %globaltimer;", "=l", [], dtype=tl.int64, is_pure=False, pack=1
        )

    @triton.jit
    def _tell_host(pointer, value):
        tl.inline_asm_elementwise(
            "st.relaxed.sys.global.b32 [$1], $2; nanosleep.u32 100000; mov.u32 $0, 0;",
            "=r,l,r",
            [pointer.to(tl.int64), value],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def _trap():
        tl.inline_asm_elementwise(
            "trap; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def wait_for_producer():
    """The first half of `wait_for_inputs`."""
    if not INTERPRETED:
        gdc_wait()


@triton.jit
def release_consumer():
    if not INTERPRETED:
        gdc_launch_dependents()


@jit
def word_indices(WORDS: gl.constexpr, WARPS: gl.constexpr):
    """Covers a row. A thread has whole runs, as `send` needs.

    No two threads may hold one word: a second copy could arrive after its slot was emptied.
    """
    SIZE: gl.constexpr = triton.next_power_of_2(max(WORDS, WARPS * 32 * _RUN))
    return gl.arange(0, SIZE, gl.BlockedLayout([_RUN], [32], [WARPS], [0]))


@jit
def first_slot(generation, RANKS: gl.constexpr, ROWS: gl.constexpr, WORDS: gl.constexpr):
    """Where in any inbox this block's row from rank 0 starts."""
    return ((generation & (_GENERATIONS - 1)) * RANKS * ROWS + gl.program_id(0)) * WORDS


@jit
def send(address, places, words, inside):
    """Store `words` at `places` in the inbox at `address`."""
    words = gl.where(words == _EMPTY, 0, words)
    targets = address + 4 * places.to(gl.int64)
    if INTERPRETED:
        gl.store(targets.to(gl.pointer_type(gl.int32)), words, mask=inside)
    else:
        gl.inline_asm_elementwise(
            """{
            .reg .pred inside;
            setp.ne.u32 inside, $12, 0;
            @inside st.relaxed.sys.global.v4.b32 [$4], {$8, $9, $10, $11};
            }""",
            "=r,=r,=r,=r,l,l,l,l,r,r,r,r,r,r,r,r",
            [targets, words, inside.to(gl.int32)],
            dtype=gl.int32,
            is_pure=False,
            pack=_RUN,
        )


@jit
def _look(slots, inside, first_rank, age, RANKS: gl.constexpr, STRIDE: gl.constexpr):
    """The slots' words, and the wait's state, which is 0 once all have arrived."""
    rows, missing = (), 0
    for index in gl.static_range(RANKS):
        words = gl.load(slots + index * STRIDE, mask=inside, other=0, volatile=True)
        missing = gl.where(words == _EMPTY, first_rank + index + 1, missing)
        rows += (words,)
    # Each thread reads the clock itself. Through the reduction they all take the same branch.
    return rows, gl.max(gl.where(missing > 0, missing + age, 0), 0)


@jit
def collect(
    post: Post,
    places,
    inside,
    first_rank,
    RANKS: gl.constexpr,
    STRIDE: gl.constexpr,
):
    """Wait for the words of RANKS senders from `first_rank` on, for `empty` to clear.

    `places` are rank 0's, and each later rank's lie STRIDE further.
    """
    slots, started = post.inbox + places + first_rank * STRIDE, _now_ns()
    patience = gl.load(post.patience_ns)
    rows, state = _look(slots, inside, first_rank, 0, RANKS, STRIDE)
    worst = state
    while state != 0:
        if state > _LATE:
            _tell_host(post.awaited, state % _LATE)
        if state > _GIVEN_UP:
            _trap()
        waited = _now_ns() - started
        age = gl.where(waited > patience, _GIVEN_UP, gl.where(waited > _NOTICE_NS, _LATE, 0))
        rows, state = _look(slots, inside, first_rank, age, RANKS, STRIDE)
        worst = gl.maximum(worst, state)
    if worst > _LATE:
        _tell_host(post.awaited, state)
    return rows


@jit
def empty(post: Post, places, inside, first_rank, RANKS: gl.constexpr, STRIDE: gl.constexpr):
    for index in gl.static_range(RANKS):
        gl.store(post.inbox + places + (first_rank + index) * STRIDE, _EMPTY, mask=inside)


@jit
def model_latency(post: Post, LATENCY_NS: gl.constexpr, JUST_SENT: gl.constexpr):
    """Where one GPU models a node, wait until LATENCY_NS after the last word left."""
    if LATENCY_NS > 0:
        now = _now_ns()
        sent = now if JUST_SENT else gl.load(post.sent_ns, volatile=True)
        while now - sent < LATENCY_NS:
            now = _now_ns()
