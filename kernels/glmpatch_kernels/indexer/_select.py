"""The exact top K of each token's sort keys, with ties to the lowest position.

One block selects from a short row directly. A long row is first cut down by several blocks, each on
a slice of it: at least K keys are as good as the K-th best of 2 K minima, and about 1.4 K usually
are. The block that finishes last selects from their shortlists. If ties overflow a shortlist, it
selects from the whole row instead, which is slower and as exact.

Slices are equally long in all rows, so each row gets blocks by its true length. But a few rows
get equally many, and so no block has to search for its slice.

A *source* of candidates is (sort_keys, lists, starts, listed, count): the row itself or, if
`listed`, its shortlists laid end to end from `starts`.
"""

from glmpatch_kernels._device import along, cumsum, relabel, wait_for_inputs
from glmpatch_kernels._dialect import gl, jit
from glmpatch_kernels.indexer._block import (
    LINE,
    block_max,
    block_range,
    run_length,
    runs,
    sum_before,
)
from glmpatch_kernels.indexer._workspace import (
    DIRECT_TILES,
    MOST_SLICES,
    NO_KEY,
    PAGE,
    SIZES,
    SLICE_BITS,
    row_parts,
    source_of,
)

_RUN = gl.constexpr(8)  # shortlists are padded to this, so that a thread's values are of one list
_BIN_BITS = gl.constexpr(10)  # two rounds of this many nearly always find the cut
_BINS = gl.constexpr(2**_BIN_BITS.value)


