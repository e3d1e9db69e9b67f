"""Attention over one split of a token's keys, and the merge of the splits through W_UV.

Keys take the MMA's large side and the 8 heads its 8 columns, so nothing is padded. A row is
gathered once, stays FP8 in shared memory, and is read from there twice: for scores with the warps
splitting the keys, and transposed for values with the warps splitting the dimensions. Transposing
loads move 16 bits, so FP8 is handled in pairs, and even and odd dimensions get an MMA each.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from glmpatch_kernels._device import along, index_of, relabel, wait_for_inputs
from glmpatch_kernels._dialect import INTERPRETED, async_copy, gl, jit, mma_v2
from glmpatch_kernels._splits import (
    KEYS,
    Partials,
    Selection,
    cache_rows,
    rows_of_tile,
    unit_and_gain,
)
from glmpatch_kernels.sparse_mla import layout
from glmpatch_kernels.sparse_mla.heads import Heads

_HEADS = gl.constexpr(layout.HEADS)
_LATENT = gl.constexpr(layout.LATENT)
_ROPE = gl.constexpr(layout.ROPE)
_SCALED_ROW = gl.constexpr(layout.SCALED_ROW)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _MMA.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _MMA.value, 2))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
# FP16 operands are scaled to peak at 2 to this power, which leaves them 28 bits of range below.
_PEAK = gl.constexpr(14)


class ValueProjection(NamedTuple):
    data: Any  # BF16 [heads, LATENT, VALUE]
    head_stride: int
    latent_stride: int
    value_stride: int


@jit
def _fp8_pairs(pairs):
    """int16 pairs of E4M3 as two FP16 tensors: the even values and the odd."""
    if INTERPRETED:
        even = pairs.to(gl.int8).to(gl.float8e4nv, bitcast=True).to(gl.float16)
        odd = (pairs >> 8).to(gl.int8).to(gl.float8e4nv, bitcast=True).to(gl.float16)
    else:
        even, odd = gl.inline_asm_elementwise(
            """{
            .reg .b32 sorted;
            .reg .b16 even, odd;
            prmt.b32 sorted, $2, 0, 0x3120;
            mov.b32 {even, odd}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, even;
            cvt.rn.f16x2.e4m3x2 $1, odd;
            }""",
            "=r,=r,r",
            [pairs],
            dtype=(gl.float16, gl.float16),
            is_pure=True,
            pack=2,
        )
    return even, odd


@jit
def _load_query(q, token, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [2, 16], [4, 1], [1, 0])
    first = q.data + token * q.token_stride
    place = along(0, _HEADS, LAYOUT, 2) * q.head_stride + along(1, WIDTH, LAYOUT, 2)
    return gl.load(first + place).to(gl.float32)


@jit
def _query_operands(q):
    """FP32 [heads, n] as FP16 MMA operands: even and odd dimensions, in groups of up to 128."""
    PAIRS: gl.constexpr = q.shape[1] // 2
    GROUP: gl.constexpr = 64 if PAIRS > 64 else PAIRS
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 64 // GROUP, GROUP // 8, [1, 0])
    even, odd = q.to(gl.float16).reshape(_HEADS, PAIRS, 2).split()
    evens = gl.allocate_shared_memory(gl.float16, [_HEADS, PAIRS], LAYOUT, even)
    odds = gl.allocate_shared_memory(gl.float16, [_HEADS, PAIRS], LAYOUT, odd)
    operands = ()
    for start in gl.static_range(0, PAIRS, GROUP):
        operands += (
            evens.slice(start, GROUP, 1).permute((1, 0)).load(_RIGHT),
            odds.slice(start, GROUP, 1).permute((1, 0)).load(_RIGHT),
        )
    return operands


@jit
def _score(pairs, q_even, q_odd):
    even, odd = _fp8_pairs(pairs.load(_LEFT))
    return mma_v2(odd, q_odd, mma_v2(even, q_even, gl.zeros([KEYS, _HEADS], gl.float32, _MMA)))


@jit
def _gather(buffer, cache, rows, tile, ROW: gl.constexpr, START: gl.constexpr):
    """Start copying bytes from START on of the tile's rows. An absent row becomes zeros."""
    RUN: gl.constexpr = 128 // buffer.dtype.primitive_bitwidth
    LANES: gl.constexpr = buffer.shape[1] // RUN
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
    row = rows_of_tile(rows, tile, LAYOUT)
    first = (cache + row.to(gl.int64) * ROW + START).to(gl.pointer_type(buffer.dtype))
    async_copy.async_load(buffer, first + along(1, buffer.shape[1], LAYOUT, 2), row >= 0)


@jit
def _fetch(buffers, cache, rows, tile, tiles, ROW: gl.constexpr):
    latent, rope, scales = buffers
    if tile < tiles:
        stage = tile % latent.shape[0]
        _gather(latent.index(stage), cache, rows, tile, ROW, 0)
        if ROW == _SCALED_ROW:
            _gather(scales.index(stage), cache, rows, tile, ROW, _LATENT)
            _gather(rope.index(stage), cache, rows, tile, ROW, _LATENT + 16)
        else:
            _gather(rope.index(stage), cache, rows, tile, ROW, _LATENT)
    async_copy.commit_group()


