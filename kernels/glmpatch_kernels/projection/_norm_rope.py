"""All that lies between the projections and attention, in one launch.

Its blocks have four jobs: absorbing W_UK; and, for one token each, the cache row with the query's
RoPE, the indexer's key, and the indexer's query.

Stock fills the caches several launches before attention, so its attention may read them before it
waits. They are therefore written and flushed here before the next kernel may start. That needs only
qkv_a's output, which was complete before q_b began, and q_b touches no cache.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from glmpatch_kernels._device import flush_stores, wait_for_inputs
from glmpatch_kernels._rope import FP8_MAX, apply_rope, offsets, to_fp8
from glmpatch_kernels.projection import layout
from glmpatch_kernels.projection._lora import PARTS
from glmpatch_kernels.sparse_mla import layout as mla_layout

ABSORB_BLOCKS = tl.constexpr(64)
_PADDED_PARTS = tl.constexpr(triton.next_power_of_2(PARTS.value))
_HEADS = tl.constexpr(mla_layout.HEADS)
_LATENT, _ROPE = tl.constexpr(mla_layout.LATENT), tl.constexpr(mla_layout.ROPE)
_PAGE, _SCALED_ROW = tl.constexpr(mla_layout.PAGE), tl.constexpr(mla_layout.SCALED_ROW)
_Q_LORA, _NOPE = tl.constexpr(layout.Q_LORA), tl.constexpr(layout.NOPE)
_INDEX_HEADS, _INDEX_DIM = tl.constexpr(layout.INDEX_HEADS), tl.constexpr(layout.INDEX_DIM)
_HEAD_DIM = tl.constexpr(layout.NOPE + mla_layout.ROPE)
_QUERY_DIM = tl.constexpr(mla_layout.LATENT + mla_layout.ROPE)


class Projected(NamedTuple):
    qkv_lora: Any  # BF16 [T, LORA_WIDTH]: qkv_a's output, then the indexer's key and head weights
    q: Any  # BF16 [T, Q_WIDTH]: q_b's output, then the indexer's query; not yet divided by the RMS
    sum_squares: Any  # FP32 [T, PARTS], of the query's latent


class Mla(NamedTuple):
    w_uk: Any
    w_uk_head_stride: int
    kv_norm_weight: Any
    eps: float
    cos_sin: Any
    cache: Any
    page_stride: int
    inverse_cache_scale: float
    query: Any  # out
    inverse_query_scale: float


class Indexer(NamedTuple):
    norm_weight: Any
    norm_bias: Any
    eps: float
    cos_sin: Any
    cache: Any
    page_stride: int
    query: Any  # out
    head_weights: Any  # out
    topk_indices: Any  # out: all -1


@triton.jit
def _inverse_rms(sum_squares, token, eps):
    """Of the query's latent: a scalar for one token, or [n] for tokens [n, 1]."""
    part = tl.arange(0, _PADDED_PARTS)
    parts = tl.load(sum_squares + token * PARTS + part, part < PARTS, 0.0)
    return tl.rsqrt(tl.sum(parts, len(parts.shape) - 1) / _Q_LORA + eps)


@triton.jit
def _load_row(pointer, WIDTH: tl.constexpr):
    """Past L1, since the previous kernel may still be running."""
    return tl.load(pointer + tl.arange(0, WIDTH)[None, :], cache_modifier=".cg").to(tl.float32)


@triton.jit
def _write_cache_row(row, latent, rope, inverse_scale, ROW: tl.constexpr):
    values = row.to(tl.pointer_type(tl.float8e4nv))
    if ROW == _SCALED_ROW:
        fp8, scales = to_fp8(latent.reshape(4, 128), 1e-4 * FP8_MAX)
        tl.store(values + offsets(4, 128, 128), fp8)
        tl.store((row + _LATENT).to(tl.pointer_type(tl.float32)) + offsets(4, 1, 1), scales)
        tail = (row + _LATENT + 16).to(tl.pointer_type(tl.bfloat16))
        tl.store(tail + offsets(1, _ROPE, 0), rope.to(tl.bfloat16))
    else:
        tl.store(values + offsets(1, _LATENT, 0), (latent * inverse_scale).to(tl.float8e4nv))
        tl.store(values + _LATENT + offsets(1, _ROPE, 0), (rope * inverse_scale).to(tl.float8e4nv))


