"""The exact top K of each token's ranks, with ties to the lowest position.

One block selects from a short row directly. A long row is first cut down by several blocks, each on
a slice of it: at least K keys are as good as the K-th best of 2 K minima, and about 1.4 K usually
are. The block that finishes last selects from their shortlists. If ties overflow a shortlist, it
selects from the whole row instead, which is slower and as exact.
"""

import triton

from glmpatch_kernels._device import along, cumsum, relabel, wait_for_inputs
from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels.indexer._workspace import MOST_SLICES, NO_KEY, PAGE, SLICE_BITS, parts

_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_RUN = gl.constexpr(8)  # shortlists are padded to this, so that a thread's values are of one list


@triton.constexpr_function
def _runs(size, warps):
    return gl.BlockedLayout([max(1, size // (32 * warps))], [32], [warps], [0])


@triton.constexpr_function
def _lanes(warps):
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@jit
def _by_warp(x, WARPS: gl.constexpr):
    return x.reshape(WARPS, x.numel // WARPS)


@jit
def _publish(x):
    return gl.allocate_shared_memory(x.dtype, x.shape, _LINE, x)


@jit
def _collect(published, WARPS: gl.constexpr):
    """Each warp's value, in every warp. It repeats: a reduction of 32 lanes is one instruction."""
    return published.gather(gl.arange(0, 32, gl.SliceLayout(0, _lanes(WARPS))) % WARPS, 0)


@jit
def _sum_before(x, WARPS: gl.constexpr):
    """The exclusive prefix sums of a tensor in `_runs`, and its total.

    Triton's own scan walks the warps one by one.
    """
    own = _by_warp(x, WARPS)
    totals = _collect(_publish(gl.sum(own, 1)), WARPS)
    earlier = along(1, 32, _lanes(WARPS), 2) < along(0, WARPS, _lanes(WARPS), 2)
    offset = gl.sum(gl.where(earlier, totals[None, :], 0), 1)
    offset = relabel(offset, gl.SliceLayout(1, own.type.layout))[:, None]
    before = (cumsum(own, 1) - own + offset).reshape(x.shape)
    return relabel(before, x.type.layout), gl.sum(totals, 0) // (32 // WARPS)


@jit
def _load(values, index, count):
    """Scoring fills whole pages, so the mask covers whole vectors."""
    return gl.load(values + index, index < gl.multiple_of(count, _RUN), NO_KEY)


@jit
def _candidates(source, index):
    """The ranks and the positions at `index` in a row, or in its shortlists laid end to end."""
    ranks, lists, starts, listed, count = source
    TILE: gl.constexpr = index.numel
    if listed:
        run = gl.min(index.reshape(TILE // _RUN, _RUN), 1)
        which = run * 0
        for bit in gl.static_range(SLICE_BITS - 1, -1, -1):
            which += gl.where(starts.gather(which + (1 << bit), 0) <= run, 1 << bit, 0)
        place = which * TILE + run - starts.gather(which, 0)
        inner = along(1, _RUN, index.reshape(TILE // _RUN, _RUN).type.layout, 2)
        pairs = gl.load(
            lists + gl.multiple_of(place, _RUN)[:, None] + inner,
            (run < count)[:, None],
            NO_KEY << 32,
            cache_modifier=".cg",
        )
        pairs = relabel(pairs.reshape(TILE), index.type.layout)
        found, positions = (pairs >> 32).to(gl.uint32), pairs.to(gl.int32)
    else:
        found, positions = _load(ranks, index, count), index
    return found, positions


@jit
def _count(histogram, ranks, low, shift):
    """Ranks below `low` wrap round to beyond the others. A mask would cost a branch for each."""
    bins = gl.minimum((ranks - low) >> shift, histogram.shape[0] - 1).to(gl.int32)
    histogram.atomic_scatter_add(gl.full(ranks.shape, 1, gl.int32, ranks.type.layout), bins, 0)


@jit
def _limit(first, index, source, SLACK: gl.constexpr, BITS: gl.constexpr, WARPS: gl.constexpr):
    """A rank that K to K + SLACK candidates reach, from histograms of ever narrower ranges.

    `first` holds the candidates at `index`, and `source` any others. If ties leave no such rank,
    the second result is how many of those at the limit are among the K; otherwise it is 0.
    """
    TILE: gl.constexpr = index.numel
    BINS: gl.constexpr = 1 << BITS
    every = gl.arange(0, BINS, _runs(BINS, WARPS))
    histogram = gl.allocate_shared_memory(gl.int32, [2 * BINS], _LINE)
    bins = histogram.slice(0, BINS)
    bins.store(every * 0)
    # Adding 1 turns NO_KEY into 0.
    least, most = gl.min(_by_warp(first, WARPS), 1), gl.max(_by_warp(first + 1, WARPS), 1)
    if source is not None:
        for start in range(TILE, source[4], TILE):
            ranks = _by_warp(_candidates(source, start + index)[0], WARPS)
            least, most = gl.minimum(least, gl.min(ranks, 1)), gl.maximum(most, gl.max(ranks + 1, 1))
    all_least, all_most = _publish(least), _publish(most)
    low = gl.min(_collect(all_least, WARPS), 0)
    span = gl.max(_collect(all_most, WARPS), 0) - 1 - low

    wanted, over, narrowing = gl.to_tensor(TILE // 2), 1, True
    while narrowing:
        exponent = (span | 1).to(gl.float32).to(gl.int32, bitcast=True) >> 23
        shift = gl.maximum(exponent - 126 - BITS, 0).to(gl.uint32)
        _count(histogram, first, low, shift)
        if source is not None:
            for start in range(TILE, source[4], TILE):
                _count(histogram, _candidates(source, start + index)[0], low, shift)
        counts = bins.load(every.type.layout)
        before, _ = _sum_before(counts, WARPS)
        bins.store(every * 0)
        facts = every << 19 | before << 1 | (before + counts > wanted + SLACK).to(gl.int32)
        facts = gl.max(_by_warp(gl.where(before < wanted, facts, 0), WARPS), 1)
        facts = gl.max(_collect(_publish(facts), WARPS), 0)
        skipped = (facts >> 19).to(gl.uint32) << shift
        low += skipped
        span = gl.minimum(span - skipped, (gl.to_tensor(1).to(gl.uint32) << shift) - 1)
        wanted -= facts >> 1 & 0x3FFFF
        over = facts & 1
        narrowing = (over == 1) & (span > 0)
    return low + span, wanted * over


@jit
def _shortlist(minima, groups, ranks, begin, end, own, index, BITS, WARPS: gl.constexpr):
    """Write the keys of a slice that may be selected to `own`. Returns their padded count."""
    TILE: gl.constexpr = index.numel
    best = _load(minima, index, groups)
    upcoming = _load(ranks, begin + index, end)
    for start in range(TILE, groups, TILE):
        best = gl.minimum(best, _load(minima, start + index, groups))
    bound, _ = _limit(best, index, None, TILE // 16, BITS, WARPS)
    count = 0
    for start in range(begin, end, TILE):
        tile, upcoming = upcoming, _load(ranks, start + TILE + index, end)
        before, more = _sum_before((tile <= bound).to(gl.int32), WARPS)
        if count + more <= TILE:
            pairs = tile.to(gl.uint64) << 32 | (start + index).to(gl.uint32).to(gl.uint64)
            gl.store(own + count + before, pairs, tile <= bound)
        count += more
    padded = gl.cdiv(count, _RUN) * _RUN
    spare = count + gl.arange(0, _RUN, _runs(_RUN, WARPS))
    gl.store(own + spare, NO_KEY << 32, spare < gl.minimum(padded, TILE))
    return padded


@jit
def _best(source, index, BITS: gl.constexpr, WARPS: gl.constexpr):
    """The positions of the K best candidates, in order."""
    TILE: gl.constexpr = index.numel
    chosen = gl.allocate_shared_memory(gl.int32, [TILE], _LINE)
    ranks, positions = _candidates(source, index)
    limit, ties = _limit(ranks, index, source, 0, BITS, WARPS)
    done, tied = 0, 0
    for start in range(0, source[4], TILE):
        if start > 0:
            ranks, positions = _candidates(source, start + index)
        if ties > 0:
            before, more = _sum_before((ranks == limit).to(gl.int32), WARPS)
            ranks = gl.where((ranks == limit) & (tied + before >= ties), NO_KEY, ranks)
            tied += more
        before, more = _sum_before((ranks <= limit).to(gl.int32), WARPS)
        chosen.scatter(positions, gl.where(ranks <= limit, done + before, TILE // 2), 0)
        done += more
    return chosen.slice(0, TILE // 2).load(_runs(TILE // 2, WARPS))


@jit(do_not_specialize=["pages", "strands"], do_not_specialize_on_alignment=["lengths"])
def select(
    lengths,
    workspace,
    out,
    pages,
    strands,
    row_stride,
    SELECTED: gl.constexpr,
    DIRECT: gl.constexpr,
    BITS: gl.constexpr,
    WARPS: gl.constexpr,
):
    """Grid (slices, T). out [T, SELECTED] gets a token's positions in ascending order, then -1."""
    TILE: gl.constexpr = 2 * SELECTED
    block, token = gl.program_id(0), gl.program_id(1)
    index, place = gl.arange(0, TILE, _runs(TILE, WARPS)), gl.arange(0, SELECTED, _runs(SELECTED, WARPS))
    ticket, counts, minima, ranks, lists = parts(workspace, token, pages, strands, row_stride)
    out += token.to(gl.int64) * SELECTED + place
    starts = gl.allocate_shared_memory(gl.int32, [MOST_SLICES], _LINE)
    # Scoring has waited for the lengths.
    length = gl.minimum(gl.load(lengths + token, cache_modifier=".cg"), pages * PAGE)
    count = gl.cdiv(length, PAGE) * PAGE
    width = gl.cdiv(gl.maximum(gl.cdiv(length, TILE), 1), gl.num_programs(0)) * TILE
    slices = gl.where(length > DIRECT, gl.cdiv(length, width), 1)
    if block >= slices:
        return
    wait_for_inputs()

    if length <= SELECTED:
        gl.store(out, gl.where(place < length, place, -1))
        return
    listed = length > DIRECT
    if listed:
        begin, groups = block * width, gl.minimum(strands * PAGE, count)
        end, own = gl.minimum(begin + width, count), lists + block * TILE
        found = _shortlist(minima, groups, ranks, begin, end, own, index, BITS, WARPS)
        gl.store(counts + block, found)
        gl.barrier()
        if gl.atomic_add(ticket, 1, sem="acq_rel") != slices - 1:
            return
        each = gl.arange(0, MOST_SLICES, _runs(MOST_SLICES, WARPS))
        sizes = gl.load(counts + each, each < slices, 0, cache_modifier=".cg").to(gl.int32)
        starts.store(cumsum(sizes, 0) - sizes)
        listed = gl.max(sizes, 0) <= TILE
        count = gl.where(listed, gl.sum(sizes, 0), count)
    gl.store(out, _best((ranks, lists, starts, listed, count), index, BITS, WARPS))
