"""From hidden states to a work table, with the shared expert's first half on the way.

The table lists *items*: one expert and up to SLOTS of its tokens. An expert's items are adjacent,
so its weights leave DRAM once. A slot holds a *pair*, token x TOP_K + the choice's rank, or -1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from glmpatch_kernels._device import (
    along,
    cumsum,
    dense_product,
    index_of,
    mma_order,
    split_rows,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels.nvfp4_moe._fp4 import RUN, TOP_K, WIDTH, pair_order, swiglu

_LOWEST = gl.constexpr(-(2**31))


class Table(NamedTuple):
    size: Any  # int32 [1]: the number of items
    experts: Any  # int32 [items]
    pairs: Any  # int32 [items, SLOTS]
    shares: Any  # FP32 [items, SLOTS]: routing weights


@triton.constexpr_function
def score_layout(experts, warps):
    """Of [tokens, experts]: a warp holds whole rows, so a maximum is one warp instruction."""
    return gl.BlockedLayout([1, experts // 32], [1, 32], [warps, 1], [1, 0])


@jit
def choose(logits, bias, routed_scale):
    """For logits [T, E]: each expert's rank among the token's choices, or -1, and its weight.

    Ties go to the lowest index. A row of NaN, as in a graph's padding, still gets TOP_K experts.
    """
    expert = index_of(logits, 1)
    scores = 1.0 / (1.0 + gl.exp(-logits))
    biased = scores + bias
    bits = gl.where(biased == biased, biased, 0.0).to(gl.int32, bitcast=True)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    for rank in range(TOP_K):
        best = gl.max(keys, 1)[:, None]
        winner = gl.min(gl.where(keys == best, expert, logits.shape[1]), 1)[:, None]
        # Below every float's key, so a taken expert stays out and remembers its rank.
        keys = gl.where(expert == winner, _LOWEST + rank, keys)
    taken = keys < _LOWEST + TOP_K
    scores = gl.where(taken, scores, 0.0)
    shares = scores / (gl.sum(scores, 1)[:, None] + 1e-20) * routed_scale
    return gl.where(taken, keys & (TOP_K - 1), -1), shares


@jit
def _write_table(table, ranks, shares, WARPS: gl.constexpr):
    """Write items of 8 slots from all tokens' ranks and weights [T, E], a thread to an expert."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, WARPS], [1, 0])
    ranks = gl.convert_layout(ranks, LAYOUT)
    shares = gl.convert_layout(shares, LAYOUT)
    taken = (ranks >= 0).to(gl.int32)
    count = gl.sum(taken, 0)[None, :]
    items = (count + 7) // 8
    end = cumsum(items, 1)
    first = end - items
    expert = index_of(ranks, 1)
    gl.store(table.size + expert * 0, end, mask=expert == ranks.shape[1] - 1)

    slot = first * 8 + cumsum(taken, 0) - 1
    gl.store(table.pairs + slot, index_of(ranks, 0) * TOP_K + ranks, mask=ranks >= 0)
    gl.store(table.shares + slot, shares, mask=ranks >= 0)
    spare = count + along(0, 8, LAYOUT, 2)
    gl.store(table.pairs + first * 8 + spare, -1, mask=spare < items * 8)
    item = along(0, (ranks.shape[0] + 7) // 8, LAYOUT, 2)
    gl.store(table.experts + first + item, expert, mask=item < items)


@jit
def _reorder(x, reordered, place, mask, FOR_GROUPED: gl.constexpr, NATIVE_FP4: gl.constexpr):
    """Copy activations into the order along K in which the experts' kernels read them."""
    values = pair_order(gl.load(x + place, mask), NATIVE_FP4)
    if FOR_GROUPED:
        values = mma_order(values, RUN)
    gl.store(reordered + place, gl.convert_layout(values, place.type.layout), mask)


@jit(do_not_specialize=["tokens"])
def route_few(
    x,
    router,
    bias,
    shared_gate_up,
    global_scales,
    logits,
    shared_hidden,
    reordered,
    arrivals,
    table,
    tokens,
    routed_scale,
    HIDDEN: gl.constexpr,
    EXPERTS: gl.constexpr,
    TOKENS: gl.constexpr,
    WARPS: gl.constexpr,
    WRITE_TABLE: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """Logits [T, E], the shared expert's activation [T, WIDTH], x reordered and the table; T <= 32.

    A block takes 8 weight rows or, past those, 512 columns of x. The last of the router's blocks to
    finish does the routing.
    """
    ROUTER_BLOCKS: gl.constexpr = EXPERTS // 8
    WEIGHT_BLOCKS: gl.constexpr = ROUTER_BLOCKS + 2 * WIDTH // 8
    COLUMNS: gl.constexpr = 8 if TOKENS < 8 else TOKENS
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    SCORES: gl.constexpr = score_layout(EXPERTS, WARPS)
    block = gl.program_id(0)
    if block >= WEIGHT_BLOCKS:
        COPY: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS // 2, 2], [1, 0])
        column = (block - WEIGHT_BLOCKS) * 512 + along(1, 512, COPY, 2)
        copied = along(0, TOKENS, COPY, 2)
        wait_for_inputs()
        _reorder(x, reordered, copied * HIDDEN + column, copied < tokens, False, NATIVE_FP4)
        return

    first_channel = (block - ROUTER_BLOCKS) * 4
    row = along(1, 8, TILE) + along(0, WARPS, TILE) * 0
    if block < ROUTER_BLOCKS:
        weights = router
        row = block * 8 + row
    else:
        weights = shared_gate_up
        row = row % 2 * WIDTH + first_channel + row // 2
    expert = along(1, EXPERTS, SCORES, 2)
    biases = gl.load(bias + expert)
    gate_scale = gl.load(global_scales + EXPERTS * 3)
    up_scale = gl.load(global_scales + EXPERTS * 3 + 1) * gl.load(global_scales + EXPERTS * 3 + 2)
    DEPTH: gl.constexpr = 48 // WARPS
    y = dense_product(weights + row * HIDDEN, x, HIDDEN, tokens, HIDDEN, COLUMNS, DEPTH)

    if block >= ROUTER_BLOCKS:
        gate, up = split_rows(y)
        hidden = swiglu(gate * gate_scale, up * up_scale)
        gl.store(
            shared_hidden + index_of(hidden, 1) * WIDTH + first_channel + index_of(hidden, 0),
            hidden.to(gl.bfloat16),
            mask=(index_of(hidden, 1) < tokens) & (index_of(hidden, 0) < 4),
        )
    else:
        gl.store(
            logits + index_of(y, 1) * EXPERTS + block * 8 + index_of(y, 0),
            y,
            mask=(index_of(y, 1) < tokens) & (index_of(y, 0) < 8),
        )
        if WRITE_TABLE:
            gl.barrier()
            if gl.atomic_add(arrivals, 1, sem="acq_rel") == ROUTER_BLOCKS - 1:
                gl.store(arrivals, 0)
                token = along(0, TOKENS, SCORES, 2)
                rows = logits + gl.minimum(token, tokens - 1) * EXPERTS
                scores = gl.load(rows + expert, cache_modifier=".cg")
                ranks, shares = choose(scores, biases, routed_scale)
                _write_table(table, gl.where(token < tokens, ranks, -1), shares, WARPS)


@triton.jit(do_not_specialize=["tokens"])
def project_many(
    x,
    router,
    shared_gate_up,
    sums,
    counts,
    tokens,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """sums [T, SPLITS, E + 2 WIDTH]: the router's and the shared expert's rows, over parts of K."""
    first_row, split = tl.program_id(0) * ROWS, tl.program_id(2)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row = tl.arange(0, ROWS)
    if first_row < EXPERTS:
        weights = router + first_row * HIDDEN
    else:
        weights = shared_gate_up + (first_row - EXPERTS) * HIDDEN
    k = split * (HIDDEN // SPLITS) + tl.arange(0, 64)
    inputs = x + tl.minimum(token, tokens - 1)[:, None].to(tl.int64) * HIDDEN + k[None, :]
    weights = weights + row[None, :] * HIDDEN + k[:, None]
    wait_for_inputs()
    if tl.program_id(1) + split + first_row == 0:
        tl.store(counts + tl.arange(0, EXPERTS), 0)
    y = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, HIDDEN // SPLITS, 64):
        y = tl.dot(tl.load(inputs + start), tl.load(weights + start), y)
    place = (token[:, None] * SPLITS + split) * (EXPERTS + 2 * WIDTH) + first_row + row[None, :]
    tl.store(sums + place, y, mask=token[:, None] < tokens)


@jit
def _summed(sums, column, STRIDE: gl.constexpr, SPLITS: gl.constexpr):
    total = gl.load(sums + column)
    for split in gl.static_range(1, SPLITS):
        total += gl.load(sums + split * STRIDE + column)
    return total


@jit
def route_token(
    x,
    sums,
    bias,
    global_scales,
    choices,
    choice_shares,
    counts,
    shared_hidden,
    reordered,
    routed_scale,
    HIDDEN: gl.constexpr,
    EXPERTS: gl.constexpr,
    SPLITS: gl.constexpr,
    FOR_GROUPED: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """One warp to a token and a job, from `project_many`'s sums.

    Job 0 writes its choices, bytes [T, TOP_K], and counts them; job 1 the shared expert's
    activation; the rest reorder 2,048 values of x each.
    """
    STRIDE: gl.constexpr = EXPERTS + 2 * WIDTH
    SCORES: gl.constexpr = score_layout(EXPERTS, 1)
    token, job = gl.program_id(0), gl.program_id(1)
    sums += token * SPLITS * STRIDE
    wait_for_inputs()
    if job == 0:
        expert = along(1, EXPERTS, SCORES, 2)
        logits = _summed(sums, expert, STRIDE, SPLITS)
        ranks, shares = choose(logits, gl.load(bias + expert), routed_scale)
        gl.store(choices + token * TOP_K + ranks, expert.to(gl.uint8), mask=ranks >= 0)
        gl.store(choice_shares + token * TOP_K + ranks, shares, mask=ranks >= 0)
        gl.atomic_add(counts + expert, 1, mask=ranks >= 0, sem="relaxed")
    elif job == 1:
        channel = along(1, WIDTH, score_layout(WIDTH, 1), 2)
        scales = global_scales + EXPERTS * 3
        gate = _summed(sums, EXPERTS + channel, STRIDE, SPLITS) * gl.load(scales)
        up = _summed(sums, EXPERTS + WIDTH + channel, STRIDE, SPLITS) * gl.load(scales + 1)
        hidden = swiglu(gate, up * gl.load(scales + 2))
        gl.store(shared_hidden + token * WIDTH + channel, hidden.to(gl.bfloat16))
    else:
        LINE: gl.constexpr = gl.BlockedLayout([8], [32], [1], [0])
        place = token.to(gl.int64) * HIDDEN + (job - 2) * 2048 + gl.arange(0, 2048, LINE)
        _reorder(x, reordered, place, None, FOR_GROUPED, NATIVE_FP4)


@triton.jit(do_not_specialize=["tokens"])
def sort_pairs(
    choices,
    choice_shares,
    counts,
    table,
    tokens,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """One block to an expert: write its items, with its tokens in order."""
    expert = tl.program_id(0)
    wait_for_inputs()
    every = tl.arange(0, EXPERTS)
    count = tl.load(counts + expert)
    items = tl.cdiv(count, SLOTS)
    first = tl.sum(tl.where(every < expert, tl.cdiv(tl.load(counts + every), SLOTS), 0))
    if expert == EXPERTS - 1:
        tl.store(table.size, first + items)
    spare = count + tl.arange(0, SLOTS)
    tl.store(table.pairs + first * SLOTS + spare, -1, mask=spare < items * SLOTS)

    rank = tl.arange(0, TOP_K)[None, :]
    filled = first * SLOTS
    for start in range(0, tokens, TOKENS):
        token = start + tl.arange(0, TOKENS)
        pairs = token[:, None] * TOP_K + rank
        real = token[:, None] < tokens
        mine = real & (tl.load(choices + pairs, mask=real).to(tl.int32) == expert)
        pair = tl.max(tl.where(mine, pairs, -1), 1)
        taken = pair >= 0
        slot = filled + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(table.pairs + slot, pair, mask=taken)
        tl.store(table.shares + slot, tl.load(choice_shares + pair, mask=taken), mask=taken)
        tl.store(table.experts + slot // SLOTS, expert, mask=taken & (slot % SLOTS == 0))
        filled += tl.sum(taken.to(tl.int32))
