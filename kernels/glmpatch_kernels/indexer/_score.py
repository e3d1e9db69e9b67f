"""Scores every key of each token's context. `_workspace` says what it writes.

A *group* of tokens makes one pass over the keys of each of its requests. All passes' pages are
numbered in a row, and each block takes the strands that begin in an equal share of those numbers.
So the blocks are equally busy, whatever the lengths are when a graph is replayed.
"""

import triton
import triton.language as tl

from glmpatch_kernels._device import wait_for_inputs
from glmpatch_kernels.indexer import layout
from glmpatch_kernels.indexer._workspace import (
    DIRECT_TILES,
    GROUP,
    MINIMA_TILES,
    NO_KEY,
    PAGE,
    SIZES,
    row_parts,
    source_of,
)

_HEADS, _DIM = tl.constexpr(layout.HEADS), tl.constexpr(layout.DIM)
_GROUPS_AT_ONCE = tl.constexpr(128)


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


@triton.jit
def _passes(batch, group, SELECTED: tl.constexpr):
    """For [n, 1] groups, three of [n, GROUP]: each token's length and request, and the pages of the
    pass that it leads. A short context is selected whole, and so counts as empty."""
    lengths, requests, tokens, tokens_per_request, pages, groups = batch
    place = tl.arange(0, GROUP)
    token = group * GROUP + place[None, :]
    source = source_of(token, groups)
    length = tl.minimum(tl.load(lengths + source, token < tokens, 0), pages * PAGE)
    length = tl.where(length > SELECTED, length, 0)
    if requests is None:
        request = source // tokens_per_request
    else:
        request = tl.load(requests + source, token < tokens, 0)
    # A pass is led by its longest token, and by the last of equals.
    rank = length * GROUP + place[None, :]
    top = tl.max(tl.where(request[:, :, None] == request[:, None, :], rank[:, None, :], 0), 2)
    return length, request, tl.where(rank == top, tl.cdiv(length, PAGE), 0)


@triton.jit
def _count_pages(batch, limit, SELECTED: tl.constexpr):
    """How many of the first groups have at most `limit` pages together, and how many they have."""
    groups, pages, passed = 0, 0, 0
    for first in range(0, tl.cdiv(batch[2], GROUP), _GROUPS_AT_ONCE):
        group = first + tl.arange(0, _GROUPS_AT_ONCE)
        own = tl.sum(_passes(batch, group[:, None], SELECTED)[2], 1)
        fits = passed + tl.cumsum(own, 0) <= limit
        groups += tl.sum(fits.to(tl.int32))
        pages += tl.sum(tl.where(fits, own, 0))
        passed += tl.sum(own)
    return groups, pages


@triton.jit
def _strand_bits(pages, SELECTED: tl.constexpr):
    """A strand has 2 to this power pages: four if the minima still fill a tile, or as it takes."""
    LEAST: tl.constexpr = (2 * SELECTED + PAGE - 1) // PAGE
    bits = (pages >= 2 * LEAST).to(tl.int32) + (pages >= 4 * LEAST).to(tl.int32)
    while (pages - 1) >> bits >= MINIMA_TILES * LEAST:
        bits += 1
    return bits


@triton.jit(
    do_not_specialize=[*SIZES, "table_stride", "tokens_per_request"],
    do_not_specialize_on_alignment=["page_table", "lengths", "requests"],
)
def score(
    query,
    head_weights,
    cache,
    page_table,
    requests,
    lengths,
    workspace,
    page_stride,
    pages,
    row_stride,
    table_stride,
    tokens,
    tokens_per_request,
    first_group,
    group_step,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Any grid of one axis. Without `requests`, each has `tokens_per_request`."""
    DIRECT: tl.constexpr = DIRECT_TILES * 2 * SELECTED
    groups = (first_group, group_step)
    batch = (lengths, requests, tokens, tokens_per_request, pages, groups)
    dim, key, place = tl.arange(0, _DIM), tl.arange(0, PAGE)[:, None], tl.arange(0, GROUP)[None, :]
    # A thread holds two of every eight columns. In this order those are all one token's heads,
    # so their sum needs no other thread.
    column = tl.arange(0, GROUP * _HEADS)
    wait_for_inputs()

    total = _count_pages(batch, 2**31 - 1, SELECTED)[1]
    share = tl.cdiv(total, tl.num_programs(0))
    at = tl.program_id(0) * share
    end = tl.minimum(at + share, total)
    while at < end:
        group, before = _count_pages(batch, at, SELECTED)
        length, request, led = _passes(batch, tl.full([1, 1], group, tl.int32), SELECTED)
        header, _, minima, sort_keys = row_parts(
            workspace, group * GROUP + place, pages, row_stride
        )
        head = source_of(tl.minimum(group * GROUP + column // 2 % GROUP, tokens - 1), groups)
        head *= _HEADS
        head += column // (2 * GROUP) * 2 + column % 2
        q = tl.load(query + head[None, :] * _DIM + dim[:, None])
        head_weight = tl.load(head_weights + head)
        for leader in range(GROUP):
            count = tl.max(tl.where(place == leader, led, 0))
            bits = _strand_bits(count, SELECTED)
            strands = tl.cdiv(count, 1 << bits)
            first = tl.cdiv(tl.maximum(at - before, 0), 1 << bits)
            last = tl.minimum(tl.cdiv(tl.maximum(end - before, 0), 1 << bits), strands)
            before += count
            if first < last:
                owner = tl.max(tl.where(place == leader, request, 0))
                table = page_table + owner.to(tl.int64) * table_stride
                own_length = tl.where(request == owner, length, 0)
                tl.store(header, 0, (own_length > 0) & (first == 0))
                tl.store(header + 1, strands, (own_length > 0) & (first == 0))
                best, final = tl.full([PAGE, GROUP], NO_KEY, tl.uint32), (1 << bits) - 1
                for turn in tl.range(first << bits, last << bits, num_stages=STAGES):
                    index = (turn >> bits) + (turn & final) * strands
                    number = tl.load(table + tl.minimum(index, count - 1))
                    keys, scales = _load_page(
                        cache + number.to(tl.int64) * page_stride, PACKED_SCALES
                    )
                    terms = tl.maximum(tl.dot(keys, q), 0.0) * head_weight[None, :]
                    sums = tl.sum(tl.sum(terms.reshape(PAGE, _HEADS // 2, GROUP, 2), 1), 2)
                    sort_key = _sort_key(sums * scales[:, None])
                    sort_key = tl.where(key + index * PAGE < own_length, sort_key, NO_KEY)
                    # Or the stream of keys would push them out of L2, and wait for the write-back.
                    tl.store(
                        sort_keys + index * PAGE + key,
                        sort_key,
                        index * PAGE < own_length,
                        eviction_policy="evict_last",
                    )
                    best, is_done = tl.minimum(best, sort_key), turn & final == final
                    places = minima + (turn >> bits) * PAGE + key
                    tl.store(places, best, is_done & (own_length > DIRECT))
                    best = tl.where(is_done, NO_KEY, best)
        at = before
