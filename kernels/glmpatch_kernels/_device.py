"""Device helpers that every op shares.

Small-batch GEMMs work on *warp tiles*: tensors [warps, rows, k] in which each warp owns one slice.
Lane (g, t) = (lane // 4, lane % 4) holds rows g, g + 8, ... and runs of consecutive k, so a tile
goes from global memory into MMA registers in 16-byte loads and never touches shared memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glmpatch_kernels._dialect import INTERPRETED, gl, jit, mma_v2


@triton.jit
def wait_for_inputs():
    """Wait for the previous kernel, then let the next one start.

    Before this a kernel may read only weights and what was complete before the previous kernel
    passed its own wait. It may write no temporary, whose memory that kernel may still be using.
    """
    if not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def flush_stores():
    """Return once the whole GPU can see what this block has stored."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "fence.acq_rel.gpu; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )
        tl.debug_barrier()


@triton.jit
def prefetch_to_l2(pointer, BYTES: tl.constexpr):
    """Have the copy engine pull a contiguous range into L2. One thread asks; nobody waits."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            """{
            .reg .pred first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [pointer.to(tl.int64), BYTES],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _add(a, b):
    return a + b


@jit
def cumsum(x, AXIS: gl.constexpr):
    return tl.cumsum(x, AXIS) if INTERPRETED else gl.associative_scan(x, AXIS, _add)


@triton.constexpr_function
def tile_layout(warps, run):
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@triton.constexpr_function
def product_layout(warps):
    """Of [warps, rows, columns]: each warp's own product."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@triton.constexpr_function
def _axis_layout(layout, dim, ndim):
    for other in reversed(range(ndim)):
        if other != dim:
            layout = gl.SliceLayout(other, layout)
    return layout


@jit
def along(DIM: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr, NDIM: gl.constexpr = 3):
    """0 .. SIZE-1 along one axis of a tensor in LAYOUT, of size 1 along the others."""
    index = gl.arange(0, SIZE, _axis_layout(LAYOUT, DIM, NDIM))
    for other in gl.static_range(NDIM):
        if other != DIM:
            index = gl.expand_dims(index, other)
    return index


@jit
def index_of(x, DIM: gl.constexpr):
    """Each element's coordinate along DIM, broadcastable against `x`."""
    return along(DIM, x.shape[DIM], x.type.layout, len(x.shape))


@jit
def relabel(x, LAYOUT: gl.constexpr):
    """A change of layout that the compiler proves to move no data."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@jit
def stream(pointers):
    """Load a tile of int32 weights, in runs of 4, that this SM will not read again.

    It bypasses L1, which keeps the activations, and has L2 fetch 256 bytes at a time, which suits
    DRAM better than the 64 that a row contributes to one request.
    """
    if INTERPRETED:
        words = gl.load(pointers)
    else:
        words = gl.inline_asm_elementwise(
            "ld.global.L1::no_allocate.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l,l,l,l",
            [pointers.to(gl.int64)],
            dtype=gl.int32,
            is_pure=False,
            pack=4,
        )
    return words


@jit
def halves(words):
    """An int32 tile [w, rows, n] as the BF16 [w, rows, 2 n] that it holds.

    Loops carry BF16 as words. The compiler would repack 16-bit values right after their load, and
    so wait for it.
    """
    low = words.to(gl.int16).to(gl.bfloat16, bitcast=True)
    high = (words >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)
    return gl.join(low, high).reshape(words.shape[0], words.shape[1], 2 * words.shape[2])


@jit
def mma_order(tile, RUN: gl.constexpr):
    """Reorder the last axis so that each lane's runs of RUN fall where an MMA reads that lane.

    A dot product is the same in any order that both sides share, so nothing has to move.
    """
    OUTER: gl.constexpr = tile.numel // (4 * RUN)
    return tile.reshape(OUTER, 4, RUN // 2, 2).permute(0, 2, 1, 3).reshape(tile.shape)


@jit
def multiply(weights, inputs, product, RUN: gl.constexpr):
    """product [w, rows, n] + weights [w, rows, k] @ inputs [w, n, k]^T; tiles in runs of RUN."""
    MMA: gl.constexpr = product.type.layout
    a = relabel(mma_order(weights, RUN), gl.DotOperandLayout(0, MMA, 2))
    b = relabel(mma_order(inputs, RUN).permute(0, 2, 1), gl.DotOperandLayout(1, MMA, 2))
    return mma_v2(a, b, product)


@triton.constexpr_function
def _sum_layout(warps, rows):
    row_lanes = min(rows // 2, 32)
    return gl.BlockedLayout(
        [warps, 2, 1], [1, row_lanes, 32 // row_lanes], [1, 1, warps], [1, 2, 0]
    )


@triton.constexpr_function
def summed_layout(warps, rows):
    """Of what `sum_over_warps` returns."""
    return gl.SliceLayout(0, _sum_layout(warps, rows))


@jit
def sum_over_warps(product):
    """[warps, rows, n] to [rows, n], in a fixed order. A thread gets two adjacent rows."""
    ROWS_FIRST: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 2, 0])
    parts = gl.allocate_shared_memory(gl.float32, product.shape, ROWS_FIRST, product)
    return gl.sum(parts.load(_sum_layout(product.shape[0], product.shape[1])), 0)


@jit
def split_rows(x):
    """The even and the odd rows of what `sum_over_warps` returns."""
    return x.reshape(x.shape[0] // 2, 2, x.shape[1]).permute(0, 2, 1).split()


@jit
def stacked(upper, lower):
    """The rows of two tensors [warps, rows, n], one after the other."""
    both = gl.join(upper, lower).permute(0, 3, 1, 2)
    return both.reshape(upper.shape[0], 2 * upper.shape[1], upper.shape[2])


@jit
def dense_product(
    row_pointers,
    x,
    x_stride,
    tokens,
    K: gl.constexpr,
    TOKENS: gl.constexpr,
    PREFETCH: gl.constexpr,
):
    """Some BF16 weight rows times TOKENS rows of `x`, with K split among the warps.

    `row_pointers` [warps, rows, 1] is in `tile_layout(warps, 8)`; 8 rows are padded to an MMA's 16
    by repeating them. PREFETCH chunks of weights are loaded before this calls `wait_for_inputs`.
    Returns FP32 [max(rows, 16), TOKENS]; columns past `tokens` repeat the last token.
    """
    WARPS: gl.constexpr = row_pointers.shape[0]
    ROWS: gl.constexpr = row_pointers.shape[1]
    MMA_ROWS: gl.constexpr = 16 if ROWS == 8 else ROWS
    CHUNK: gl.constexpr = 128
    STRIDE: gl.constexpr = WARPS * CHUNK
    STEPS: gl.constexpr = K // STRIDE
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    gl.static_assert(K % STRIDE == 0)

    k = along(0, WARPS, TILE) * CHUNK + along(2, CHUNK, TILE)
    token = gl.minimum(along(1, TOKENS, TILE), tokens - 1)
    chunks = ()
    for step in gl.static_range(PREFETCH if PREFETCH < STEPS else STEPS):
        chunks += (gl.load(row_pointers + k + step * STRIDE, cache_modifier=".cg"),)
    wait_for_inputs()

    product = gl.zeros([WARPS, MMA_ROWS, TOKENS], gl.float32, product_layout(WARPS))
    for step in gl.static_range(STEPS):
        inputs = gl.load(x + token * x_stride + k + step * STRIDE)
        weights = chunks[step]
        if ROWS == 8:
            weights = stacked(weights, weights)
        product = multiply(weights, inputs, product, 8)
        if step + PREFETCH < STEPS:
            chunks += (
                gl.load(row_pointers + k + (step + PREFETCH) * STRIDE, cache_modifier=".cg"),
            )
    return sum_over_warps(product)
