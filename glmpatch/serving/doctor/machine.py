"""The GPUs, the driver and the libraries, inspected without importing torch or vLLM."""

import ctypes
import json
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from glmpatch.checkpoint.findings import Finding

HOPPER, BLACKWELL = 9, 10
_PINNED = ("torch", "transformers", "flashinfer-python", "nvidia-cutlass-dsl")
_PROBE_TIMEOUT_S = 60
_COMPUTE_CAPABILITY_MAJOR = 75  # a CUdevice_attribute


class Gpu(NamedTuple):
    """`generation` is the major compute capability, `driver` the newest CUDA it runs (13000)."""

    name: str
    generation: int
    total_bytes: int
    free_bytes: int | None = None
    driver: int | None = None


# With the memory that CUDA reports, which is less than the name plate says.
ASSUMABLE = {
    "b200": Gpu("B200", BLACKWELL, int(178.3 * 2**30)),
    "h200": Gpu("H200", HOPPER, int(139.8 * 2**30)),
    "h100": Gpu("H100", HOPPER, int(79.2 * 2**30)),
}


def node_gpus(assume: str | None) -> list[Gpu]:
    """Eight of an ASSUMABLE kind, or else this machine's."""
    return [ASSUMABLE[assume]] * 8 if assume else visible_gpus()


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA shows; none if it cannot be asked.

    A child asks, because a process that has initialised CUDA cannot fork workers.
    """
    probe = f"import {__name__} as machine; machine._print_gpus()"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [sys.executable, "-c", probe], env=env, capture_output=True, timeout=_PROBE_TIMEOUT_S
        )
        return [Gpu(*fields) for fields in json.loads(child.stdout.splitlines()[-1])]
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        return []


def _print_gpus() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def ask(function: str, answer: Any, *arguments: int) -> Any:
        if status := getattr(cuda, function)(ctypes.byref(answer), *arguments):
            raise RuntimeError(f"{function} returned {status}")
        return answer

    cuda.cuInit(0)
    driver = ask("cuDriverGetVersion", ctypes.c_int()).value
    gpus = []
    for index in range(ask("cuDeviceGetCount", ctypes.c_int()).value):
        device = ask("cuDeviceGet", ctypes.c_int(), index).value
        name = ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value
        major = ask("cuDeviceGetAttribute", ctypes.c_int(), _COMPUTE_CAPABILITY_MAJOR, device)
        total = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device)
        identity = ask("cuDeviceGetUuid", ctypes.create_string_buffer(16), device).raw
        gpus.append(Gpu(name.decode(), major.value, total.value, _free_bytes(identity), driver))
    print(json.dumps(gpus))


def _free_bytes(identity: bytes) -> int | None:
    """From NVML, since CUDA would need a context on each GPU. Some containers do not allow it."""
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(bytes=identity)}")
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    except Exception:
        return None


def check_gpus(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if len(names := sorted({gpu.name for gpu in gpus})) > 1:
        yield Finding(False, f"The GPUs differ ({', '.join(names)}), but share one plan.")
    for name in sorted({gpu.name for gpu in gpus if gpu.generation not in (HOPPER, BLACKWELL)}):
        yield Finding(False, f"{name} is neither Hopper nor Blackwell, which the kernels are for.")
    needed, driver = _torch_cuda_major(), gpus[0].driver if gpus else None
    if needed and driver and driver // 1000 < needed:
        supported = f"{driver // 1000}.{driver % 1000 // 10}"
        yield Finding(True, f"The driver runs CUDA {supported}, but torch needs CUDA {needed}.")


def check_libraries() -> Iterator[Finding]:
    """Warns of each library that is not the version that vLLM asks for."""
    for line in (metadata.requires("vllm") if _version("vllm") else None) or ():
        wanted = Requirement(line)
        if wanted.name in _PINNED and not wanted.marker:
            found = _version(wanted.name)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                pin = f"{wanted.name}{wanted.specifier}"
                yield Finding(False, f"vLLM asks for {pin}, but found {found or 'none'}.")


def check_flashinfer(generation: int | None) -> Iterator[Finding]:
    """A warning at most: a filled cache, or another backend, may still get the server up."""
    wanted = _version("flashinfer-python")
    packages = ["flashinfer-jit-cache"]
    if not os.environ.get("FLASHINFER_CUBIN_DIR"):
        packages.append("flashinfer-cubin")
    if lacking := [name for name in packages if not wanted or _version(name) != wanted]:
        effect = (
            "Hopper then cannot run BF16 experts offline, unless they are only the draft's and "
            "have --speculative-config.moe_backend=triton."
            if generation == HOPPER
            else "On Blackwell the start then fails offline, or vLLM picks slower kernels."
        )
        yield Finding(
            False,
            f"FlashInfer's prebuilt binaries are missing or of another version "
            f"({', '.join(lacking)}). {effect} To get them: vllm download-kernels",
        )


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _torch_cuda_major() -> int | None:
    spec = find_spec("torch")
    source = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = source.read_text() if source and source.is_file() else ""
    match = re.search(r"^cuda\b.*= *['\"](\d+)\.", text, re.MULTILINE)
    return int(match[1]) if match else None
