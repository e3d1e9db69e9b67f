"""Causal attention within each prompt of a step, continuing from the attention to its cached keys.

A block takes half a head of adjacent rows, whichever requests they are of, so the grid depends on
the step's size alone.
"""

import triton
import triton.language as tl

from glmpatch_kernels._device import wait_for_inputs
from glmpatch_kernels.prompt_attention import layout
from glmpatch_kernels.sparse_mla import layout as mla
from glmpatch_kernels.sparse_mla.heads import Heads

_HEADS, _ROPE = tl.constexpr(mla.HEADS), tl.constexpr(mla.ROPE)
_NOPE, _VALUE = tl.constexpr(layout.NOPE), tl.constexpr(layout.VALUE)
_LOW = tl.constexpr(128)  # NOPE is no power of two, so it goes in two parts
_HALF = tl.constexpr(layout.VALUE // 2)  # the sums of all values would not fit in the registers


@triton.jit
def _columns(rows, mask, START: tl.constexpr, WIDTH: tl.constexpr):
    return tl.load(rows[:, None] + START + tl.arange(0, WIDTH)[None, :], mask[:, None], 0.0)


@triton.jit(do_not_specialize=["tokens"])
def attend_own(
    q_nope: Heads,
    q_rope: Heads,
    heads,
    k_rope,
    firsts,
    cached_lse,
    out,
    tokens,
    score_scale,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Grid (2 heads, T / QUERIES). `out` has the cached keys' result, and gets that of all."""
    head, half = tl.program_id(0) // 2, tl.program_id(0) % 2 * _HALF
    # The last rows have the most keys, so they start first.
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES + tl.arange(0, QUERIES)
    wait_for_inputs()

    first = tl.load(firsts + row, row < tokens, tokens)
    own = (first <= row) & (row < tokens)
    begin, end = tl.min(first), tl.max(tl.where(own, row + 1, 0))
    if end == 0:
        return
    query = q_nope.data + row * q_nope.token_stride + head * q_nope.head_stride
    q_low, q_high = _columns(query, own, 0, _LOW), _columns(query, own, _LOW, _NOPE - _LOW)
    rotated = q_rope.data + row * q_rope.token_stride + head * q_rope.head_stride
    q_rotated = _columns(rotated, own, 0, _ROPE)

    split = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :]
    lse = cached_lse + (row[:, None] * SPLITS + split) * _HEADS + head
    lse = tl.load(lse, own[:, None] & (split < SPLITS), float("-inf"))
    running_max = tl.maximum(tl.max(lse, 1), -1e30)
    total = tl.sum(tl.exp2(lse - running_max[:, None]), 1)
    out += (row * _HEADS + head) * _VALUE + half
    acc = _columns(out, own, 0, _HALF).to(tl.float32) * total[:, None]
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        present, place = key < end, heads + (key * _HEADS + head) * (_NOPE + _VALUE)
        scores = tl.dot(q_low, _columns(place, present, 0, _LOW).T)
        scores = tl.dot(q_high, _columns(place, present, _LOW, _NOPE - _LOW).T, scores)
        scores = tl.dot(q_rotated, _columns(k_rope + key * _ROPE, present, 0, _ROPE).T, scores)
        seen = (key[None, :] >= first[:, None]) & (key[None, :] <= row[:, None])
        scores = tl.where(seen, scores * score_scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale, p = tl.exp2(running_max - new_max), tl.exp2(scores - new_max[:, None])
        running_max, total = new_max, total * rescale + tl.sum(p, 1)
        values = _columns(place + half, present, _NOPE, _HALF)
        acc = tl.dot(p.to(tl.bfloat16), values, acc * rescale[:, None])
    result = (acc / total[:, None]).to(tl.bfloat16)
    tl.store(out[:, None] + tl.arange(0, _HALF)[None, :], result, own[:, None])
