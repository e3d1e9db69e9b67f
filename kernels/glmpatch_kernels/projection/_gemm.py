"""A GEMM for a few tokens, which is a read of its weights."""

from glmpatch_kernels._device import along, dense_product, index_of, tile_layout
from glmpatch_kernels._dialect import gl, jit


@jit(do_not_specialize=["tokens"])
def project(
    x,
    first,
    second,
    norm_weight,
    out,
    sum_squares,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    NORMED_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
):
    """out [T, OUT_ROWS] = x @ [first; second]^T.

    The first NORMED_ROWS outputs get half of an RMSNorm: its weight. Their squares, summed for each
    block, go to `sum_squares` [T, blocks]. What follows is linear, so the division can come later.
    """
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    block = gl.program_id(0)
    start = block * ROWS
    weights = first + start * K if start < FIRST_ROWS else second + (start - FIRST_ROWS) * K
    rows = weights + along(1, ROWS, TILE) * K + along(0, WARPS, TILE) * 0
    y = dense_product(rows, x, x_stride, tokens, K, TOKENS, PREFETCH)
    row, token = index_of(y, 0), index_of(y, 1)
    if NORMED_ROWS > 0:  # noqa: SIM102 (the outer test is for the compiler)
        if start < NORMED_ROWS:
            total = gl.sum(gl.where(row < ROWS, y * y, 0.0), 0)[None, :]
            gl.store(
                sum_squares + token * (NORMED_ROWS // ROWS) + block, total, mask=token < tokens
            )
            y *= gl.load(norm_weight + start + row % ROWS).to(gl.float32)
    place = token * OUT_ROWS + start + row
    gl.store(out + place, y.to(gl.bfloat16), mask=(token < tokens) & (row < ROWS))
