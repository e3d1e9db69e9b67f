"""Scores every key of each token's context. `_workspace` says what it writes.

A *group* of tokens makes one pass over the keys of each of its requests. All passes' spans are
numbered in a row, and each block takes the strands that begin in an equal share of those numbers.
So the blocks are equally busy, whatever the lengths are when a graph is replayed. Where no two
tokens share a request, a group has a SIZE of one.

A *lone* pass is all that a launch has to do. It needs no numbering: each block takes one strand.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from glmpatch_kernels._device import wait_for_inputs
from glmpatch_kernels._dialect import INTERPRETED
from glmpatch_kernels.indexer import layout
from glmpatch_kernels.indexer._workspace import (
    DIRECT_TILES,
    GROUP,
    NO_KEY,
    PAGE,
    SIZES,
    row_parts,
    source_of,
)

_HEADS, _DIM = tl.constexpr(layout.HEADS), tl.constexpr(layout.DIM)
_STRAND = tl.constexpr(256)  # keys. Shorter strands save little time, and cost more minima.
_GROUPS_AT_ONCE = tl.constexpr(128)
_STORE = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; @on st.global.b32 [$1], $2; }")
_STORE_AND_KEEP = tl.constexpr("""{
    .reg .pred on;
    .reg .b64 keep;
    setp.ne.b32 on, $3, 0;
    createpolicy.fractional.L2::evict_last.b64 keep, 1.0;
    @on st.global.L2::cache_hint.b32 [$1], $2, keep;
}""")


@triton.jit
def _sort_key(sums, scales):
    """A larger float has larger bits if it is positive, and smaller ones if it is negative."""
    scores = tl.fma(sums, scales, 0.0)  # which is never -0
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, bits ^ (~bits >> 31 & 0x7FFFFFFF), 0).to(tl.uint32)


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()


@triton.jit
def _add_heads(sums, products, weights):
    """Over the last axis, as one chain of multiply-adds. `tl.sum` takes half as many again."""
    if products.shape[1] == 1:  # Then several threads have the heads of one token.
        sums = tl.sum(tl.maximum(products, 0.0) * weights, 2, keep_dims=True)
    elif products.shape[2] == 1:
        sums = tl.fma(tl.maximum(products, 0.0), weights, sums)
    else:
        (first, second), (first_weights, second_weights) = _halves(products), _halves(weights)
        sums = _add_heads(_add_heads(sums, first, first_weights), second, second_weights)
    return sums


@triton.jit
def _by_token(columns, RUN: tl.constexpr):
    """[n, tokens, heads], from columns in which the tokens take turns with RUN heads each."""
    SIZE: tl.constexpr = columns.shape[1] // _HEADS
    runs = columns.reshape(columns.shape[0], _HEADS // RUN, SIZE, RUN)
    return runs.permute(0, 2, 1, 3).reshape(columns.shape[0], SIZE, _HEADS)


@triton.jit
def _store_in_place(pointers, values, mask, KEEP: tl.constexpr = False):
    """From the threads that hold them. `tl.store` would first pass them through shared memory."""
    if INTERPRETED:
        tl.store(pointers, values, mask)
    else:
        tl.inline_asm_elementwise(
            _STORE_AND_KEEP if KEEP else _STORE,
            "=r,l,r,r",
            [pointers.to(tl.int64), values, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _start_header(header, minima, mask):
    zeros = tl.zeros(mask.shape, tl.int32)
    _store_in_place(header, zeros, mask)
    _store_in_place(header + 1, zeros + minima, mask)


@triton.jit
def _load_span(keys, index, SPAN: tl.constexpr, PACKED_SCALES: tl.constexpr):
    """E4M3 keys [SPAN, DIM] and their FP32 scales [SPAN]. Past the context, its last page again."""
    cache, page_stride, table, length = keys
    key = tl.arange(0, SPAN)
    page = tl.load(table + SPAN // PAGE * index).to(tl.int64) * page_stride
    if SPAN > PAGE:
        second = tl.load(table + tl.minimum(2 * index + 1, (length - 1) // PAGE))
        page = tl.where(key < PAGE, page, second.to(tl.int64) * page_stride)
    rows = cache.to(tl.pointer_type(tl.float8e4nv)) + page + key % PAGE * _DIM
    scales = tl.load((cache + page + PAGE * _DIM).to(tl.pointer_type(tl.int32)) + key % PAGE)
    if PACKED_SCALES:
        scales = (scales & 255) << 23
    # Without the hints, Triton loads single bytes.
    places = tl.multiple_of(rows[:, None] + tl.arange(0, _DIM)[None, :], [16, 16])
    return tl.load(tl.max_contiguous(places, [1, _DIM])), scales.to(tl.float32, bitcast=True)


@triton.jit
def _load_queries(
    query, head_weights, group, tokens, groups, SIZE: tl.constexpr, RUN: tl.constexpr
):
    """A thread gets runs of RUN columns of an MMA's sums, and so can hold all heads of a token."""
    column = tl.arange(0, SIZE * _HEADS)[None, :]
    token = tl.minimum(column // RUN % SIZE + group * SIZE, tokens - 1)
    head = source_of(token, groups) * _HEADS + column // (RUN * SIZE) * RUN + column % RUN
    q = tl.load(query + head * _DIM + tl.arange(0, _DIM)[:, None])
    return q, _by_token(tl.load(head_weights + head), RUN)


@triton.jit
def _score_span(
    queries,
    keys,
    sort_keys,
    index,
    SPAN: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    RUN: tl.constexpr,
):
    """Stores its sort keys [SPAN, tokens, 1], and returns them."""
    (q, weights), lengths = queries
    values, scales = _load_span(keys, index, SPAN, PACKED_SCALES)
    products = _by_token(tl.dot(values, q), RUN)
    sums = _add_heads(tl.zeros([SPAN, lengths.shape[1], 1], tl.float32), products, weights)
    key, left = tl.arange(0, SPAN)[:, None, None], lengths - index * SPAN
    sort_key = tl.where(key < left, _sort_key(sums, scales[:, None, None]), NO_KEY)
    # Without drafts they are few, and the stream of keys would push them out of L2.
    _store_in_place(sort_keys + key + index * SPAN, sort_key, left > 0, lengths.shape[1] == 1)
    return sort_key


@triton.jit
def _scored_length(batch, token, SELECTED: tl.constexpr):
    """A short context is selected whole, and so counts as empty."""
    lengths, _, tokens, _, longest, groups = batch
    length = tl.minimum(tl.load(lengths + source_of(token, groups), token < tokens, 0), longest)
    return tl.where(length > SELECTED, length, 0)


@triton.jit
def _passes(batch, group, SELECTED: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr):
    """Tuples by place in the group: lengths, requests, and the spans of the pass it leads."""
    _, all_requests, tokens, tokens_per_request, _, groups = batch
    lengths, requests, led = (), (), ()
    for place in tl.static_range(SIZE):
        token = group * SIZE + place
        source = source_of(token, groups)
        lengths += (_scored_length(batch, token, SELECTED),)
        if all_requests is None:
            requests += (source // tokens_per_request,)
        else:
            requests += (tl.load(all_requests + source, token < tokens, 0),)
    for place in tl.static_range(SIZE):
        own = tl.cdiv(lengths[place], SPAN)
        # A pass is led by its longest token, and by the last of equals.
        for other in tl.static_range(SIZE):
            is_ahead = lengths[other] + (other > place) > lengths[place]
            own = tl.where((requests[other] == requests[place]) & is_ahead, 0, own)
        led += (own,)
    return lengths, requests, led


@triton.jit
def _pick(values, place):
    picked = values[0] + 0 * place
    for other in tl.static_range(1, len(values)):
        picked = tl.where(place == other, values[other], picked)
    return picked


@triton.jit
def _spans_of(batch, group, SELECTED: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr):
    spans, led = tl.zeros_like(group), _passes(batch, group, SELECTED, SPAN, SIZE)[2]
    for place in tl.static_range(SIZE):
        spans += led[place]
    return spans


@triton.jit
def _all_spans(batch, SELECTED: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr):
    spans = tl.zeros([_GROUPS_AT_ONCE], tl.int32)
    for first in range(0, tl.cdiv(batch[2], SIZE), _GROUPS_AT_ONCE):
        spans += _spans_of(batch, first + tl.arange(0, _GROUPS_AT_ONCE), SELECTED, SPAN, SIZE)
    return tl.sum(spans)


@triton.jit
def _count_spans(batch, limit, SELECTED: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr):
    """How many of the first groups have at most `limit` spans together, and how many they have."""
    last, passed = tl.zeros([_GROUPS_AT_ONCE], tl.int64), 0
    for first in range(0, tl.cdiv(batch[2], SIZE), _GROUPS_AT_ONCE):
        group = first + tl.arange(0, _GROUPS_AT_ONCE)
        own = _spans_of(batch, group, SELECTED, SPAN, SIZE)
        ends = passed + tl.cumsum(own, 0)
        last = tl.where(ends <= limit, (group + 1).to(tl.int64) << 32 | ends, last)
        passed += tl.sum(own)
    both = tl.max(last)
    return (both >> 32).to(tl.int32), both.to(tl.int32)


@triton.jit
def _spans_before(strand, strands, spans):
    return strand * (spans // strands) + tl.minimum(strand, spans % strands)


@triton.jit
def _score_strands(
    queries,
    keys,
    rows,
    begin,
    end,
    SELECTED: tl.constexpr,
    MINIMA: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
):
    """One pass's strands in proportion to its spans `begin` to `end`, in one pipeline."""
    lengths, spans = queries[1], tl.cdiv(keys[3], SPAN)
    header, _, minima, sort_keys = rows
    # The minima must fill a tile.
    strands = tl.maximum(tl.cdiv(keys[3], _STRAND), (2 * SELECTED + SPAN - 1) // SPAN)
    strands = tl.minimum(tl.minimum(strands, MINIMA // SPAN), spans)
    _start_header(header, strands * SPAN, (lengths > 0) & (begin == 0))
    has_minima = lengths > DIRECT_TILES * 2 * SELECTED
    best = tl.full([SPAN, lengths.shape[1], 1], NO_KEY, tl.uint32)
    minima += tl.arange(0, SPAN)[:, None, None]
    strand, last = tl.cdiv(begin * strands, spans), tl.cdiv(tl.minimum(end, spans) * strands, spans)
    turns = _spans_before(last, strands, spans) - _spans_before(strand, strands, spans)
    index = strand
    for _turn in tl.range(turns, num_stages=STAGES):
        sort_key = _score_span(queries, keys, sort_keys, index, SPAN, PACKED_SCALES, RUN)
        best, is_done = tl.minimum(best, sort_key), index + strands >= spans
        _store_in_place(minima + strand * SPAN, best, is_done & has_minima)
        best = tl.where(is_done, NO_KEY, best)
        strand += is_done.to(tl.int32)
        index = tl.where(is_done, strand, index + strands)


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
    longest,
    row_stride,
    table_stride,
    tokens,
    tokens_per_request,
    first_group,
    group_step,
    SELECTED: tl.constexpr,
    MINIMA: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Any grid of one axis. Without `requests`, each has `tokens_per_request`."""
    groups = (first_group, group_step)
    batch = (lengths, requests, tokens, tokens_per_request, longest, groups)
    if requests is not None:
        wait_for_inputs()
    total = _all_spans(batch, SELECTED, SPAN, SIZE)
    share = tl.cdiv(total, tl.num_programs(0))
    at = tl.program_id(0) * share
    end = tl.minimum(at + share, total)
    group, before = _count_spans(batch, at, SELECTED, SPAN, SIZE)
    if requests is None:  # A decode step's lengths are early, and its microseconds count.
        wait_for_inputs()

    place = tl.arange(0, SIZE)[None, :, None]
    while at < end:
        length, request, led = _passes(batch, group, SELECTED, SPAN, SIZE)
        queries = _load_queries(query, head_weights, group, tokens, groups, SIZE, RUN)
        rows = row_parts(workspace, group * SIZE + place, longest, row_stride)
        for leader in range(SIZE):
            count, owner = _pick(led, leader), _pick(request, leader)
            own_lengths = tl.where(_pick(request, place) == owner, _pick(length, place), 0)
            table = page_table + owner.to(tl.int64) * table_stride
            keys = (cache, page_stride, table, _pick(length, leader))
            if (before < end) & (at < before + count) & (count > 0):
                _score_strands(
                    (queries, own_lengths),
                    keys,
                    rows,
                    tl.maximum(at - before, 0),
                    end - before,
                    SELECTED,
                    MINIMA,
                    SPAN,
                    PACKED_SCALES,
                    STAGES,
                    RUN,
                )
            before += count
        at = before
        if at < end:
            group, before = _count_spans(batch, at, SELECTED, SPAN, SIZE)


@triton.jit(
    do_not_specialize=["tokens", "longest", "group"],
    do_not_specialize_on_alignment=["table", "lengths"],
)
def score_lone(
    query,
    head_weights,
    cache,
    table,
    lengths,
    workspace,
    page_stride,
    longest,
    row_stride,
    tokens,
    group,
    SELECTED: tl.constexpr,
    MINIMA: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
):
    """Grid (MINIMA / SPAN). The tokens are of one group, and of the request with `table`."""
    STRANDS: tl.constexpr = MINIMA // SPAN
    if not INTERPRETED:  # Selection may start as early: until it waits, it reads only the lengths.
        gdc_launch_dependents()
    strand, groups = tl.program_id(0), (group, 0)
    batch = (lengths, None, tokens, None, longest, groups)
    each, length = (), 0
    for token in tl.static_range(GROUP):
        each += (_scored_length(batch, token, SELECTED),)
        length = tl.maximum(length, each[token])
    wait_for_inputs()

    if strand * SPAN < length:
        place = tl.arange(0, GROUP)[None, :, None]
        own_lengths = _pick(each, place)
        queries = (_load_queries(query, head_weights, 0, tokens, groups, GROUP, RUN), own_lengths)
        header, _, minima, sort_keys = row_parts(workspace, place, longest, row_stride)
        keys = (cache, page_stride, table, length)
        best = tl.full([SPAN, GROUP, 1], NO_KEY, tl.uint32)
        for index in tl.range(strand, tl.cdiv(length, SPAN), STRANDS, num_stages=STAGES):
            sort_key = _score_span(queries, keys, sort_keys, index, SPAN, PACKED_SCALES, RUN)
            best = tl.minimum(best, sort_key)
        has_minima = own_lengths > DIRECT_TILES * 2 * SELECTED
        minima += strand * SPAN + tl.arange(0, SPAN)[:, None, None]
        _store_in_place(minima, best, has_minima)
        _start_header(header, MINIMA, has_minima & (strand == 0))
