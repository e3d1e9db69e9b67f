"""The all-reduce with its norm, and the exchange of rows.

A block sends before it waits, and the blocks that wait are too few to fill a chip, so no order of
blocks can deadlock. With only one of SEND and RECEIVE, a launch is one phase of an exchange.
"""

from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels._outbox import as_words
from glmpatch_kernels.exchange._mail import (
    Post,
    collect,
    empty,
    first_slot,
    model_latency,
    release_consumer,
    send,
    wait_for_producer,
    word_indices,
)


@jit
def _pair(words):
    """Words as the two BF16 values that each holds, in FP32."""
    return (words << 16).to(gl.float32, bitcast=True), (words & -65536).to(gl.float32, bitcast=True)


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
    """Tensors are BF16, seen as int32. A block has a whole row, so that no two must meet."""
    word = word_indices(WORDS, WARPS)
    inside = word < WORDS
    at, addresses = gl.program_id(0) * WORDS + word, ()
    for peer in gl.static_range(RANKS if SEND else 0):
        addresses += (gl.load(post.addresses + peer),)
    gains = gl.load(gain + word, mask=inside, other=0)
    wait_for_producer()
    if RELEASE_EARLY:
        release_consumer()

    counter = post.generations + gl.program_id(0) * RANKS
    generation = gl.load(counter)
    if residual is not None:
        earlier = gl.load(residual + at, mask=inside, other=0)
    if SEND:
        words = gl.load(partial + at, mask=inside)
    places = first_slot(generation, RANKS, ROWS, WORDS) + word
    for peer in gl.static_range(len(addresses)):
        send(addresses[peer], places + rank * (ROWS * WORDS), words, inside)
    if RECEIVE:
        model_latency(post, LATENCY_NS, SEND)
        rows = collect(post, places, inside, 0, RANKS, ROWS * WORDS)
        if not RELEASE_EARLY:
            release_consumer()
        if residual is not None:
            rows += (earlier,)
        low, high = _pair(rows[0])
        for index in gl.static_range(1, len(rows)):
            next_low, next_high = _pair(rows[index])
            low, high = low + next_low, high + next_high
        scale = gl.rsqrt(gl.sum(low * low + high * high, 0) / (2 * WORDS) + eps)
        gl.store(summed + at, as_words(low, high), mask=inside)
        low_gain, high_gain = _pair(gains)
        gl.store(
            normed + at, as_words(low * scale * low_gain, high * scale * high_gain), mask=inside
        )
        empty(post, places, inside, 0, RANKS, ROWS * WORDS)
        # The sum of squares needed every thread, so all have read the counter.
        gl.store(counter, generation + 1)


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
    """Block (row, peer) swaps that row with that peer.

    Each side is an `op._Rows`. A row that does not exist is sent as zeros, or dropped.
    """
    word, row, peer = word_indices(WORDS, WARPS), gl.program_id(0), gl.program_id(1)
    inside = word < WORDS
    address = gl.load(post.addresses + peer)
    wait_for_producer()
    release_consumer()

    source = sent + peer * sent_peer_stride + row * sent_row_stride + word
    words = gl.load(source, mask=inside & (row + peer * sent_weight < sent_limit), other=0)
    counter = post.generations + row * RANKS + peer
    generation = gl.load(counter)
    places = first_slot(generation, RANKS, ROWS, WORDS) + word
    if SEND:
        send(address, places + rank * (ROWS * WORDS), words, inside)
    if RECEIVE:
        model_latency(post, LATENCY_NS, SEND)
        rows = collect(post, places, inside, peer, 1, ROWS * WORDS)
        empty(post, places, inside, peer, 1, ROWS * WORDS)
        gl.barrier()  # every thread reads the counter, and one writes it
        gl.store(counter, generation + 1)
        target = received + peer * received_peer_stride + row * received_row_stride + word
        gl.store(target, rows[0], mask=inside & (row + peer * received_weight < received_limit))
