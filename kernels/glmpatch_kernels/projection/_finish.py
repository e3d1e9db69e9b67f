"""All that lies between the projections and attention, in one launch.

Its blocks have four jobs: absorbing W_UK; and, for one token each, RoPE with the cache write, the
indexer's key, and the indexer's query.
"""

import triton
import triton.language as tl

from glmpatch_kernels._device import wait_for_inputs
from glmpatch_kernels.projection import layout
from glmpatch_kernels.sparse_mla import layout as mla

ABSORB_BLOCKS = tl.constexpr(64)
_HEADS, _LATENT, _ROPE = tl.constexpr(mla.HEADS), tl.constexpr(mla.LATENT), tl.constexpr(mla.ROPE)
_PAGE, _SCALED_ROW = tl.constexpr(mla.PAGE), tl.constexpr(mla.SCALED_ROW)
_Q_LORA, _NOPE = tl.constexpr(layout.Q_LORA), tl.constexpr(layout.NOPE)
_INDEX_HEADS, _INDEX_DIM = tl.constexpr(layout.INDEX_HEADS), tl.constexpr(layout.INDEX_DIM)
_FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _inverse_rms(squares, token, eps, PARTS: tl.constexpr):
    """Of the query's latent: a scalar for one token, or [n] for tokens [n, 1]."""
    parts = tl.load(squares + token * PARTS + tl.arange(0, PARTS))
    return tl.rsqrt(tl.sum(parts, len(parts.shape) - 1) / _Q_LORA + eps)


