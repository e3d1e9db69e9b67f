"""Has the next kernels' weights pulled into L2 while an exchange waits."""

from glmpatch_kernels._dialect import INTERPRETED, gl, jit

# Rows of the grid that do nothing else. An SM's copy engine asks for only so much at a time.
GRID_ROWS = gl.constexpr(8)


@jit
def prefetch(starts, count, size, block, BLOCKS: gl.constexpr, WARPS: gl.constexpr):
    """This block's part of `count` ranges of `size` bytes. Nobody waits for them."""
    if not INTERPRETED:
        threads = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        index = threads * BLOCKS + block
        gl.inline_asm_elementwise(
            """{
            .reg .pred wanted;
            setp.ne.u64 wanted, $1, 0;
            @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=r,l,r",
            [gl.load(starts + index, mask=index < count, other=0), size],
            dtype=gl.int32,
            is_pure=False,
            pack=1,
        )
