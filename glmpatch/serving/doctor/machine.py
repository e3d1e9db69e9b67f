"""The GPUs, the driver and the libraries, inspected without importing torch or vLLM."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from glmpatch.checkpoint.findings import Finding
from glmpatch.errors import printable
from glmpatch.host.gpus import ASSUMABLE, BLACKWELL, HOPPER, NODE_GPUS, Gpu, visible_gpus
from glmpatch.serving.arguments import ServeArgs

_PINNED = ("torch", "transformers", "flashinfer-python", "nvidia-cutlass-dsl")


def check_libraries() -> Iterator[Finding]:
    """Warns of each library that is not the version that vLLM asks for."""
    for line in (metadata.requires("vllm") if installed_version("vllm") else None) or ():
        wanted = Requirement(line)
        if wanted.name in _PINNED and not wanted.marker:
            found = installed_version(wanted.name)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                pin = f"{wanted.name}{wanted.specifier}"
                yield Finding(False, f"vLLM asks for {pin}, but found {found or 'none'}.")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def node_gpus(assume: str | None) -> list[Gpu]:
    """Eight of an ASSUMABLE kind, or else this machine's."""
    return [ASSUMABLE[assume]] * NODE_GPUS if assume else visible_gpus()


def check_gpus(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if len(names := sorted({gpu.name for gpu in gpus})) > 1:
        yield Finding(False, f"The GPUs differ ({', '.join(names)}), but share one plan.")
    for name in sorted({gpu.name for gpu in gpus if gpu.generation not in (HOPPER, BLACKWELL)}):
        yield Finding(False, f"{name} is neither Hopper nor Blackwell, which the kernels are for.")
    needed, driver = _torch_cuda_major(), gpus[0].driver if gpus else None
    if needed and driver and driver // 1000 < needed:
        supported = f"{driver // 1000}.{driver % 1000 // 10}"
        yield Finding(True, f"The driver runs CUDA {supported}, but torch needs CUDA {needed}.")


def check_shared_memory(args: ServeArgs) -> Iterator[Finding]:
    """vLLM keeps an offloaded cache there, and finds it too small only after loading weights."""
    if (asked := args.kv_offloading_size) and args.kv_offloading_backend == "native":
        free = shutil.disk_usage("/dev/shm").free / 2**30
        if asked > free:
            message = f"--kv-offloading-size asks for {asked:g} GiB, and /dev/shm has {free:.1f}."
            yield Finding(False, message)


def check_tls_files(args: ServeArgs) -> Iterator[Finding]:
    """vLLM opens them last of all."""
    for path in (args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs):
        if path and not os.access(path, os.R_OK):
            yield Finding(True, f"The TLS file {printable(path, 100)} cannot be read.")


def _torch_cuda_major() -> int | None:
    spec = find_spec("torch")
    source = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = source.read_text() if source and source.is_file() else ""
    match = re.search(r"^cuda\b.*= *['\"](\d+)\.", text, re.MULTILINE)
    return int(match[1]) if match else None
