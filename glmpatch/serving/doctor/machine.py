"""The GPUs, the driver and the libraries, inspected without importing torch or vLLM."""

import os
import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from glmpatch.checkpoint.findings import Finding
from glmpatch.host.gpus import BLACKWELL, HOPPER, Gpu, visible_gpus

_PINNED = ("torch", "transformers", "flashinfer-python", "nvidia-cutlass-dsl")
# With the memory that CUDA reports, which is less than the name plate says.
ASSUMABLE = {
    "b200": Gpu("B200", BLACKWELL, int(178.3 * 2**30)),
    "h200": Gpu("H200", HOPPER, int(139.8 * 2**30)),
    "h100": Gpu("H100", HOPPER, int(79.2 * 2**30)),
}


def node_gpus(assume: str | None) -> list[Gpu]:
    """Eight of an ASSUMABLE kind, or else this machine's."""
    return [ASSUMABLE[assume]] * 8 if assume else visible_gpus()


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
