"""The GPUs that CUDA shows to this process, found without importing torch."""

import subprocess
import sys

# Run in a child, because a process that has initialised CUDA cannot fork workers.
_PROBE = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    print(count.value)
"""


def gpu_count() -> int:
    """Respects CUDA_VISIBLE_DEVICES and MIG. With no driver it is 0."""
    probe = subprocess.run([sys.executable, "-IS", "-c", _PROBE], capture_output=True, text=True)
    return int(probe.stdout or 0)
