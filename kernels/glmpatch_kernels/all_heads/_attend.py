"""Attention of 64 heads over one split of a token's keys, and the merge of the splits.

A block has three warpgroups. The scorer multiplies the query, which it keeps mostly in registers,
with a tile of keys, and takes the softmax. The other two each own half of the latent dimensions:
they fetch that half of a tile, expand it to FP16 for both products, and sum its values.

Tile i takes stage i % 2. A half announces it as `filled`, and the scorer answers with `scored`.
Neither needs another signal to reuse a stage: a half fills tile i + 2 after it has summed tile i,
which was scored by then, and the scorer weighs tile i + 2 after both halves have filled it.
"""

from typing import Any, NamedTuple

from glmpatch_kernels._device import along, halves, index_of, relabel, tile_layout, wait_for_inputs
from glmpatch_kernels._dialect import INTERPRETED, async_copy, gl, hopper, jit
from glmpatch_kernels._splits import (
    KEYS,
    Partials,
    Selection,
    cache_rows,
    rows_of_tile,
    unit_and_gain,
)
from glmpatch_kernels.all_heads import layout
from glmpatch_kernels.sparse_mla.heads import Heads
from glmpatch_kernels.sparse_mla.layout import LATENT, ROPE, SCALED_ROW

_HEADS = gl.constexpr(layout.HEADS)
_LISTED = gl.constexpr(layout.MOST_TILES * KEYS.value)
_LATENT = gl.constexpr(LATENT)
_HALF = gl.constexpr(LATENT // 2)
_QUARTER = gl.constexpr(LATENT // 4)
_ROPE = gl.constexpr(ROPE)
_ROW = gl.constexpr(SCALED_ROW)
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF.value, 16]))
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class _Shared(NamedTuple):
    """What the warpgroups have in common. A pair has a member for each half."""

    rows: Any  # int32 [listed]: the keys' rows of the cache
    tops: Any  # FP32 [2]: the largest scale of each half of the list
    latents: Any  # a pair of FP16 [stages, keys, half]
    ropes: Any  # BF16 [stages, keys, ROPE]
    weights: Any  # FP16 [stages, heads, keys]
    factors: Any  # FP32 [stages + 1, heads]: for the sums before each tile, and after the last
    measured: Any  # the barrier for `tops`
    filled: Any  # a pair of barriers [stages]
    multiplied: Any  # the barrier for the scorer's MMAs, from the second tile on
    scored: Any  # barriers [stages + 1], as `factors`


@jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@jit
def _uniform(value):
    """Shows ptxas that all lanes agree, so that it can use uniform registers for what follows."""
    if not INTERPRETED:
        FIRST_LANE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        value = gl.inline_asm_elementwise(FIRST_LANE, "=r,r", [value], value.dtype, False, 1)
    return value


