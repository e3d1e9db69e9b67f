"""Reductions and a scan over a whole block, of vectors in the layout `runs`.

Each has one barrier, and one instruction across the warps. Triton's own need several of each.
"""

import triton

from glmpatch_kernels._device import along, cumsum, relabel
from glmpatch_kernels._dialect import gl, jit

LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@triton.constexpr_function
def run_length(size, warps):
    return max(1, size // (32 * warps))


@triton.constexpr_function
def runs(size, warps):
    """Each thread holds one run of consecutive values."""
    return gl.BlockedLayout([run_length(size, warps)], [32], [warps], [0])


@triton.constexpr_function
def _lanes(warps):
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@jit
def _by_warp(x, WARPS: gl.constexpr):
    return x.reshape(WARPS, x.numel // WARPS)


@jit
def _publish(x):
    return gl.allocate_shared_memory(x.dtype, x.shape, LINE, x)


@jit
def _collect(published, WARPS: gl.constexpr):
    """Each warp's value, in every warp. They repeat, since only all 32 lanes reduce at once."""
    return published.gather(gl.arange(0, 32, gl.SliceLayout(0, _lanes(WARPS))) % WARPS, 0)


@jit
def block_max(x, WARPS: gl.constexpr):
    return gl.max(_collect(_publish(gl.max(_by_warp(x, WARPS), 1)), WARPS), 0)


@jit
def block_range(lows, highs, WARPS: gl.constexpr):
    """The least of `lows`, and the greatest of `highs`."""
    least = _publish(gl.min(_by_warp(lows, WARPS), 1))
    most = _publish(gl.max(_by_warp(highs, WARPS), 1))
    return gl.min(_collect(least, WARPS), 0), gl.max(_collect(most, WARPS), 0)


@jit
def sum_before(x, WARPS: gl.constexpr):
    """The exclusive prefix sums, and the total."""
    own = _by_warp(x, WARPS)
    totals = _collect(_publish(gl.sum(own, 1)), WARPS)
    earlier = along(1, 32, _lanes(WARPS), 2) < along(0, WARPS, _lanes(WARPS), 2)
    offset = gl.sum(gl.where(earlier, totals[None, :], 0), 1)
    offset = relabel(offset, gl.SliceLayout(1, own.type.layout))[:, None]
    before = (cumsum(own, 1) - own + offset).reshape(x.shape)
    return relabel(before, x.type.layout), gl.sum(totals, 0) // (32 // WARPS)
