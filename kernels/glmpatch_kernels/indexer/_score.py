"""Scores every key of each token's context. `_workspace` says what it writes."""

import triton
import triton.language as tl

from glmpatch_kernels._device import prefetch_to_l2, wait_for_inputs
from glmpatch_kernels.indexer import layout
from glmpatch_kernels.indexer._workspace import DIRECT_TILES, NO_KEY, PAGE, workspace_parts

_HEADS, _DIM, _ROW = (tl.constexpr(size) for size in (layout.HEADS, layout.DIM, layout.ROW))
_SIZES = ["pages", "strands", "table_stride"]
GROUP = tl.constexpr(4)
"""Tokens that share a pass over the keys: one for each thread that holds a row of an MMA's sums."""


@triton.jit
def _sort_key(scores):
    """A larger float has larger bits if it is positive, and smaller ones if it is negative."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    flipped = tl.where(bits < 0, bits, bits ^ 0x7FFFFFFF)
    return tl.where(scores == scores, flipped, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _load_page(page, PACKED_SCALES: tl.constexpr):
    """E4M3 keys [PAGE, DIM] and their FP32 scales [PAGE]."""
    dim, key = tl.arange(0, _DIM), tl.arange(0, PAGE)
    keys = tl.load(page.to(tl.pointer_type(tl.float8e4nv)) + key[:, None] * _DIM + dim[None, :])
    scales = tl.load((page + PAGE * _DIM).to(tl.pointer_type(tl.int32)) + key)
    if PACKED_SCALES:
        scales = (scales & 255) << 23
    return keys, scales.to(tl.float32, bitcast=True)


@triton.jit(
    do_not_specialize=[*_SIZES, "cache_pages", "tokens_per_request"],
    do_not_specialize_on_alignment=["page_table", "lengths"],
)
def score(
    query,
    head_weights,
    cache,
    page_table,
    lengths,
    workspace,
    page_stride,
    cache_pages,
    pages,
    strands,
    row_stride,
    table_stride,
    tokens_per_request,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Grid (T, blocks). A block takes whole strands, of which there are a multiple of `blocks`."""
    DIRECT: tl.constexpr = DIRECT_TILES * 2 * SELECTED
    token, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    table = page_table + (token // tokens_per_request).to(tl.int64) * table_stride
    ticket, _, minima, sort_keys, _ = workspace_parts(workspace, token, pages, strands, row_stride)
    # The length and the table may still change. A wrong guess only fetches a page in vain.
    guess = tl.load(lengths + token, volatile=True)
    if (guess > SELECTED) & (block * PAGE < guess) & (block < pages):
        number = tl.load(table + block, volatile=True)
        if (number >= 0) & (number < cache_pages):
            prefetch_to_l2(cache + number.to(tl.int64) * page_stride, PAGE * _ROW)
    wait_for_inputs()

    length = tl.minimum(tl.load(lengths + token), pages * PAGE)
    head, dim, key = tl.arange(0, _HEADS), tl.arange(0, _DIM), tl.arange(0, PAGE)
    q = tl.load(query + (token * _HEADS + head[None, :]) * _DIM + dim[:, None])
    head_weight = tl.load(head_weights + token * _HEADS + head)
    if block == 0:
        tl.store(ticket, 0)
    # A short context is selected whole, and needs no scores. One a little longer needs no minima.
    end = tl.where(length > SELECTED, tl.cdiv(length, PAGE), 0)
    stride = tl.where(length > DIRECT, strands, blocks)
    for strand in tl.range(block, tl.minimum(stride, end), blocks):
        best = tl.full([PAGE], NO_KEY, tl.uint32)
        for index in tl.range(strand, end, stride, num_stages=STAGES):
            page = cache + tl.load(table + index).to(tl.int64) * page_stride
            keys, scales = _load_page(page, PACKED_SCALES)
            total = tl.sum(tl.maximum(tl.dot(keys, q), 0.0) * head_weight[None, :], 1)
            sort_key = _sort_key(total * scales)
            sort_key = tl.where(key + index * PAGE < length, sort_key, NO_KEY)
            # The stream of keys would push them out of L2, and then slow down for their write-back.
            tl.store(sort_keys + index * PAGE + key, sort_key, eviction_policy="evict_last")
            best = tl.minimum(best, sort_key)
        if length > DIRECT:
            tl.store(minima + strand * PAGE + key, best)


@triton.jit(
    do_not_specialize=[*_SIZES, "tokens"],
    do_not_specialize_on_alignment=["page_table", "lengths", "requests"],
)
def score_groups(
    query,
    head_weights,
    cache,
    page_table,
    requests,
    lengths,
    workspace,
    page_stride,
    pages,
    strands,
    row_stride,
    table_stride,
    tokens,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
):
    """As `score`, on a grid (T / GROUP, blocks). A group makes a pass for each of its requests."""
    DIRECT: tl.constexpr = DIRECT_TILES * 2 * SELECTED
    first, block, blocks = tl.program_id(0) * GROUP, tl.program_id(1), tl.num_programs(1)
    token, dim, key = first + tl.arange(0, GROUP), tl.arange(0, _DIM), tl.arange(0, PAGE)[:, None]
    wait_for_inputs()

    length = tl.minimum(tl.load(lengths + token, token < tokens, 0), pages * PAGE)
    scored = length > SELECTED
    request = tl.load(requests + token, scored, -1)
    last_request = tl.max(request)
    if last_request < 0:
        return
    ticket, _, minima, sort_keys, _ = workspace_parts(workspace, token, pages, strands, row_stride)
    tl.store(ticket, 0, scored & (block == 0))
    # A thread holds two of every eight columns. In this order those are all one token's heads,
    # so their sum needs no other thread.
    column = tl.arange(0, GROUP * _HEADS)
    head = tl.minimum(first + column // 2 % GROUP, tokens - 1) * _HEADS
    head += column // (2 * GROUP) * 2 + column % 2
    q = tl.load(query + head[None, :] * _DIM + dim[:, None])
    head_weight = tl.load(head_weights + head)
    for owner in range(tl.min(tl.where(scored, request, last_request)), last_request + 1):
        table = page_table + tl.cast(owner, tl.int64) * table_stride
        own_length = tl.where(request == owner, length, 0)[None, :]
        longest = tl.max(own_length)
        end, stride = tl.cdiv(longest, PAGE), tl.where(longest > DIRECT, strands, blocks)
        for strand in tl.range(block, tl.minimum(stride, end), blocks):
            best = tl.full([PAGE, GROUP], NO_KEY, tl.uint32)
            for index in tl.range(strand, end, stride, num_stages=STAGES):
                page = cache + tl.load(table + index).to(tl.int64) * page_stride
                keys, scales = _load_page(page, PACKED_SCALES)
                terms = tl.maximum(tl.dot(keys, q), 0.0) * head_weight[None, :]
                total = tl.sum(tl.sum(terms.reshape(PAGE, _HEADS // 2, GROUP, 2), 1), 2)
                sort_key = _sort_key(total * scales[:, None])
                sort_key = tl.where(key + index * PAGE < own_length, sort_key, NO_KEY)
                tl.store(
                    sort_keys[None, :] + index * PAGE + key, sort_key, index * PAGE < own_length
                )
                best = tl.minimum(best, sort_key)
            tl.store(minima[None, :] + strand * PAGE + key, best, own_length > DIRECT)
