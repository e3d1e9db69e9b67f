"""The language of the device code: Gluon on a GPU, plain Triton in Triton's interpreter."""

from importlib import import_module

import triton

if triton.knobs.runtime.interpret:
    # By name: no GPU runs it, so it is not among the imports that a plan's hash covers.
    _twin = import_module("glmpatch_kernels._interpreter")
    async_copy, gl, hopper = _twin.async_copy, _twin.gl, _twin.hopper
    jit, mma_v2 = _twin.jit, _twin.mma_v2
else:
    from triton.experimental.gluon import jit
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

# The interpreter cannot run PTX, so each piece of it has a portable twin behind this flag.
INTERPRETED = gl.constexpr(triton.knobs.runtime.interpret)

__all__ = ["INTERPRETED", "async_copy", "gl", "hopper", "jit", "mma_v2"]
