"""qkv_a for a few tokens, from weights that are on the chip by the time that x is.

out [T, OUT_ROWS] = x @ [first; second]^T. A block for each SM loads all its rows during the
all-reduce before it: 16 into shared memory and 8 into registers, which is about what an SM holds.

The query's latent gets half of an RMSNorm: its weight. Its squares, summed for each block, go to
`sum_squares` [T, PARTS]. What follows is linear, so the division can come later.
"""

from typing import Any, NamedTuple

import triton

from glmpatch_kernels._device import (
    along,
    index_of,
    multiply,
    product_layout,
    stacked,
    sum_over_warps,
    summed_layout,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import async_copy, gl, jit
from glmpatch_kernels.projection import layout
from glmpatch_kernels.projection._gemm import SWIZZLED

ROWS, WARPS = gl.constexpr(24), gl.constexpr(8)
PARTS = gl.constexpr(triton.cdiv(layout.Q_LORA, ROWS.value))
REGISTERS = 200  # for each thread. More would leave no room for a block of stock's all-reduce.
_Q_LORA, _CHUNK = gl.constexpr(layout.Q_LORA), gl.constexpr(64)


class QueryNorm(NamedTuple):
    weight: Any  # BF16 [Q_LORA]
    sum_squares: Any  # out: FP32 [T, PARTS]


@jit
def _rows(first, second, row, K: gl.constexpr, FIRST_ROWS: gl.constexpr, OUT_ROWS: gl.constexpr):
    """Past the last row, that one again."""
    row = gl.minimum(row, OUT_ROWS - 1)
    rows = gl.where(row < FIRST_ROWS, first + row * K, second + (row - FIRST_ROWS) * K)
    return gl.multiple_of(rows, [16, 16, 16])


@jit(do_not_specialize=["tokens"])
def project_resident(
    x,
    first,
    second,
    out,
    tokens,
    x_stride,
    norm: QueryNorm,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
):
    STRIDE: gl.constexpr = WARPS * _CHUNK
    STEPS: gl.constexpr = K // STRIDE
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0])
    gl.static_assert(K % STRIDE == 0)
    start = gl.program_id(0) * ROWS
    row = start + along(0, 32, summed_layout(WARPS, 32), 2)
    gains = gl.load(norm.weight + row, row < _Q_LORA, 1.0)
    upper = gl.allocate_shared_memory(gl.bfloat16, [STEPS, WARPS, 16, _CHUNK], SWIZZLED)
    rows = _rows(first, second, start + along(1, 16, LINES), K, FIRST_ROWS, OUT_ROWS)
    rows += along(0, WARPS, LINES) * _CHUNK + along(2, _CHUNK, LINES)
    for step in gl.static_range(STEPS):
        async_copy.async_load(upper.index(step), rows + step * STRIDE)
    async_copy.commit_group()
    k, lower = along(0, WARPS, TILE) * _CHUNK + along(2, _CHUNK, TILE), ()
    rows = _rows(first, second, start + 16 + along(1, 8, TILE), K, FIRST_ROWS, OUT_ROWS) + k
    for step in gl.static_range(STEPS):
        lower += (gl.load(rows + step * STRIDE, cache_modifier=".cg"),)
    wait_for_inputs()

    x_rows, inputs = x + gl.minimum(along(1, TOKENS, TILE), tokens - 1) * x_stride + k, ()
    top = gl.zeros([WARPS, 16, TOKENS], gl.float32, product_layout(WARPS))
    bottom = top
    for step in gl.static_range(STEPS):
        # x runs ahead by 32 registers, and by those of the weights that are done with.
        for ahead in gl.static_range(len(inputs), min(STEPS, step + (32 + 8 * step) // TOKENS)):
            inputs += (gl.load(x_rows + ahead * STRIDE),)
        if step == 0:
            async_copy.wait_group(0)
            gl.barrier()
        bottom = multiply(stacked(lower[step], lower[step]), inputs[step], bottom, 8)
        top = multiply(upper.index(step).load(TILE), inputs[step], top, 8)

    y = sum_over_warps(stacked(top, bottom))
    token, is_own = index_of(y, 1), row < gl.minimum(start + ROWS, OUT_ROWS)
    if start < _Q_LORA:
        squares = gl.sum(gl.where(is_own & (row < _Q_LORA), y * y, 0.0), 0)[None, :]
        gl.store(norm.sum_squares + token * PARTS + gl.program_id(0), squares, token < tokens)
    y = (y * gains.to(gl.float32)).to(gl.bfloat16)
    gl.store(out + token * OUT_ROWS + row, y, is_own & (token < tokens))