@triton.jit
def _write_index_key(page, offset, key, PACKED_SCALES: tl.constexpr):
    """A page holds all its keys, then all their scales."""
    fp8, scale = to_fp8(key, 1e-4)
    values = page.to(tl.pointer_type(tl.float8e4nv)) + offset * _INDEX_DIM
    tl.store(values + offsets(1, _INDEX_DIM, 0), fp8)
    bits = scale.to(tl.int32, bitcast=True)
    if PACKED_SCALES:
        bits = (bits >> 23) * 0x01010101
    scales = (page + _PAGE * _INDEX_DIM).to(tl.pointer_type(tl.int32))
    tl.store(scales + offset + offsets(1, 1, 0), bits)


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["positions", "slots", "index_slots"],
)
def norm_rope_absorb(
    projected: Projected,
    mla: Mla,
    indexer: Indexer | None,
    positions,
    slots,
    index_slots,
    tokens,
    LORA_WIDTH: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROW: tl.constexpr,
    SELECTED: tl.constexpr,
    PACKED_SCALES: tl.constexpr,
):
    block = tl.program_id(0)
    if block < ABSORB_BLOCKS:
        COLUMNS: tl.constexpr = _HEADS * _LATENT // ABSORB_BLOCKS
        head, start = block // (_LATENT // COLUMNS), block % (_LATENT // COLUMNS) * COLUMNS
        weights = mla.w_uk + head * mla.w_uk_head_stride + start
        upper = tl.load(weights + offsets(128, COLUMNS, _LATENT))
        lower = tl.load(weights + 128 * _LATENT + offsets(_NOPE - 128, COLUMNS, _LATENT))
        wait_for_inputs()
        every = tl.arange(0, TOKENS)[:, None]
        within = tl.minimum(every, tokens - 1)
        q_nope = projected.q + within * Q_WIDTH + head * _HEAD_DIM
        first = tl.load(q_nope + offsets(1, 128, 0))
        second = tl.load(q_nope + 128 + offsets(1, _NOPE - 128, 0))
        inverse_rms = _inverse_rms(projected.sum_squares, within, mla.eps)[:, None]
        factor = inverse_rms * mla.inverse_query_scale
        absorbed = tl.dot(second, lower, tl.dot(first, upper)) * factor
        place = (every * _HEADS + head) * _QUERY_DIM + start + offsets(1, COLUMNS, 0)
        tl.store(mla.query + place, absorbed.to(mla.query.dtype.element_ty), mask=every < tokens)
        return

    job, token = (block - ABSORB_BLOCKS) // tokens, (block - ABSORB_BLOCKS) % tokens
    kv = projected.qkv_lora + token * LORA_WIDTH + _Q_LORA
    q = projected.q + token * Q_WIDTH
    angles = tl.load(positions + token, cache_modifier=".cg") * _ROPE
    if job == 0:
        slot = tl.load(slots + token, cache_modifier=".cg")
        kv_c, k_pe = _load_row(kv, _LATENT), _load_row(kv + _LATENT, _ROPE)
        norm_weight = _load_row(mla.kv_norm_weight, _LATENT)
        if slot >= 0:
            kv_c *= tl.rsqrt(tl.sum(kv_c * kv_c) / _LATENT + mla.eps) * norm_weight
            k_pe = apply_rope(k_pe, mla.cos_sin + angles)
            row = mla.cache + slot // _PAGE * mla.page_stride + slot % _PAGE * ROW
            _write_cache_row(row, kv_c, k_pe, mla.inverse_cache_scale, ROW)
        flush_stores()
        wait_for_inputs()
        q_pe = tl.load(q + _NOPE + offsets(_HEADS, _ROPE, _HEAD_DIM)).to(tl.float32)
        scale = _inverse_rms(projected.sum_squares, token, mla.eps) * mla.inverse_query_scale
        q_pe = apply_rope(q_pe, mla.cos_sin + angles) * scale
        tail = mla.query + token * _HEADS * _QUERY_DIM + _LATENT
        tl.store(tail + offsets(_HEADS, _ROPE, _QUERY_DIM), q_pe.to(mla.query.dtype.element_ty))
    elif SELECTED > 0:
        if job == 1:
            index_slot = tl.load(index_slots + token, cache_modifier=".cg")
            key = _load_row(kv + _QUERY_DIM, _INDEX_DIM)
            key -= tl.sum(key) / _INDEX_DIM
            key *= tl.rsqrt(tl.sum(key * key) / _INDEX_DIM + indexer.eps)
            key *= _load_row(indexer.norm_weight, _INDEX_DIM)
            key += _load_row(indexer.norm_bias, _INDEX_DIM)
            key = apply_rope(key, indexer.cos_sin + angles)
            if index_slot >= 0:
                page = indexer.cache + index_slot // _PAGE * indexer.page_stride
                _write_index_key(page, index_slot % _PAGE, key, PACKED_SCALES)
            tl.store(indexer.topk_indices + token * SELECTED + tl.arange(0, SELECTED), -1)
            flush_stores()
            wait_for_inputs()
        else:
            wait_for_inputs()
            cells = offsets(_INDEX_HEADS, _INDEX_DIM, _INDEX_DIM)
            each_head = offsets(_INDEX_HEADS, 1, 1)
            index_q = tl.load(q + _HEADS * _HEAD_DIM + cells).to(tl.float32)
            head_weights = tl.load(kv + _QUERY_DIM + _INDEX_DIM + each_head).to(tl.float32)
            index_q *= _inverse_rms(projected.sum_squares, token, mla.eps)
            fp8, scales = to_fp8(apply_rope(index_q, indexer.cos_sin + angles), 1e-4)
            tl.store(indexer.query + token * _INDEX_HEADS * _INDEX_DIM + cells, fp8)
            head_weights *= scales * (_INDEX_DIM * _INDEX_HEADS) ** -0.5
            tl.store(indexer.head_weights + token * _INDEX_HEADS + each_head, head_weights)