@jit
def _load(values, index, count):
    """Scoring fills whole pages, so the mask covers whole vectors. Triton drops a mere hint."""
    return gl.load(values + index, index < count // _RUN * _RUN, NO_KEY)


@jit
def _candidates(source, index):
    """The sort keys and the positions at a tile of `index`."""
    sort_keys, lists, starts, listed, count = source
    TILE: gl.constexpr = index.numel
    if listed:
        by_run = index.reshape(TILE // _RUN, _RUN)
        run = gl.min(by_run, 1)
        which = run * 0
        for bit in gl.static_range(SLICE_BITS - 1, -1, -1):
            which += gl.where(starts.gather(which + (1 << bit), 0) <= run, 1 << bit, 0)
        place = gl.multiple_of(which * TILE + run - starts.gather(which, 0), _RUN)
        pairs = lists + place[:, None] + along(1, _RUN, by_run.type.layout, 2)
        pairs = gl.load(pairs, (run < count)[:, None], NO_KEY << 32, cache_modifier=".cg")
        pairs = relabel(pairs.reshape(TILE), index.type.layout)
        found, positions = (pairs >> 32).to(gl.uint32), pairs.to(gl.int32)
    else:
        found, positions = _load(sort_keys, index, count), index
    return found, positions


@jit
def _count(histogram, sort_keys, low, shift):
    """Those below `low` wrap round to beyond the others. A real mask would cost a branch each."""
    bins = gl.minimum((sort_keys - low) >> shift, histogram.shape[0] - 1).to(gl.int32)
    ones = gl.full(sort_keys.shape, 1, gl.int32, sort_keys.type.layout)
    histogram.atomic_scatter_add(ones, bins, 0, ones > 0)


@jit
def _threshold(first, index, source, low, high, SLACK: gl.constexpr, WARPS: gl.constexpr):
    """A sort key that K to K + SLACK candidates reach, from histograms of ever narrower ranges.

    `first` holds the candidates at `index`, and `source` any others. The best K lie in [low, high].
    If ties leave none, the second result is how many at the threshold are among the K; else 0.
    """
    TILE: gl.constexpr = index.numel
    every = gl.arange(0, _BINS, runs(_BINS, WARPS))
    histogram = gl.allocate_shared_memory(gl.int32, [2 * _BINS], LINE)
    bins = histogram.slice(0, _BINS)
    bins.store(every * 0)
    span, wanted, over, narrowing = high - low, gl.to_tensor(TILE // 2), 1, True
    while narrowing:
        bit_length = ((span | 1).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 126
        shift = gl.maximum(bit_length - _BIN_BITS, 0).to(gl.uint32)
        _count(histogram, first, low, shift)
        if source is not None:
            for start in range(TILE, source[4], TILE):
                _count(histogram, _candidates(source, start + index)[0], low, shift)
        counts = bins.load(every.type.layout)
        before, _ = sum_before(counts, WARPS)
        bins.store(every * 0)
        # One reduction finds the bin of the cut, the count before it, and whether it is too full.
        facts = every << 19 | before << 1 | (before + counts > wanted + SLACK).to(gl.int32)
        facts = block_max(gl.where(before < wanted, facts, 0), WARPS)
        skipped = (facts >> 19).to(gl.uint32) << shift
        low += skipped
        span = gl.minimum(span - skipped, (gl.to_tensor(1).to(gl.uint32) << shift) - 1)
        wanted -= facts >> 1 & 0x3FFFF
        over = facts & 1
        narrowing = (over == 1) & (span > 0)
    return low + span, wanted * over


@jit
def _fold(minima, count, filled, index, MINIMA: gl.constexpr):
    """A row's `filled` minima as one tile. The loads need not wait for that number."""
    TILE: gl.constexpr = index.numel
    best = gl.load(minima + index)
    for tile in gl.static_range(1, MINIMA // TILE):
        place = index + tile * TILE
        best = gl.where(place < filled, gl.minimum(best, _load(minima, place, count)), best)
    return best


@jit
def _bound(best, index, WARPS: gl.constexpr):
    """From its folded minima: a row's best sort key, and one that at least K of its keys reach."""
    low, high = block_range(best, best, WARPS)
    return low, _threshold(best, index, None, low, high, index.numel // 16, WARPS)[0]


@jit
def _shortlist(sort_keys, upcoming, begin, end, bound, own, index, WARPS: gl.constexpr):
    """Write a slice's keys that reach `bound` to `own`, if they fit. Returns their padded count.

    `upcoming` holds the slice's first tile.
    """
    TILE: gl.constexpr = index.numel
    count = 0
    for start in range(begin, end, TILE):
        tile, upcoming = upcoming, _load(sort_keys, start + TILE + index, end)
        before, more = sum_before((tile <= bound).to(gl.int32), WARPS)
        if count + more <= TILE:
            pairs = tile.to(gl.uint64) << 32 | (start + index).to(gl.uint32).to(gl.uint64)
            gl.store(own + count + before, pairs, tile <= bound)
        count += more
    padded = gl.cdiv(count, _RUN) * _RUN
    spare = count + gl.arange(0, _RUN, runs(_RUN, WARPS))
    gl.store(own + spare, NO_KEY << 32, spare < gl.minimum(padded, TILE))
    return padded


@jit
def _range_of_row(sort_keys, count, index, WARPS: gl.constexpr):
    """The best and the worst sort key among a short row's keys. Adding 1 turns NO_KEY into 0."""
    TILE: gl.constexpr = index.numel
    least = _load(sort_keys, index, count)
    most = least + 1
    for tile in gl.static_range(1, DIRECT_TILES):
        more = _load(sort_keys, tile * TILE + index, count)
        least, most = gl.minimum(least, more), gl.maximum(most, more + 1)
    low, high = block_range(least, most, WARPS)
    return low, high - 1


@jit
def _best(source, low, high, index, WARPS: gl.constexpr):
    """The positions of the K best candidates, in order. Their sort keys lie in [low, high]."""
    TILE: gl.constexpr = index.numel
    K: gl.constexpr = TILE // 2
    chosen = gl.allocate_shared_memory(gl.int32, [TILE], LINE)
    # Shared stores have no mask, so each thread puts what it drops in a place of its own.
    dropped = K + index // run_length(TILE, WARPS) % K
    sort_keys, positions = _candidates(source, index)
    threshold, ties = _threshold(sort_keys, index, source, low, high, 0, WARPS)
    done, tied = 0, 0
    for start in range(0, source[4], TILE):
        if start > 0:
            sort_keys, positions = _candidates(source, start + index)
        if ties > 0:
            before, more = sum_before((sort_keys == threshold).to(gl.int32), WARPS)
            sort_keys = gl.where(
                (sort_keys == threshold) & (tied + before >= ties), NO_KEY, sort_keys
            )
            tied += more
        before, more = sum_before((sort_keys <= threshold).to(gl.int32), WARPS)
        chosen.scatter(positions, gl.where(sort_keys <= threshold, done + before, dropped), 0)
        done += more
    return chosen.slice(0, K).load(runs(K, WARPS))


@jit
def _length(batch, token):
    lengths, tokens, longest, groups = batch
    length = gl.load(lengths + source_of(token, groups), token < tokens, 0, cache_modifier=".cg")
    return gl.minimum(length, longest)


@jit
def _listed_tiles(batch, token, TILE: gl.constexpr):
    """Of these tokens' rows. One that is selected from directly counts for none."""
    length = _length(batch, token)
    return gl.where(length > DIRECT_TILES * TILE, gl.cdiv(length, TILE), 0)


@jit
def _width(tiles, usual):
    return gl.maximum(usual, gl.cdiv(tiles, MOST_SLICES))


@jit
def _find_slice(batch, helpers, lane, tiles, TILE: gl.constexpr, WARPS: gl.constexpr):
    """This block's token and slice, the tiles of a usual slice, and the token's first shortlist.

    The first `helpers` blocks take the slices after each token's first. One that is left over gets
    a token past the last. `tiles` has those of the tokens `lane`.
    """
    tokens, block = batch[1], gl.program_id(0)
    sums = tiles
    for first in range(lane.numel, tokens, lane.numel):
        sums += _listed_tiles(batch, first + lane, TILE)
    usual = gl.maximum(gl.cdiv(sum_before(sums, WARPS)[1], helpers), 1)
    found, passed = lane * 0, 0
    for first in range(0, tokens + 1, lane.numel):
        token = first + lane
        if first > 0:
            tiles = _listed_tiles(batch, token, TILE)
        further = gl.maximum(gl.cdiv(tiles, _width(tiles, usual)) - 1, 0)
        before, more = sum_before(further, WARPS)
        before += passed
        has_begun = gl.where(block < helpers, before <= block, token <= block - helpers)
        found = gl.where(has_begun & (token <= tokens), token << 12 | before, found)
        passed += more
    last = block_max(found, WARPS)
    token, before = last >> 12, last & 4095
    return token, gl.where(block < helpers, block - before + 1, 0), usual, token + before


@jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["lengths"])
def select(
    lengths,
    workspace,
    out,
    tokens,
    longest,
    row_stride,
    first_group,
    group_step,
    SELECTED: gl.constexpr,
    MINIMA: gl.constexpr,
    FEW: gl.constexpr,
    WARPS: gl.constexpr,
):
    """out [T, SELECTED] gets ascending positions, then -1.

    Grid (under 4,096 helpers + T) or, for FEW rows, (T, up to MOST_SLICES).
    """
    TILE: gl.constexpr = 2 * SELECTED
    index = gl.arange(0, TILE, runs(TILE, WARPS))
    place = gl.arange(0, SELECTED, runs(SELECTED, WARPS))
    starts = gl.allocate_shared_memory(gl.int32, [MOST_SLICES], LINE)
    batch = (lengths, tokens, longest, (first_group, group_step))
    if FEW:
        token, block = gl.program_id(0), gl.program_id(1)
        first_list = token * gl.num_programs(1)
    else:
        helpers = gl.num_programs(0) - tokens
        token, block, usual, first_list = gl.program_id(0) - helpers, 0, 1, 0
        lane = gl.arange(0, 32 * WARPS, runs(32 * WARPS, WARPS))
        tiles = _listed_tiles(batch, lane, TILE)  # here, so as not to wait for two loads in turn
        if (token < 0) | (_listed_tiles(batch, gl.maximum(token, 0), TILE) > 0):
            token, block, usual, first_list = _find_slice(batch, helpers, lane, tiles, TILE, WARPS)
        if token == tokens:
            return
    header, counts, minima, sort_keys = row_parts(workspace, token, longest, row_stride)
    lists = row_parts(workspace, tokens, longest, row_stride)[0].to(gl.pointer_type(gl.uint64))
    lists += first_list * TILE
    out += token.to(gl.int64) * SELECTED + place
    length = _length(batch, token)
    count, listed = gl.cdiv(length, PAGE) * PAGE, length > DIRECT_TILES * TILE
    if FEW:
        usual = gl.maximum(gl.cdiv(length, TILE * gl.num_programs(1)), 1)
    width = _width(gl.cdiv(length, TILE), usual) * TILE
    slices = gl.where(listed, gl.cdiv(length, width), 1)
    if block >= slices:
        return
    wait_for_inputs()

    if length <= SELECTED:
        gl.store(out, gl.where(place < length, place, -1))
        return
    if listed:
        begin, end = block * width, gl.minimum(block * width + width, count)
        filled = gl.load(header + 1, cache_modifier=".cg").to(gl.int32)
        best = _fold(minima, count, filled, index, MINIMA)
        first = _load(sort_keys, begin + index, end)
        low, high = _bound(best, index, WARPS)
        found = _shortlist(sort_keys, first, begin, end, high, lists + block * TILE, index, WARPS)
        gl.store(counts + block, found)
        gl.barrier()
        if gl.atomic_add(header, 1, sem="acq_rel") != slices - 1:
            return
        # Every warp has them all, and so scans them without a barrier.
        each = gl.arange(0, MOST_SLICES, runs(MOST_SLICES * WARPS, WARPS))
        sizes = gl.load(counts + each, each < slices, 0, cache_modifier=".cg").to(gl.int32)
        starts.store(cumsum(sizes, 0) - sizes)
        listed = gl.max(sizes, 0) <= TILE
        count = gl.where(listed, gl.sum(sizes, 0), count)
    else:
        low, high = _range_of_row(sort_keys, count, index, WARPS)
    gl.store(out, _best((sort_keys, lists, starts, listed, count), low, high, index, WARPS))
