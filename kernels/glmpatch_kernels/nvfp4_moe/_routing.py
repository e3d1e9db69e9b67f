"""From hidden states to a work table, with the shared expert's first half on the way.

The table lists *items*: one expert and up to SLOTS of its tokens. An expert's items are adjacent,
so its weights leave DRAM once. A slot holds a *pair*, token x TOP_K + the expert's place in that
token's top K, or -1.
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
    prefetch_to_l2,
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
    routing_weights: Any  # FP32 [items, SLOTS]


class Router(NamedTuple):
    weight: Any  # BF16 [E, H]
    bias: Any  # FP32 [E]
    routed_scale: float


class SharedExpert(NamedTuple):
    w13: Any  # BF16 [2 WIDTH, H], gate rows first
    w2: Any  # BF16 [H, WIDTH]
    intermediate: Any  # BF16 [T, WIDTH]: written while routing, read with the experts' w2


class TopK(NamedTuple):
    # int32 [32, T]: four bits for each expert, with 1 + its place in the token's top K, or 0
    marks: Any
    rows: Any  # int32 [T, TOP_K]: each pair's row of the experts' outputs; below TOP_K if padding
    weights: Any  # FP32 [T, TOP_K]
    counts: Any  # int32 [E]: the tokens of each expert


class Items(NamedTuple):
    """The table of the persistent GEMMs. Its *rows* are the pairs, sorted by expert and token."""

    size: Any  # int32 [1]: the number of items
    records: Any  # int32 [items, 3]: the expert, the first row and the number of rows
    tokens: Any  # int32 [rows]


@triton.constexpr_function
def grain(slots):
    """Of the widths of the persistent GEMMs' MMAs."""
    return max(16, slots // 4)


def most_items(tokens: int, experts: int, slots: int) -> int:
    """Each expert can leave one item part empty."""
    pairs = tokens * TOP_K.value
    return min(pairs, (pairs + experts * (slots - 1)) // slots)


@triton.constexpr_function
def score_layout(experts, warps):
    """Of [tokens, experts]: a warp holds whole rows, so a maximum is one warp instruction."""
    return gl.BlockedLayout([1, experts // 32], [1, 32], [warps, 1], [1, 0])


@jit
def select_experts(logits, bias, routed_scale):
    """For logits [T, E]: each expert's place in the token's top K, or -1, and its weight.

    Ties go to the lowest index. A row of NaN, as in a graph's padding, still gets TOP_K experts.
    """
    expert = index_of(logits, 1)
    scores = 1.0 / (1.0 + gl.exp(-logits))
    biased = scores + bias
    bits = gl.where(biased == biased, biased, 0.0).to(gl.int32, bitcast=True)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    for nth in range(TOP_K):
        best = gl.max(keys, 1)[:, None]
        winner = gl.min(gl.where(keys == best, expert, logits.shape[1]), 1)[:, None]
        # Below every float's key, so a taken expert stays out and remembers its place.
        keys = gl.where(expert == winner, _LOWEST + nth, keys)
    taken = keys < _LOWEST + TOP_K
    scores = gl.where(taken, scores, 0.0)
    routing_weights = scores / (gl.sum(scores, 1)[:, None] + 1e-20) * routed_scale
    return gl.where(taken, keys & (TOP_K - 1), -1), routing_weights


@jit
def _is_padding(padding, marked, token):
    """The first row never is, so that the table has an item to clamp to."""
    return gl.load(padding + token, mask=(token > 0) & (token < marked), other=0) != 0


@jit
def _write_table(table, topk_place, routing_weights, WARPS: gl.constexpr):
    """Write items of 8 slots from all tokens' places and weights [T, E], a thread to an expert."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, WARPS], [1, 0])
    topk_place = gl.convert_layout(topk_place, LAYOUT)
    routing_weights = gl.convert_layout(routing_weights, LAYOUT)
    taken = (topk_place >= 0).to(gl.int32)
    count = gl.sum(taken, 0)[None, :]
    items = (count + 7) // 8
    end = cumsum(items, 1)
    first = end - items
    expert = index_of(topk_place, 1)
    gl.store(table.size + expert * 0, end, mask=expert == topk_place.shape[1] - 1)

    slot = first * 8 + cumsum(taken, 0) - 1
    gl.store(table.pairs + slot, index_of(topk_place, 0) * TOP_K + topk_place, mask=topk_place >= 0)
    gl.store(table.routing_weights + slot, routing_weights, mask=topk_place >= 0)
    spare = count + along(0, 8, LAYOUT, 2)
    gl.store(table.pairs + first * 8 + spare, -1, mask=spare < items * 8)
    item = along(0, (topk_place.shape[0] + 7) // 8, LAYOUT, 2)
    gl.store(table.experts + first + item, expert, mask=item < items)


@jit
def _reorder(
    x,
    reordered,
    place,
    mask,
    FOR_GROUPED: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
    CACHE: gl.constexpr = "",
):
    """Copy activations into the order along K in which the experts' kernels read them."""
    values = pair_order(gl.load(x + place, mask, cache_modifier=CACHE), NATIVE_FP4)
    if FOR_GROUPED:
        values = mma_order(values, RUN)
    gl.store(reordered + place, gl.convert_layout(values, place.type.layout), mask)


@jit(do_not_specialize=["tokens", "marked"], do_not_specialize_on_alignment=["padding"])
def route_few(
    x,
    router: Router,
    shared: SharedExpert,
    global_scales,
    logits,
    reordered,
    arrivals,
    table: Table,
    tokens,
    padding,
    marked,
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
        weights = router.weight
        row = block * 8 + row
    else:
        weights = shared.w13
        row = row % 2 * WIDTH + first_channel + row // 2
    expert = along(1, EXPERTS, SCORES, 2)
    biases = gl.load(router.bias + expert)
    gate_scale = gl.load(global_scales + EXPERTS * 3)
    up_scale = gl.load(global_scales + EXPERTS * 3 + 1) * gl.load(global_scales + EXPERTS * 3 + 2)
    PREFETCH: gl.constexpr = 48 // WARPS
    y = dense_product(weights + row * HIDDEN, x, HIDDEN, tokens, HIDDEN, COLUMNS, PREFETCH)

    if block >= ROUTER_BLOCKS:
        gate, up = split_rows(y)
        intermediate = swiglu(gate * gate_scale, up * up_scale)
        gl.store(
            shared.intermediate
            + index_of(intermediate, 1) * WIDTH
            + first_channel
            + index_of(intermediate, 0),
            intermediate.to(gl.bfloat16),
            mask=(index_of(intermediate, 1) < tokens) & (index_of(intermediate, 0) < 4),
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
                skipped = (token >= tokens) | _is_padding(padding, marked, token)
                topk_place, routing_weights = select_experts(scores, biases, router.routed_scale)
                _write_table(table, gl.where(skipped, -1, topk_place), routing_weights, WARPS)


@triton.jit(do_not_specialize=["tokens"])
def project_many(
    x,
    router: Router,
    shared: SharedExpert,
    sums,
    topk: TopK,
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
        weights = router.weight + first_row * HIDDEN
    else:
        weights = shared.w13 + (first_row - EXPERTS) * HIDDEN
    if tl.program_id(1) == 0:  # The blocks of these rows ask for a contiguous share each.
        prefetch_to_l2(weights + split * (ROWS // SPLITS * HIDDEN), 2 * ROWS // SPLITS * HIDDEN)
    k = split * (HIDDEN // SPLITS) + tl.arange(0, 64)
    inputs = x + tl.minimum(token, tokens - 1)[:, None].to(tl.int64) * HIDDEN + k[None, :]
    weights = weights + row[None, :] * HIDDEN + k[:, None]
    wait_for_inputs()
    if tl.program_id(1) + split + first_row == 0:
        tl.store(topk.counts + tl.arange(0, EXPERTS), 0)
    y = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, HIDDEN // SPLITS, 64):
        y = tl.dot(tl.load(inputs + start), tl.load(weights + start), y)
    place = (token[:, None] * SPLITS + split) * (EXPERTS + 2 * WIDTH) + first_row + row[None, :]
    tl.store(sums + place, y, mask=token[:, None] < tokens)


@triton.jit(do_not_specialize=["tokens"])
def project_quarters(
    x, router, w13, sums, topk: TopK, tokens, HIDDEN: tl.constexpr, SPLITS: tl.constexpr
):
    """As `project_many`, from descriptors. A block takes a quarter of the rows of both matrices.

    Such wide tiles ask less of L2, and a power of two of them fills the chip.
    """
    TOKENS: tl.constexpr = x.block_shape[0]
    EXPERTS: tl.constexpr = 4 * router.block_shape[0]
    quarter, first_token, split = tl.program_id(0), tl.program_id(1) * TOKENS, tl.program_id(2)
    first_expert, first_row = quarter * (EXPERTS // 4), quarter * (WIDTH // 2)
    wait_for_inputs()
    if quarter + first_token + split == 0:
        tl.store(topk.counts + tl.arange(0, EXPERTS), 0)
    logits = tl.zeros([TOKENS, EXPERTS // 4], tl.float32)
    y = tl.zeros([TOKENS, WIDTH // 2], tl.float32)
    for start in range(0, HIDDEN // SPLITS, 64):
        k = split * (HIDDEN // SPLITS) + start
        inputs = x.load([first_token, k])
        experts, rows = router.load([first_expert, k]), w13.load([first_row, k])
        logits = tl.dot(inputs, experts.T, logits)
        y = tl.dot(inputs, rows.T, y)
    token = first_token + tl.arange(0, TOKENS)[:, None]
    sums += (token * SPLITS + split) * (EXPERTS + 2 * WIDTH)
    tl.store(sums + first_expert + tl.arange(0, EXPERTS // 4)[None, :], logits, token < tokens)
    tl.store(sums + EXPERTS + first_row + tl.arange(0, WIDTH // 2)[None, :], y, token < tokens)


@jit
def _summed(sums, column, STRIDE: gl.constexpr, SPLITS: gl.constexpr):
    total = gl.load(sums + column)
    for split in gl.static_range(1, SPLITS):
        total += gl.load(sums + split * STRIDE + column)
    return total


@jit(do_not_specialize=["marked"], do_not_specialize_on_alignment=["padding"])
def route_token(
    x,
    sums,
    router: Router,
    shared: SharedExpert,
    global_scales,
    topk: TopK,
    reordered,
    padding,
    marked,
    HIDDEN: gl.constexpr,
    EXPERTS: gl.constexpr,
    SPLITS: gl.constexpr,
    FOR_GROUPED: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """One warp to a token and a job, from `project_many`'s sums.

    The first jobs reorder 2,048 values of x each. The last but one writes the token's top K and
    counts them, and the last the shared expert's activation.
    """
    STRIDE: gl.constexpr = EXPERTS + 2 * WIDTH
    SCORES: gl.constexpr = score_layout(EXPERTS, 1)
    token, job = gl.program_id(0), gl.program_id(1) - HIDDEN // 2048
    if job < 0:
        # Without a wait, beside `project_many`: all kernels before that one have ended, and it
        # neither writes x nor uses the memory of `reordered`.
        LINE: gl.constexpr = gl.BlockedLayout([8], [32], [1], [0])
        place = (token.to(gl.int64) + 1) * HIDDEN + job * 2048 + gl.arange(0, 2048, LINE)
        _reorder(x, reordered, place, None, FOR_GROUPED, NATIVE_FP4, ".cg")
        return

    sums += token * SPLITS * STRIDE
    wait_for_inputs()
    if job == 0:
        expert = along(1, EXPERTS, SCORES, 2)
        logits = _summed(sums, expert, STRIDE, SPLITS)
        skipped = _is_padding(padding, marked, token)
        topk_place, routing_weights = select_experts(
            logits, gl.load(router.bias + expert), router.routed_scale
        )
        taken, pair = topk_place >= 0, token * TOP_K + topk_place
        gl.store(topk.rows + pair, gl.where(skipped, topk_place, pair), mask=taken)
        gl.store(topk.weights + pair, routing_weights, mask=taken)
        marks = gl.where(skipped, 0, topk_place + 1)
        gl.atomic_add(topk.counts + expert, 1, mask=marks > 0, sem="relaxed")
        marks = gl.sum((marks << expert % (EXPERTS // 32) * 4).reshape(1, 32, EXPERTS // 32), 2)
        gl.store(topk.marks + index_of(marks, 1) * gl.num_programs(0) + token, marks)
    else:
        channel = along(1, WIDTH, score_layout(WIDTH, 1), 2)
        scales = global_scales + EXPERTS * 3
        gate = _summed(sums, EXPERTS + channel, STRIDE, SPLITS) * gl.load(scales)
        up = _summed(sums, EXPERTS + WIDTH + channel, STRIDE, SPLITS) * gl.load(scales + 1)
        intermediate = swiglu(gate, up * gl.load(scales + 2))
        gl.store(shared.intermediate + token * WIDTH + channel, intermediate.to(gl.bfloat16))


@triton.jit
def _pairs_of(expert, topk, token, tokens, EXPERTS: tl.constexpr):
    """For each of some tokens, its pair with this expert, or -1."""
    marks = tl.load(topk.marks + expert // (EXPERTS // 32) * tokens + token, token < tokens, 0)
    mark = marks >> expert % (EXPERTS // 32) * 4 & 15
    return tl.where(mark > 0, token * TOP_K + mark - 1, -1)


@triton.jit(do_not_specialize=["tokens"])
def sort_pairs(
    topk: TopK,
    table: Table,
    tokens,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """One block to an expert: write its items, with its tokens in order."""
    expert = tl.program_id(0)
    wait_for_inputs()
    every = tl.arange(0, EXPERTS)
    count = tl.load(topk.counts + expert)
    items = tl.cdiv(count, SLOTS)
    first = tl.sum(tl.where(every < expert, tl.cdiv(tl.load(topk.counts + every), SLOTS), 0))
    if expert == EXPERTS - 1:
        tl.store(table.size, first + items)
    spare = count + tl.arange(0, SLOTS)
    tl.store(table.pairs + first * SLOTS + spare, -1, mask=spare < items * SLOTS)

    filled = first * SLOTS
    for start in range(0, tokens, TOKENS):
        pair = _pairs_of(expert, topk, start + tl.arange(0, TOKENS), tokens, EXPERTS)
        taken = pair >= 0
        slot = filled + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(table.pairs + slot, pair, mask=taken)
        tl.store(table.routing_weights + slot, tl.load(topk.weights + pair, mask=taken), mask=taken)
        tl.store(table.experts + slot // SLOTS, expert, mask=taken & (slot % SLOTS == 0))
        filled += tl.sum(taken.to(tl.int32))


@triton.jit(do_not_specialize=["tokens"])
def sort_rows(
    topk: TopK,
    items: Items,
    tokens,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """One block to an expert: write its rows and its items. Experts with wider items come first."""
    GRAIN: tl.constexpr = grain(SLOTS)
    expert, every = tl.program_id(0), tl.arange(0, EXPERTS)
    wait_for_inputs()
    count, counts = tl.load(topk.counts + expert), tl.load(topk.counts + every)
    share, shares = tl.cdiv(count, SLOTS), tl.cdiv(counts, SLOTS)
    width = tl.cdiv(count, tl.maximum(share, 1) * GRAIN)
    widths = tl.cdiv(counts, tl.maximum(shares, 1) * GRAIN)
    first_item = tl.sum(tl.where(widths * EXPERTS - every > width * EXPERTS - expert, shares, 0))
    first_row = tl.sum(tl.where(every < expert, counts, 0))
    if expert == 0:
        tl.store(items.size, tl.sum(shares))
    # Even items, since a narrow one costs as much to expand as a wide one.
    for nth in range(share):
        begin = tl.cdiv(count, GRAIN) * nth // share * GRAIN
        end = tl.cdiv(count, GRAIN) * (nth + 1) // share * GRAIN
        record = items.records + (first_item + nth) * 3
        tl.store(record, expert)
        tl.store(record + 1, first_row + begin)
        tl.store(record + 2, tl.minimum(end, count) - begin)

    for start in range(0, tokens, TOKENS):
        pair = _pairs_of(expert, topk, start + tl.arange(0, TOKENS), tokens, EXPERTS)
        taken = (pair >= 0).to(tl.int32)
        row = first_row + tl.cumsum(taken, 0) - 1
        tl.store(items.tokens + row, pair // TOP_K, mask=pair >= 0)
        tl.store(topk.rows + pair, row, mask=pair >= 0)
        first_row += tl.sum(taken)