@jit
def _group_scales(scales):
    """A tile's scales [keys, 4] as four columns [keys, 1] beside the scores."""
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]],
        [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [KEYS, 4],
    )
    even, odd = scales.load(LAYOUT).reshape(KEYS, 1, 2, 2).split()
    s0, s2 = even.split()
    s1, s3 = odd.split()
    return relabel(s0, _MMA), relabel(s1, _MMA), relabel(s2, _MMA), relabel(s3, _MMA)


@jit(
    do_not_specialize=["table_stride", "table_width", "page_rows", "keys_are_early"],
    do_not_specialize_on_alignment=["requests", "page_table"],
)
def attend_split(
    q_latent: Heads,
    q_rope: Heads,
    selection: Selection,
    partials: Partials,
    cache,
    page_table,
    requests,
    table_stride,
    table_width,
    page_rows,
    score_scale,
    value_scale,
    keys_are_early,
    ROW: gl.constexpr,
    SELECTED: gl.constexpr,
    TILES: gl.constexpr,
    STAGES: gl.constexpr,
    SKIP_EMPTY: gl.constexpr,
):
    """Grid (splits, T). `score_scale` includes log2(e).

    With SKIP_EMPTY, a split that has no key writes only its log-sum-exp.
    """
    SCALED: gl.constexpr = ROW == _SCALED_ROW
    LISTED: gl.constexpr = triton.next_power_of_2(TILES) * KEYS
    LINE: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    split, token = gl.program_id(0), gl.program_id(1)
    if keys_are_early == 0:
        wait_for_inputs()

    key = gl.arange(0, LISTED, LINE)
    listed = (key < TILES * KEYS) & (split * TILES * KEYS + key < SELECTED)
    first = selection.positions + token.to(gl.int64) * selection.token_stride + split * TILES * KEYS
    position = gl.load(first + key, mask=listed, other=-1)
    place = (token.to(gl.int64) * gl.num_programs(0) + split) * _HEADS
    if SKIP_EMPTY and gl.max(position, 0) < 0:
        gl.store(partials.lse + place + gl.arange(0, _HEADS, LINE), float("-inf"))
        return
    pages = page_table + gl.load(requests + token).to(gl.int64) * table_stride
    row = cache_rows(position, pages, table_width, page_rows)
    rows = gl.allocate_shared_memory(gl.int32, [LISTED], gl.SwizzledSharedLayout(1, 1, 1, [0]), row)
    tiles = 1
    if TILES > 1:
        tiles = gl.max(gl.where(row >= 0, key // KEYS + 1, 0), 0)

    latents = gl.allocate_shared_memory(gl.int16, [STAGES, KEYS, _LATENT // 2], _SWIZZLED)
    if SCALED:
        ropes = gl.allocate_shared_memory(gl.bfloat16, [STAGES, KEYS, _ROPE], _SWIZZLED)
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        scales = gl.allocate_shared_memory(gl.float32, [STAGES, KEYS, 4], PLAIN)
    else:
        NARROW: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        ropes = gl.allocate_shared_memory(gl.int16, [STAGES, KEYS, _ROPE // 2], NARROW)
        scales = ropes
    buffers = (latents, ropes, scales)
    for early in gl.static_range(STAGES):
        _fetch(buffers, cache, rows, gl.to_tensor(early), tiles, ROW)
    wait_for_inputs()
    latent_q = _load_query(q_latent, token, _LATENT)
    rope_q = _load_query(q_rope, token, _ROPE)

    # A power of two for each head moves the query into FP16's range and keeps all its bits.
    largest = gl.maximum(gl.max(gl.abs(latent_q), 1), gl.max(gl.abs(rope_q), 1))[:, None]
    q_unit, q_gain = unit_and_gain(largest, _PEAK)
    q = _query_operands(latent_q * q_gain)
    if SCALED:
        rope_q = gl.convert_layout((rope_q * q_gain).to(gl.bfloat16).permute(1, 0), _RIGHT)
    else:
        rope_q = _query_operands(rope_q * q_gain)
    to_score = gl.convert_layout(q_unit.permute(1, 0), _MMA) * score_scale

    running_max = gl.full([1, _HEADS], -1e30, gl.float32, _MMA)
    sums = gl.zeros([KEYS, _HEADS], gl.float32, _MMA)
    acc = (sums,) * 8
    probs = gl.allocate_shared_memory(gl.float16, [4 * _HEADS, KEYS], _SWIZZLED)
    for tile in range(tiles):
        async_copy.wait_group(STAGES - 1)
        gl.barrier()
        latent, rope = latents.index(tile % STAGES), ropes.index(tile % STAGES)
        if SCALED:
            scale = _group_scales(scales.index(tile % STAGES))
            scores = mma_v2(rope.load(_LEFT), rope_q, gl.zeros([KEYS, _HEADS], gl.float32, _MMA))
            top = gl.maximum(gl.maximum(scale[0], scale[1]), gl.maximum(scale[2], scale[3]))
            headroom = gl.log2(gl.maximum(top, 1e-20)) - _PEAK
        else:
            scale = (1.0, 1.0, 1.0, 1.0)
            scores = _score(rope, rope_q[0], rope_q[1])
            headroom = -_PEAK
        for g in gl.static_range(4):
            scores += _score(latent.slice(g * 64, 64, 1), q[2 * g], q[2 * g + 1]) * scale[g]
        scores = gl.where(rows_of_tile(rows, tile, _MMA) >= 0, scores * to_score, float("-inf"))

        # The running maximum counts the keys' scales, so that p x scale fills FP16's range.
        new_max = gl.maximum(running_max, gl.max(scores + headroom, 0)[None, :])
        rescale, p = gl.exp2(running_max - new_max), gl.exp2(scores - new_max)
        running_max = new_max
        sums = sums * rescale + p
        scaled = gl.join(gl.join(p * scale[0], p * scale[2]), gl.join(p * scale[1], p * scale[3]))
        probs.store(scaled.to(gl.float16).permute(2, 3, 1, 0).reshape(4 * _HEADS, KEYS))
        updated = ()
        for g in gl.static_range(4):
            right = probs.slice(g * _HEADS, _HEADS, 0).permute((1, 0)).load(_RIGHT)
            even, odd = _fp8_pairs(latent.slice(g * 64, 64, 1).permute((1, 0)).load(_LEFT))
            updated += (
                mma_v2(even, right, acc[2 * g] * rescale),
                mma_v2(odd, right, acc[2 * g + 1] * rescale),
            )
        acc = updated
        gl.barrier()
        _fetch(buffers, cache, rows, tile + STAGES, tiles, ROW)

    total = gl.sum(sums, 0)[None, :]
    gl.store(partials.lse + place + index_of(total, 1), running_max + gl.log2(total))
    norm = gl.where(total == 0, 0.0, value_scale / total)
    words = partials.out.to(gl.pointer_type(gl.int32)) + (place + index_of(sums, 1)) * (
        _LATENT // 2
    )
    for g in gl.static_range(4):
        low = (acc[2 * g] * norm).to(gl.bfloat16).to(gl.uint16, bitcast=True)
        high = (acc[2 * g + 1] * norm).to(gl.bfloat16).to(gl.uint16, bitcast=True)
        gl.store(words + g * 64 + index_of(sums, 0), high.to(gl.int32) << 16 | low.to(gl.int32))


@triton.jit(do_not_specialize=["tokens"])
def merge_and_project(
    partials: Partials,
    w_uv: ValueProjection,
    out,
    tokens,
    out_stride,
    VALUE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SKIP_EMPTY: tl.constexpr,
):
    """out [T, heads, VALUE]. The projection is linear, so each split goes through it unmerged."""
    PADDED: tl.constexpr = triton.next_power_of_2(SPLITS)
    head = tl.program_id(1)
    value = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.arange(0, _LATENT)
    rows = w_uv.data + head * w_uv.head_stride + value * w_uv.value_stride
    if not SKIP_EMPTY:
        weights = tl.load(rows + k[None, :] * w_uv.latent_stride)
    wait_for_inputs()

    column = tl.arange(0, TOKENS * PADDED)
    token = tl.minimum(tl.program_id(2) * TOKENS + column // PADDED, tokens - 1).to(tl.int64)
    place = (token * SPLITS + tl.minimum(column % PADDED, SPLITS - 1)) * _HEADS + head
    row = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[None, :]
    out += row * out_stride + head * VALUE + value
    lse = tl.load(partials.lse + place, mask=column % PADDED < SPLITS, other=float("-inf"))
    sources = partials.out + place[None, :] * _LATENT + k[:, None]
    if SKIP_EMPTY:
        written = lse != float("-inf")
        if tl.max(written.to(tl.int32)) == 0:
            tl.store(out, tl.zeros([ROWS, TOKENS], tl.bfloat16), mask=row < tokens)
            return
        weights = tl.load(rows + k[None, :] * w_uv.latent_stride)
        inputs = tl.load(sources, mask=written[None, :], other=0.0)
    else:
        inputs = tl.load(sources)
    lse = lse.reshape(TOKENS, PADDED)
    split_weights = tl.exp2(lse - tl.maximum(tl.max(lse, 1), -1e30)[:, None])
    # The largest weight is 1, unless the token has no keys at all.
    split_weights /= tl.maximum(tl.sum(split_weights, 1), 1.0)[:, None]
    y = tl.sum(tl.dot(weights, inputs).reshape(ROWS, TOKENS, PADDED) * split_weights[None, :, :], 2)
    tl.store(out, y.to(tl.bfloat16), mask=row < tokens)
