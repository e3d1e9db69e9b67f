"""The GPUs that CUDA shows to this process, found without importing torch."""

import json
import subprocess
import sys
import uuid
from collections import Counter
from typing import NamedTuple

HOPPER, BLACKWELL = 9, 10
NODE_GPUS = 8
_PROBE_TIMEOUT_S = 120

# Run in a child, because a process that has initialised CUDA cannot fork workers.
_PROBE = """
import json
from ctypes import CDLL, byref, c_int, c_size_t, create_string_buffer as text

def ask(function, answer, *arguments):
    if getattr(cuda, function)(byref(answer), *arguments):
        raise SystemExit(function)
    return answer

cuda = CDLL("libcuda.so.1")
cuda.cuInit(0)
for index in range(ask("cuDeviceGetCount", c_int()).value):
    device = ask("cuDeviceGet", c_int(), index).value
    print(json.dumps({
        "name": ask("cuDeviceGetName", text(256), 256, device).value.decode(),
        "generation": ask("cuDeviceGetAttribute", c_int(), 75, device).value,
        "minor": ask("cuDeviceGetAttribute", c_int(), 76, device).value,
        "total_bytes": ask("cuDeviceTotalMem_v2", c_size_t(), device).value,
        "driver": ask("cuDriverGetVersion", c_int()).value,
        "uuid": ask("cuDeviceGetUuid", text(16), device).raw.hex(),
    }))
"""


class Gpu(NamedTuple):
    """The compute capability is `generation`.`minor`; `driver` is the newest CUDA (13000)."""

    name: str
    generation: int
    total_bytes: int
    free_bytes: int | None = None
    driver: int | None = None
    minor: int = 0

    @property
    def arch(self) -> int:
        """Such as 100 for sm_100."""
        return 10 * self.generation + self.minor

    @property
    def default_cache_format(self) -> str:
        """The FP8 format that vLLM chooses for this model's KV cache."""
        return "fp8_ds_mla" if self.generation == HOPPER else "fp8"


# With the memory that CUDA reports, which is less than the name plate says.
ASSUMABLE = {
    "b200": Gpu("B200", BLACKWELL, int(178.3 * 2**30)),
    "b300": Gpu("B300", BLACKWELL, int(267.7 * 2**30), minor=3),
    "h200": Gpu("H200", HOPPER, int(139.8 * 2**30)),
    "h100": Gpu("H100", HOPPER, int(79.2 * 2**30)),
}


def visible_gpus() -> list[Gpu]:
    """Respects CUDA_VISIBLE_DEVICES and MIG. There are none if the driver does not answer."""
    argv = [sys.executable, "-IS", "-c", _PROBE]
    try:
        lines = subprocess.check_output(argv, stderr=subprocess.DEVNULL, timeout=_PROBE_TIMEOUT_S)
    except subprocess.SubprocessError:
        return []
    found = map(json.loads, lines.splitlines())
    return [Gpu(free_bytes=_free_bytes(fields.pop("uuid")), **fields) for fields in found]


def gpu_count() -> int:
    return len(visible_gpus())


def describe_gpus() -> str:
    """Such as "8x NVIDIA B200"."""
    counts = Counter(gpu.name for gpu in visible_gpus())
    return ", ".join(f"{n}x {name}" for name, n in counts.items()) or "unknown"


def is_blackwell() -> bool:
    return any(gpu.generation == BLACKWELL for gpu in visible_gpus())


def _free_bytes(identity: str) -> int | None:
    """From NVML, since CUDA would need a context on each GPU. Some containers do not allow it."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(identity)}")
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        finally:
            pynvml.nvmlShutdown()
    except Exception:
        return None
