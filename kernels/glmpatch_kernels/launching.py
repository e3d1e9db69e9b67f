"""Launching kernels, and compiling them for a chip that need not be present."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.compiled: list[Any] = []

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.arch}"  # Triton keeps one kernel cache for each value of this

    def get_current_stream(self, _device: str) -> None:
        return None


def _absent_gpu() -> _AbsentGpu | None:
    """The chip being compiled for, inside `compile_only`."""
    return driver._active if isinstance(driver._active, _AbsentGpu) else None


@contextmanager
def compile_only(arch: int) -> Iterator[list[Any]]:
    """Make ops compile their kernels for `arch` (90, 100) and run nothing; yields the kernels.

    Meta tensors do as arguments. The binaries land in Triton's disk cache for other processes.
    """
    gpu, previous = _AbsentGpu(arch), driver._active
    driver.set_active(gpu)
    try:
        yield gpu.compiled
    finally:
        driver.set_active(previous)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, warps: int, **constants: Any) -> None:
    """Launch as a programmatic dependent: the kernel must call `wait_for_inputs`."""
    gpu = _absent_gpu()
    compiled = kernel.run(
        *args, grid=grid, warmup=gpu is not None, num_warps=warps, launch_pdl=True, **constants
    )
    if gpu is not None:
        gpu.compiled.append(compiled)
