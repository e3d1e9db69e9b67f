"""The language of the device code: Gluon on a GPU, plain Triton in Triton's interpreter."""

import triton

if triton.knobs.runtime.interpret:
    from glmpatch_kernels._interpreter import async_copy, gl, hopper, jit, mma_v2
else:
    from triton.experimental.gluon import jit
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

# The interpreter cannot run PTX, so each piece of it has a portable twin behind this flag.
INTERPRETED = gl.constexpr(triton.knobs.runtime.interpret)

__all__ = ["INTERPRETED", "async_copy", "gl", "hopper", "jit", "mma_v2"]