@jit
def _sides(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@jit
def _stored_quarters(half):
    """A half [n, 256] as two [n, 128], with dimension 8 a + 2 b + e at 64 b + 2 a + e.

    An MMA gives a lane the columns 2 a + e, so it has runs of 8 dimensions to load and store. And
    a lane that expands a run of 32 stores all of it under one swizzle.
    """
    return _sides(half.reshape(half.shape[0], 32, 4, 2).permute(0, 2, 1, 3).reshape(half.shape))


@jit
def _in_source_order(half):
    return half.reshape(_HEADS, 4, 32, 2).permute(0, 2, 1, 3).reshape(_HEADS, _HALF)


@jit
def _publish(barrier):
    """Arrive once the tensor cores can see what the whole warpgroup has stored."""
    hopper.fence_async_shared()
    hopper.mbarrier.arrive(barrier)


@jit
def _gather(buffer, source, rows, tile):
    """Start copying from `source` on in each of the tile's rows. An absent row becomes zeros."""
    WIDTH: gl.constexpr = buffer.shape[1]
    RUN: gl.constexpr = min(128 // buffer.dtype.primitive_bitwidth, WIDTH)
    LANES: gl.constexpr = WIDTH // RUN
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
    row = rows_of_tile(rows, tile, LAYOUT)
    first = (source + row.to(gl.int64) * _ROW).to(gl.pointer_type(buffer.dtype))
    async_copy.async_load(buffer, first + along(1, WIDTH, LAYOUT, 2), row >= 0)


@jit
def _measure(shared, cache, HALF: gl.constexpr):
    """The largest scale among half of the block's keys."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])
    rows = shared.rows.slice(HALF * _LISTED // 2, _LISTED // 2)
    row = rows.load(gl.SliceLayout(1, LAYOUT))[:, None]
    first = (cache + row.to(gl.int64) * _ROW + _LATENT).to(gl.pointer_type(gl.float32))
    scales = gl.load(first + along(1, 4, LAYOUT, 2), mask=row >= 0, other=0.0)
    top = gl.max(gl.max(gl.abs(scales), 1), 0)
    shared.tops.slice(HALF, 1).store(gl.full([1], top, gl.float32, _LINE))
    hopper.mbarrier.arrive(shared.measured)


@jit
def _key_unit_and_gain(shared):
    """One for the block. E4M3 is at most 448, so scales under 2^7 keep the keys within FP16.

    Scales down to 2^-20 of the largest keep all of FP16's precision.
    """
    hopper.mbarrier.wait(shared.measured, 0)
    top = gl.max(shared.tops.load(gl.BlockedLayout([2], [32], [4], [0])), 0)
    return unit_and_gain(gl.maximum(top, 2.0**-48), 6)


@jit
def _start_of(part, head):
    """Of this block's token, in a part of the queries."""
    token = gl.program_id(0).to(gl.int64)
    return part.data + token * part.token_stride + head.to(gl.int64) * part.head_stride


@jit
def _prefetch_query(part, WIDTH: gl.constexpr):
    """Pull it into L2, a line of 64 values at a time."""
    if not INTERPRETED:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
        first = _start_of(part, along(0, _HEADS, LAYOUT, 2))
        lines = (first + 64 * along(1, WIDTH // 64, LAYOUT, 2)).to(gl.int64)
        ASK: gl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        gl.inline_asm_elementwise(ASK, "=r,l", [lines], gl.int32, False, 1)


@jit
def _query_words(part, START: gl.constexpr, WIDTH: gl.constexpr):
    """A warp tile of pairs of BF16, which the compiler would unpack as soon as it had them."""
    TILE: gl.constexpr = tile_layout(4, 4)
    head = along(0, 4, TILE) * 16 + along(1, 16, TILE)
    first = (_start_of(part, head) + START).to(gl.pointer_type(gl.uint32))
    return gl.load(first + along(2, WIDTH // 2, TILE))


@jit
def _largest(words):
    """Each head's largest magnitude, to within BF16's last place."""
    unsigned = gl.max(gl.maximum(words << 17, words << 1), 2)[:, :, None]
    return (unsigned >> 1).to(gl.float32, bitcast=True)


@jit
def _unpacked(words):
    return halves(words).reshape(_HEADS, 2 * words.shape[2])


@jit
def _query_operands(query, shared):
    """The latent part by quarters, the RoPE part, and the units of each head and of the keys."""
    rope = _query_words(query[1], 0, _ROPE)
    # BF16 has the range for the RoPE part. These bounds only keep its products finite.
    largest = gl.maximum(_largest(rope) * 2.0**-32, 2.0**-48)
    rope = gl.allocate_shared_memory(gl.bfloat16, [_HEADS, _ROPE], _OPERAND, _unpacked(rope))
    latent = (_query_words(query[0], 0, _HALF), _query_words(query[0], _HALF, _HALF))
    largest = gl.maximum(largest, gl.maximum(_largest(latent[0]), _largest(latent[1])))
    unit, gain = unit_and_gain(relabel(largest.reshape(_HEADS), gl.SliceLayout(1, _SCORES)), 14)
    # Registers hold three quarters. They too pass through shared memory, or ptxas would put off
    # narrowing them until their first use, and spill.
    last = gl.allocate_shared_memory(gl.float16, [_HEADS, _QUARTER], _OPERAND)
    operands = ()
    for i in gl.static_range(4):
        quarter = _stored_quarters(_unpacked(latent[i // 2]))[i % 2]
        quarter *= relabel(gain, gl.SliceLayout(1, quarter.type.layout))[:, None]
        last.store(quarter.to(gl.float16))
        operands += (last.load(gl.DotOperandLayout(0, _SCORES, 2)) if i < 3 else last,)
    key_unit, key_gain = _key_unit_and_gain(shared)
    rope.store((rope.load(_SCORES) * (gain * key_gain)[:, None]).to(gl.bfloat16))
    hopper.fence_async_shared()
    gl.barrier()
    return operands, rope, unit, key_unit


@jit
def _score(shared, tiles, whole_tiles, query, lse, score_scale):
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, _SCORES)
    gl.assume(tiles > 0)  # A path around the loop would cost registers.
    q, q_rope, q_unit, key_unit = _query_operands(query, shared)
    # Above zero, so that an absent key's score stays -inf.
    to_score = gl.maximum(q_unit * key_unit * score_scale, 2.0**-126)

    running_max = gl.full([_HEADS], -1e30, gl.float32, BY_HEAD)
    total = gl.zeros([_HEADS], gl.float32, BY_HEAD)
    for tile in range(tiles):
        stage = tile & 1
        scores = gl.zeros([_HEADS, KEYS], gl.float32, _SCORES)
        for i in gl.static_range(4):
            if i % 2 == 0:
                hopper.mbarrier.wait(shared.filled[i // 2].index(stage), tile >> 1 & 1)
            keys = shared.latents[i // 2].index(stage).slice(i % 2 * _QUARTER, _QUARTER, 1)
            keys = keys.permute((1, 0))
            scores = hopper.warpgroup_mma(q[i], keys, scores, use_acc=i > 0, is_async=True)
        rope = shared.ropes.index(stage).permute((1, 0))
        scores = hopper.warpgroup_mma(q_rope, rope, scores, is_async=True)
        hopper.mbarrier.arrive(shared.multiplied, pred=tile > 0)
        scores = hopper.warpgroup_mma_wait(0, [scores])
        if tile >= whole_tiles:
            key = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES)) + tile * KEYS
            scores = gl.where(shared.rows.gather(key, 0)[None, :] >= 0, scores, float("-inf"))

        # The largest weight is 2^8, which keeps small ones clear of FP16's subnormals.
        new_max = gl.maximum(running_max, gl.max(scores, 1) * to_score - 8)
        factor = gl.exp2(running_max - new_max)
        weights = gl.exp2(scores * to_score[:, None] - new_max[:, None])
        running_max = new_max
        shared.factors.index(stage).store(factor)
        shared.weights.index(stage).store(weights.to(gl.float16))
        _publish(shared.scored.index(stage))
        total = total * factor + gl.sum(weights, 1)

    shared.factors.index(2).store(gl.where(total == 0, 0.0, key_unit / total))
    hopper.mbarrier.arrive(shared.scored.index(2))
    gl.store(lse + gl.arange(0, _HEADS, BY_HEAD), running_max + gl.log2(total))


@jit
def _fetch_rope(shared, cache, tile, stage, tiles, HALF: gl.constexpr):
    """Straight into its stage. It counts as filled with the second half."""
    if HALF == 1 and tile < tiles:
        _gather(shared.ropes.index(stage), cache + _LATENT + 16, shared.rows, tile)
        async_copy.commit_group()


@jit
def _fetch_half(staged, cache, rows, tile, tiles, HALF: gl.constexpr):
    if tile < tiles:
        _gather(staged[0], cache + HALF * _HALF, rows, tile)
        _gather(staged[1], cache + _LATENT + HALF * 8, rows, tile)
        async_copy.commit_group()


@jit
def _fill(shared, staged, cache, gain, tile, tiles, HALF: gl.constexpr):
    """Expand the staged half of a tile into its stage, and start fetching the next."""
    # Eight lanes take the same dimensions of eight keys, which the swizzles spread over all banks.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 32], [8, 4], [2, 2], [0, 1])
    BY_GROUP: gl.constexpr = gl.BlockedLayout([1, 1, 32], [8, 1, 4], [2, 2, 1], [0, 2, 1])
    if tile < tiles:
        async_copy.wait_group(0)
        gl.barrier()
        # In small pieces: the sums leave few registers.
        pieces = staged[0]._reinterpret(shape=[KEYS // 16, 16, _HALF])
        for first in gl.static_range(0, KEYS, 16):
            values = _stored_quarters(pieces.index(first // 16).load(LAYOUT))
            scale = staged[1].slice(first, 16).load(gl.SliceLayout(2, BY_GROUP)) * gain
            scale = scale.to(gl.float16)[:, :, None].broadcast_to(16, 2, _HALF // 2)
            scales = _stored_quarters(relabel(scale.reshape(16, _HALF), LAYOUT))
            place = shared.latents[HALF].index(tile & 1).slice(first, 16)
            for i in gl.static_range(2):
                for j in gl.static_range(2):
                    expanded = _sides(values[i])[j].to(gl.float16) * _sides(scales[i])[j]
                    place.slice(i * _QUARTER + j * 64, 64, 1).store(expanded)
        _publish(shared.filled[HALF].index(tile & 1))
        _fetch_half(staged, cache, shared.rows, tile + 1, tiles, HALF)


@jit
def _sum_half(shared, cache, tiles, out, HALF: gl.constexpr):
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, _SUMS)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 8, [1, 0])
    tiles = _uniform(tiles)
    gl.assume(tiles > 0)
    staged = (
        gl.allocate_shared_memory(gl.float8e4nv, [KEYS, _HALF], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [KEYS, 2], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )
    _fetch_half(staged, cache, shared.rows, gl.to_tensor(0), tiles, HALF)
    for first in range(2):
        _fetch_rope(shared, cache, first, first, tiles, HALF)
    _measure(shared, cache, HALF)
    gain = _uniform(_key_unit_and_gain(shared)[1])
    for early in range(2):
        _fill(shared, staged, cache, gain, early, tiles, HALF)

    sums = gl.zeros([_HEADS, _HALF], gl.float32, _SUMS)
    for tile in range(tiles):
        stage = tile & 1
        hopper.mbarrier.wait(shared.scored.index(stage), tile >> 1 & 1)
        _fetch_rope(shared, cache, tile + 2, stage, tiles, HALF)
        sums *= shared.factors.index(stage).load(BY_HEAD)[:, None]
        if HALF == 1:  # The tensor cores would be idle during the next tile's softmax.
            hopper.mbarrier.wait(shared.multiplied, stage, tile + 1 < tiles)
        weights, values = shared.weights.index(stage), shared.latents[HALF].index(stage)
        sums = hopper.warpgroup_mma(weights, values, sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(0, [sums])
        _fill(shared, staged, cache, gain, tile + 2, tiles, HALF)

    hopper.mbarrier.wait(shared.scored.index(2), 0)
    sums *= shared.factors.index(2).load(BY_HEAD)[:, None]
    TILE: gl.constexpr = tile_layout(4, 8)
    result = relabel(_in_source_order(sums.to(gl.bfloat16)).reshape(4, 16, _HALF), TILE)
    head = index_of(result, 0) * 16 + index_of(result, 1)
    gl.store(out + head * _LATENT + HALF * _HALF + index_of(result, 2), result)


@jit(
    do_not_specialize=["table_stride", "table_width", "page_rows", "selected", "span"],
    do_not_specialize_on_alignment=["requests", "page_table"],
)
def attend_heads(
    latent: Heads,
    rope: Heads,
    selection: Selection,
    partials: Partials,
    cache,
    page_table,
    requests,
    table_stride,
    table_width,
    page_rows,
    selected,
    span,
    score_scale,
):
    """Grid (T, splits), with `span` keys in a split. `score_scale` includes log2(e)."""
    token, split = gl.program_id(0).to(gl.int64), gl.program_id(1)
    tops = gl.allocate_shared_memory(gl.float32, [2], _PLAIN_LINE)
    latents = (
        gl.allocate_shared_memory(gl.float16, [2, KEYS, _HALF], _OPERAND),
        gl.allocate_shared_memory(gl.float16, [2, KEYS, _HALF], _OPERAND),
    )
    ropes = gl.allocate_shared_memory(gl.bfloat16, [2, KEYS, _ROPE], _OPERAND)
    weights = gl.allocate_shared_memory(gl.float16, [2, _HEADS, KEYS], _OPERAND)
    factors = gl.allocate_shared_memory(gl.float32, [3, _HEADS], _PLAIN_LINE)
    measured, filled = _barriers(1, 2).index(0), (_barriers(2, 1), _barriers(2, 1))
    multiplied, scored = _barriers(1, 1).index(0), _barriers(3, 1)
    wait_for_inputs()

    _prefetch_query(latent, _LATENT)
    _prefetch_query(rope, _ROPE)
    key = gl.arange(0, _LISTED, _LINE)
    first = selection.positions + token * selection.token_stride + split * span
    position = gl.load(first + key, mask=key < gl.minimum(span, selected - split * span), other=-1)
    pages = page_table + gl.load(requests + token).to(gl.int64) * table_stride
    row = cache_rows(position, pages, table_width, page_rows)
    rows = gl.allocate_shared_memory(gl.int32, [_LISTED], _PLAIN_LINE, row)
    tiles = _uniform(gl.max(gl.where(row >= 0, key // KEYS + 1, 1), 0))
    whole_tiles = _uniform(gl.min(gl.where(row >= 0, _LISTED, key), 0) // KEYS)

    shared = _Shared(
        rows, tops, latents, ropes, weights, factors, measured, filled, multiplied, scored
    )
    place = (token * gl.num_programs(1) + split) * _HEADS
    out, lse = partials.out + place * _LATENT, partials.lse + place
    gl.warp_specialize(
        [
            (_score, (shared, tiles, whole_tiles, (latent, rope), lse, score_scale)),
            (_sum_half, (shared, cache, tiles, out, 0)),
            (_sum_half, (shared, cache, tiles, out, 1)),
        ],
        [4, 4],
        [168, 168],
    )


@jit
def _merged(partials, first_place, k, splits, AT_ONCE: gl.constexpr):
    """The loads of AT_ONCE splits are in flight together."""
    top = gl.full(first_place.shape, -1e30, gl.float32, k.type.layout)
    total = gl.zeros(first_place.shape, gl.float32, k.type.layout)
    sums = gl.zeros([first_place.shape[0], k.shape[1]], gl.float32, k.type.layout)
    for first in range(0, splits, AT_ONCE):
        new_top, lses, parts = top, (), ()
        for i in gl.static_range(AT_ONCE):
            place = first_place + gl.minimum(first + i, splits - 1) * _HEADS
            parts += (gl.load(partials.out + place * _LATENT + k),)
            lses += (gl.where(first + i < splits, gl.load(partials.lse + place), float("-inf")),)
            new_top = gl.maximum(new_top, lses[i])
        factor = gl.exp2(top - new_top)
        top, total, sums = new_top, total * factor, sums * factor
        for j in gl.static_range(AT_ONCE):
            weight = gl.exp2(lses[j] - top)
            total, sums = total + weight, sums + parts[j] * weight
    # The largest weight is 1, unless the token has no keys at all.
    return sums * (1 / gl.maximum(total, 1.0))


@jit(do_not_specialize=["splits"])
def merge_heads(partials: Partials, out, splits, HEADS: gl.constexpr):
    """Grid (T, 64 / HEADS), with two warps for each head."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [HEADS, 2], [1, 0])
    token = gl.program_id(0).to(gl.int64)
    head, k = gl.program_id(1) * HEADS + along(0, HEADS, LAYOUT, 2), along(1, _LATENT, LAYOUT, 2)
    first_place = token * splits * _HEADS + head
    wait_for_inputs()
    if splits > 4:
        result = _merged(partials, first_place, k, splits, 16)
    else:
        result = _merged(partials, first_place, k, splits, 4)
    gl.store(out + (token * _HEADS + head) * _LATENT + k, result.to(gl.bfloat16))