@triton.jit
def _rotated(values, cos_sin):
    """RoPE on adjacent pairs among the first ROPE columns of FP32 [rows, columns]."""
    pair = tl.arange(0, values.shape[1] // 2)[None, :]
    cos = tl.load(cos_sin + pair, mask=pair < _ROPE // 2, other=1.0).to(tl.float32)
    sin = tl.load(cos_sin + _ROPE // 2 + pair, mask=pair < _ROPE // 2, other=0.0).to(tl.float32)
    even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(values.shape)


@triton.jit
def _to_fp8(values, LEAST_PEAK: tl.constexpr):
    """FP32 [rows, n] as E4M3, and the least powers of two [rows, 1] that make the rows fit."""
    scale = tl.maximum(tl.max(tl.abs(values), 1), LEAST_PEAK)[:, None] * (1 / _FP8_MAX)
    bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    inverse = (0x7F000000 - bits).to(tl.float32, bitcast=True)
    return (values * inverse).to(tl.float8e4nv), bits.to(tl.float32, bitcast=True)


@triton.jit
def _row(pointer, WIDTH: tl.constexpr):
    return tl.load(pointer + tl.arange(0, WIDTH)[None, :]).to(tl.float32)


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _write_cache_row(row, latent, rope, inverse_scale, ROW: tl.constexpr):
    values = row.to(tl.pointer_type(tl.float8e4nv))
    if ROW == _SCALED_ROW:
        fp8, scales = _to_fp8(latent.reshape(4, 128), 1e-4 * _FP8_MAX)
        tl.store(values + _grid(4, 128, 128), fp8)
        tl.store((row + _LATENT).to(tl.pointer_type(tl.float32)) + _grid(4, 1, 1), scales)
        tail = (row + _LATENT + 16).to(tl.pointer_type(tl.bfloat16))
        tl.store(tail + _grid(1, _ROPE, 0), rope.to(tl.bfloat16))
    else:
        tl.store(values + _grid(1, _LATENT, 0), (latent * inverse_scale).to(tl.float8e4nv))
        tl.store(values + _LATENT + _grid(1, _ROPE, 0), (rope * inverse_scale).to(tl.float8e4nv))


@triton.jit
def _write_index_key(page, offset, key, PACKED_SCALES: tl.constexpr):
    """A page holds all its keys, then all their scales."""
    fp8, scale = _to_fp8(key, 1e-4)
    values = page.to(tl.pointer_type(tl.float8e4nv)) + offset * _INDEX_DIM
    tl.store(values + _grid(1, _INDEX_DIM, 0), fp8)
    bits = scale.to(tl.int32, bitcast=True)
    if PACKED_SCALES:
        bits = (bits >> 23) * 0x01010101
    scales = (page + _PAGE * _INDEX_DIM).to(tl.pointer_type(tl.int32))
    tl.store(scales + offset + _grid(1, 1, 0), bits)


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["positions", "slots", "index_slots"],
)
def finish(
    low_rank,
    squares,
    heads,
    positions,
    w_uk,
    kv_gain,
    cos_sin,
    cache,
    slots,
    query,
    index_gain,
    index_bias,
    index_cos_sin,
    index_cache,
    index_slots,
    index_query,
    index_weights,
    selection,
    tokens,
    w_head_stride,
    page_stride,
    index_page_stride,
    eps,
    index_eps,
    inverse_cache_scale,
    inverse_query_scale,
    LOW_RANK: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROW: tl.constexpr,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
):
    """low_rank [T, LOW_RANK] is qkv_a's output, and heads [T, HEAD_ROWS] q_b's, not yet divided."""
    HEAD: tl.constexpr = _NOPE + _ROPE
    QUERY: tl.constexpr = _LATENT + _ROPE
    block = tl.program_id(0)
    if block < ABSORB_BLOCKS:
        COLUMNS: tl.constexpr = _HEADS * _LATENT // ABSORB_BLOCKS
        head, start = block // (_LATENT // COLUMNS), block % (_LATENT // COLUMNS) * COLUMNS
        weights = w_uk + head * w_head_stride + start
        upper = tl.load(weights + _grid(128, COLUMNS, _LATENT))
        lower = tl.load(weights + 128 * _LATENT + _grid(_NOPE - 128, COLUMNS, _LATENT))
        wait_for_inputs()
        every = tl.arange(0, TOKENS)[:, None]
        within = tl.minimum(every, tokens - 1)
        nope = heads + within * HEAD_ROWS + head * HEAD
        first, second = (
            tl.load(nope + _grid(1, 128, 0)),
            tl.load(nope + 128 + _grid(1, _NOPE - 128, 0)),
        )
        factor = _inverse_rms(squares, within, eps, PARTS)[:, None] * inverse_query_scale
        absorbed = tl.dot(second, lower, tl.dot(first, upper)) * factor
        place = (every * _HEADS + head) * QUERY + start + _grid(1, COLUMNS, 0)
        tl.store(query + place, absorbed.to(query.dtype.element_ty), mask=every < tokens)
        return

    job, token = (block - ABSORB_BLOCKS) // tokens, (block - ABSORB_BLOCKS) % tokens
    kv = low_rank + token * LOW_RANK + _Q_LORA
    wait_for_inputs()
    angles = tl.load(positions + token) * _ROPE
    if job == 0:
        slot = tl.load(slots + token)
        turning = tl.load(heads + token * HEAD_ROWS + _NOPE + _grid(_HEADS, _ROPE, HEAD))
        latent, rope, gain = _row(kv, _LATENT), _row(kv + _LATENT, _ROPE), _row(kv_gain, _LATENT)
        scale = _inverse_rms(squares, token, eps, PARTS) * inverse_query_scale
        turned = _rotated(turning.to(tl.float32), cos_sin + angles) * scale
        tail = query + token * _HEADS * QUERY + _LATENT + _grid(_HEADS, _ROPE, QUERY)
        tl.store(tail, turned.to(query.dtype.element_ty))
        if slot >= 0:
            latent *= tl.rsqrt(tl.sum(latent * latent) / _LATENT + eps) * gain
            row = cache + slot // _PAGE * page_stride + slot % _PAGE * ROW
            _write_cache_row(
                row, latent, _rotated(rope, cos_sin + angles), inverse_cache_scale, ROW
            )
    elif SELECTED > 0:
        if job == 1:
            index_slot, key = tl.load(index_slots + token), _row(kv + QUERY, _INDEX_DIM)
            key -= tl.sum(key) / _INDEX_DIM
            key *= tl.rsqrt(tl.sum(key * key) / _INDEX_DIM + index_eps)
            key = key * _row(index_gain, _INDEX_DIM) + _row(index_bias, _INDEX_DIM)
            key = _rotated(key, index_cos_sin + angles)
            if index_slot >= 0:
                page = index_cache + index_slot // _PAGE * index_page_stride
                _write_index_key(page, index_slot % _PAGE, key, PACKED_SCALES)
            tl.store(selection + token * SELECTED + tl.arange(0, SELECTED), -1)
        else:
            cells = _grid(_INDEX_HEADS, _INDEX_DIM, _INDEX_DIM)
            asking = tl.load(heads + token * HEAD_ROWS + _HEADS * HEAD + cells).to(tl.float32)
            shares = tl.load(kv + QUERY + _INDEX_DIM + _grid(_INDEX_HEADS, 1, 1)).to(tl.float32)
            asking *= _inverse_rms(squares, token, eps, PARTS)
            fp8, scales = _to_fp8(_rotated(asking, index_cos_sin + angles), 1e-4)
            tl.store(index_query + token * _INDEX_HEADS * _INDEX_DIM + cells, fp8)
            shares *= scales * (_INDEX_DIM * _INDEX_HEADS) ** -0.5
            tl.store(index_weights + token * _INDEX_HEADS + _grid(_INDEX_HEADS, 1, 1), shares)
