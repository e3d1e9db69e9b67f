"""The all-reduce with its norm, and the exchange of rows. Both have the grid (rows, ranks).

A block sends before it waits, and the blocks that wait are too few to fill a chip, so no order of
blocks can deadlock. With only one of SEND and RECEIVE, a launch is one phase of an exchange.
"""

from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels.exchange._mail import (
    Post,
    collect,
    first_slot,
    release_consumer,
    send,
    wait_for_producer,
    word_indices,
)


@jit
def _pair(words):
    """Words as the two BF16 values that each holds, in FP32."""
    return (words << 16).to(gl.float32, bitcast=True), (words & -65536).to(gl.float32, bitcast=True)


@jit
def _words(low, high):
    low = low.to(gl.bfloat16).to(gl.uint16, bitcast=True)
    high = high.to(gl.bfloat16).to(gl.uint16, bitcast=True)
    return high.to(gl.int32) << 16 | low.to(gl.int32)


@jit(do_not_specialize=["rank"])
def all_reduce_norm(
    post: Post,
    partial,
    residual,
    gain,
    normed,
    summed,
    rank,
    eps,
    RELEASE_EARLY: gl.constexpr,
    RANKS: gl.constexpr,
    ROWS: gl.constexpr,
    WORDS: gl.constexpr,
    WARPS: gl.constexpr,
    SEND: gl.constexpr,
    RECEIVE: gl.constexpr,
    LATENCY_NS: gl.constexpr,
):
    """Tensors are BF16, seen as int32. The block that sends a row to its own rank also sums it."""
    word, peer = word_indices(WORDS, WARPS), gl.program_id(1)
    inside, at = word < WORDS, gl.program_id(0) * WORDS + word
    address = gl.load(post.addresses + peer)
    gains = gl.load(gain + word, mask=inside & (peer == rank), other=0)
    wait_for_producer()
    if RELEASE_EARLY:
        release_consumer()

    words = gl.load(partial + at, mask=inside)
    places = first_slot(post, RANKS, ROWS, WORDS, RECEIVE) + word
    if SEND:
        send(address, places + rank * (ROWS * WORDS), words, inside)
    if RECEIVE and peer == rank:
        if residual is not None:
            earlier = gl.load(residual + at, mask=inside, other=0)
        rows = collect(post, places, inside, 0, RANKS, ROWS * WORDS, LATENCY_NS)
        if not RELEASE_EARLY:
            release_consumer()
        if residual is not None:
            rows += (earlier,)
        low, high = _pair(rows[0])
        for index in gl.static_range(1, len(rows)):
            next_low, next_high = _pair(rows[index])
            low, high = low + next_low, high + next_high
        gl.store(summed + at, _words(low, high), mask=inside)
        scale = gl.rsqrt(gl.sum(low * low + high * high, 0) / (2 * WORDS) + eps)
        low_gain, high_gain = _pair(gains)
        gl.store(normed + at, _words(low * scale * low_gain, high * scale * high_gain), mask=inside)


@jit(do_not_specialize=["rank", "sent_weight", "sent_limit", "received_weight", "received_limit"])
def swap_rows(
    post: Post,
    sent,
    sent_peer_stride,
    sent_row_stride,
    sent_weight,
    sent_limit,
    received,
    received_peer_stride,
    received_row_stride,
    received_weight,
    received_limit,
    rank,
    RANKS: gl.constexpr,
    ROWS: gl.constexpr,
    WORDS: gl.constexpr,
    WARPS: gl.constexpr,
    SEND: gl.constexpr,
    RECEIVE: gl.constexpr,
    LATENCY_NS: gl.constexpr,
):
    """Each side is an `op._Rows`. A row that does not exist is sent as zeros, or dropped."""
    word, row, peer = word_indices(WORDS, WARPS), gl.program_id(0), gl.program_id(1)
    inside = word < WORDS
    address = gl.load(post.addresses + peer)
    wait_for_producer()
    release_consumer()

    source = sent + peer * sent_peer_stride + row * sent_row_stride + word
    words = gl.load(source, mask=inside & (row + peer * sent_weight < sent_limit), other=0)
    places = first_slot(post, RANKS, ROWS, WORDS, RECEIVE) + word
    if SEND:
        send(address, places + rank * (ROWS * WORDS), words, inside)
    if RECEIVE:
        rows = collect(post, places, inside, peer, 1, ROWS * WORDS, LATENCY_NS)
        target = received + peer * received_peer_stride + row * received_row_stride + word
        gl.store(target, rows[0], mask=inside & (row + peer * received_weight < received_limit))
