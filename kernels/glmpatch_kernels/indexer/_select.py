"""Scores, and their exact top K with ties to the lowest position.

Scoring also keeps the best of every 8 keys and of every 64. The top K keys lie in the top K groups,
so selection goes down from the coarsest level that it needs, and never looks at more than 8 K
values. Its work is therefore bounded whatever the scores are, and has no buffer to overflow.

A score is stored as its *rank*: an int32 that is smaller for a better score. NaN ranks first.
"""

import triton
import triton.language as tl

from glmpatch_kernels._device import along, cumsum, relabel, wait_for_inputs
from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels.indexer import layout

_HEADS, _DIM, _PAGE = (
    tl.constexpr(layout.HEADS),
    tl.constexpr(layout.DIM),
    tl.constexpr(layout.PAGE),
)
_LAST = tl.constexpr(2**31 - 1)
_BINS = tl.constexpr(2048)
_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SIZES = ["table_stride", "tokens_per_request"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["page_table", "lengths"])
def score(
    query,
    weights,
    cache,
    page_table,
    lengths,
    ranks,
    page_stride,
    pages,
    table_stride,
    tokens_per_request,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A token's row of `ranks` has 80 for each page: all the keys', all the eights', the pages'."""
    token = tl.program_id(1)
    wait_for_inputs()
    length = tl.minimum(tl.load(lengths + token), pages * _PAGE)
    head, dim, key = tl.arange(0, _HEADS), tl.arange(0, _DIM), tl.arange(0, _PAGE)
    asking = tl.load(query + (token * _HEADS + head[None, :]) * _DIM + dim[:, None])
    shares = tl.load(weights + token * _HEADS + head)
    table = page_table + (token // tokens_per_request).to(tl.int64) * table_stride
    row = ranks + token.to(tl.int64) * pages * 80
    # A short context is selected whole, and needs no scores.
    end = tl.where(length > SELECTED, tl.cdiv(length, _PAGE), 0)
    for index in tl.range(tl.program_id(0), end, tl.num_programs(0), num_stages=STAGES):
        page = cache + tl.load(table + index).to(tl.int64) * page_stride
        keys = tl.load(page.to(tl.pointer_type(tl.float8e4nv)) + key[:, None] * _DIM + dim[None, :])
        scales = tl.load((page + _PAGE * _DIM).to(tl.pointer_type(tl.int32)) + key)
        if PACKED_SCALES:
            scales = (scales & 255) << 23
        total = tl.sum(tl.maximum(tl.dot(keys, asking), 0.0) * shares[None, :], 1)
        scores = total * scales.to(tl.float32, bitcast=True)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
        bits = tl.where(scores == scores, bits, _LAST)
        rank = tl.where(key + index * _PAGE < length, ~(bits ^ (bits >> 31 & _LAST)), _LAST)
        tl.store(row + index * _PAGE + key, rank)
        if length > 8 * SELECTED:
            eights = tl.min(rank.reshape(8, 8), 1)
            tl.store(row + pages * _PAGE + index * 8 + tl.arange(0, 8), eights)
            if length > 64 * SELECTED:
                tl.store(row + pages * 72 + index, tl.min(eights))


@triton.constexpr_function
def _runs(size, warps):
    return gl.BlockedLayout([max(1, size // (32 * warps))], [32], [warps], [0])


@jit
def _sum_before(x, WARPS: gl.constexpr):
    """The exclusive prefix sum of a tensor in `_runs`. Triton's own walks the warps one by one."""
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    own = x.reshape(WARPS, x.numel // WARPS)
    totals = gl.convert_layout(gl.sum(own, 1), gl.SliceLayout(0, LANES))[None, :]
    earlier = gl.where(along(1, WARPS, LANES, 2) < along(0, WARPS, LANES, 2), totals, 0)
    offset = relabel(gl.sum(earlier, 1), gl.SliceLayout(1, own.type.layout))[:, None]
    return relabel((cumsum(own, 1) - own + offset).reshape(x.shape), x.type.layout)


@jit
def _threshold(ranks, SELECTED: gl.constexpr, WARPS: gl.constexpr):
    """The SELECTED-th smallest rank, found 11 bits at a time, and how many such are selected."""
    BINS: gl.constexpr = _runs(_BINS, WARPS)
    every = gl.arange(0, _BINS, BINS)
    ones = gl.full(ranks.shape, 1, gl.int32, ranks.type.layout)
    base, wanted = -_BINS // 2, SELECTED
    for turn in gl.static_range(3):
        counts = gl.allocate_shared_memory(gl.int32, [_BINS], _LINE, every * 0)
        digit = (ranks >> (21, 10, 0)[turn]) - base
        inside = (digit >= 0) & (digit < _BINS) & (ranks != _LAST)
        counts.atomic_scatter_add(ones, digit & (_BINS - 1), 0, inside)
        count = counts.load(BINS)
        before = _sum_before(count, WARPS)
        found = gl.max(gl.where(before < wanted, every << 16 | before, 0), 0)
        wanted -= found & 0xFFFF
        base = (base + (found >> 16)) << (11, 10, 0)[turn]
    return base, wanted


@jit
def _keep_best(chosen, ranks, names, SELECTED: gl.constexpr, WARPS: gl.constexpr):
    """Put the names of the SELECTED best ranks in `chosen`, in order. The rest go past them."""
    threshold, ties = _threshold(ranks, SELECTED, WARPS)
    flags = gl.where(ranks < threshold, 1, gl.where(ranks == threshold, 1 << 16, 0))
    before = _sum_before(flags, WARPS)
    kept = (ranks < threshold) | ((ranks == threshold) & (before >> 16 < ties))
    place = (before & 0xFFFF) + gl.minimum(before >> 16, ties)
    chosen.scatter(names, gl.where(kept, place, SELECTED), 0)


@jit(do_not_specialize_on_alignment=["lengths"])
def select(lengths, ranks, out, pages, SELECTED: gl.constexpr, WARPS: gl.constexpr):
    """One block to a token: out [T, SELECTED] gets its positions in ascending order, then -1."""
    token = gl.program_id(0)
    place = gl.arange(0, SELECTED, _runs(SELECTED, WARPS))
    row = ranks + token.to(gl.int64) * pages * 80
    wait_for_inputs()
    length = gl.minimum(gl.load(lengths + token), pages * _PAGE)
    positions = gl.where(place < length, place, -1)
    if length > SELECTED:
        chosen = gl.allocate_shared_memory(gl.int32, [2 * SELECTED], _LINE)
        if length <= 4 * SELECTED:
            few = gl.arange(0, 4 * SELECTED, _runs(4 * SELECTED, WARPS))
            # Scoring fills whole pages, so the mask can cover whole vectors.
            loaded = gl.load(row + few, few < gl.cdiv(length, _PAGE) * _PAGE, _LAST)
            _keep_best(chosen, loaded, few, SELECTED, WARPS)
        else:
            index = gl.arange(0, 8 * SELECTED, _runs(8 * SELECTED, WARPS))
            top = (length > 8 * SELECTED).to(gl.int32) + (length > 64 * SELECTED).to(gl.int32)
            for done in range(top + 1):
                level = top - done
                group = index // 8
                if done > 0:
                    group = chosen.gather(group, 0)
                names = gl.max_contiguous(gl.multiple_of(group * 8 + index % 8, [8]), [8])
                start = pages * gl.where(level == 0, 0, gl.where(level == 1, _PAGE, 72))
                count = ((length - 1) >> 3 * level) + 1
                values = gl.load(row + start + names, names < gl.cdiv(count, 8) * 8, _LAST)
                _keep_best(chosen, gl.where(names < count, values, _LAST), names, SELECTED, WARPS)
        positions = chosen.slice(0, SELECTED).load(place.type.layout)
    gl.store(out + token.to(gl.int64) * SELECTED + place, positions)
