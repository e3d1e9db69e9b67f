"""GEMMs for a few tokens, which are a read of their weights.

out [T, OUT_ROWS] = x @ [first; second]^T.
"""

from glmpatch_kernels._device import (
    along,
    dense_product,
    index_of,
    multiply,
    product_layout,
    relabel,
    split_rows,
    sum_over_warps,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import async_copy, gl, jit
from glmpatch_kernels._outbox import as_words, push, row_offsets

SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(32, 1, 2, [2, 1, 0]))
_CHUNK = gl.constexpr(128)


@jit
def _row(first, second, row, K: gl.constexpr, FIRST_ROWS: gl.constexpr):
    return first + row * K if row < FIRST_ROWS else second + (row - FIRST_ROWS) * K


@jit
def _store(y, start, out, tokens, OUT_ROWS: gl.constexpr):
    """`y` is what `sum_over_warps` makes of the rows from `start`."""
    row, token = start + index_of(y, 0), index_of(y, 1)
    gl.store(out + token * OUT_ROWS + row, y.to(gl.bfloat16), mask=token < tokens)


@jit(do_not_specialize=["tokens"])
def project(
    x,
    first,
    second,
    out,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
):
    """A block takes ROWS rows, which wait in registers."""
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    gl.static_assert(ROWS >= 16)
    start = gl.program_id(0) * ROWS
    rows = _row(first, second, start, K, FIRST_ROWS) + along(1, ROWS, TILE) * K
    y = dense_product(rows + along(0, WARPS, TILE) * 0, x, x_stride, tokens, K, TOKENS, PREFETCH)
    _store(y, start, out, tokens, OUT_ROWS)


@jit(do_not_specialize=["tokens"])
def project_staged(
    x,
    first,
    second,
    out,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
    TURNS: gl.constexpr,
    route,
    RANKS: gl.constexpr,
):
    """A block takes ROWS rows TURNS times. It reads x once, and keeps all of it in registers.

    Weights pass through a ring in shared memory, whose PREFETCH stages fill before the wait.
    With a `route`, the output also goes to RANKS inboxes.
    """
    STRIDE: gl.constexpr = WARPS * _CHUNK
    STEPS: gl.constexpr = K // STRIDE
    STAGES: gl.constexpr = PREFETCH if PREFETCH < TURNS * STEPS else TURNS * STEPS
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [WARPS, 1, 1], [2, 1, 0])
    gl.static_assert(K % STRIDE == 0 and ROWS >= 16)
    ring = gl.allocate_shared_memory(gl.bfloat16, [STAGES, WARPS, ROWS, _CHUNK], SWIZZLED)
    places = along(1, ROWS, LINES) * K + along(0, WARPS, LINES) * _CHUNK + along(2, _CHUNK, LINES)
    starts, sources = (), ()
    for turn in gl.static_range(TURNS):
        starts += ((gl.program_id(0) + turn * gl.num_programs(0)) * ROWS,)
        within = gl.minimum(starts[turn], OUT_ROWS - ROWS)
        sources += (_row(first, second, within, K, FIRST_ROWS) + places,)
    for i in gl.static_range(STAGES):
        async_copy.async_load(ring.index(i), sources[i // STEPS] + i % STEPS * STRIDE)
        async_copy.commit_group()

    wait_for_inputs()
    k = along(0, WARPS, TILE) * _CHUNK + along(2, _CHUNK, TILE)
    x_rows, inputs = x + gl.minimum(along(1, TOKENS, TILE), tokens - 1) * x_stride + k, ()
    for step in gl.static_range(STEPS):
        inputs += (gl.load(x_rows + step * STRIDE),)
    if route is not None:
        PAIRS: gl.constexpr = gl.BlockedLayout([1, 1], [ROWS // 2, 64 // ROWS], [1, WARPS], [0, 1])
        token, column = along(1, TOKENS, PAIRS, 2), 2 * along(0, ROWS // 2, PAIRS, 2)
        offsets = row_offsets(route, token, tokens, OUT_ROWS, RANKS) + 2 * column

    for turn in gl.static_range(TURNS):
        product = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, product_layout(WARPS))
        for i in gl.static_range(turn * STEPS, (turn + 1) * STEPS):
            async_copy.wait_group(STAGES - 1)
            gl.barrier()
            weights = ring.index(i % STAGES).load(TILE)
            if i + STAGES < TURNS * STEPS:
                gl.barrier()
                source = sources[(i + STAGES) // STEPS] + (i + STAGES) % STEPS * STRIDE
                async_copy.async_load(ring.index(i % STAGES), source)
            async_copy.commit_group()
            product = multiply(weights, inputs[i % STEPS], product, 8)
        y = sum_over_warps(product)
        if starts[turn] < OUT_ROWS:
            if route is not None:
                words = relabel(as_words(*split_rows(y)), PAIRS)
                push(route, offsets + 2 * starts[turn], words, token < tokens, RANKS, words.numel)
            _store(y, starts[turn], out, tokens, OUT_ROWS)
