"""Which ptxas assembles our kernels. It imports neither torch nor Triton, so a launcher can ask.

Triton ships a ptxas for each generation, and writes the newest PTX that the one in use accepts.
Importing FlashInfer points Triton at the ptxas on PATH instead, which may be older. Our kernels
keep Triton's own, so that they are the same in every process and in any order of imports.
"""

import os
import re
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

NATIVE_FP4_RELEASE = (13, 2)
"""The first CUDA release that can convert FP4 to BF16 in one instruction."""


class Ptxas(NamedTuple):
    path: str
    release: tuple[int, ...]  # major, minor, build


@cache
def ptxas(arch: int) -> Ptxas:
    """For a chip (90, 100): Triton's own or, in a Triton stripped of it, the first that stands in.

    FlashInfer only ever copies PATH's into the variable, so its import changes nothing here.
    """
    triton = find_spec("triton")
    if triton is None or triton.origin is None:
        raise FileNotFoundError("Triton is not installed; it comes with vLLM")
    folder = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    name = "ptxas-blackwell" if arch >= 100 else "ptxas"
    variable = f"TRITON_{name.upper().replace('-', '_')}_PATH"
    for choice in (folder / name, os.environ.get(variable), "ptxas", folder / "ptxas"):
        if choice and (path := shutil.which(choice)):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if release := re.search(r", V(\d+)\.(\d+)\.(\d+)", banner):
                return Ptxas(str(path), tuple(map(int, release.groups())))
    raise FileNotFoundError(f"no working ptxas for sm_{arch} in {folder}, ${variable} or PATH")


def ptxas_version(arch: int) -> str:
    """Such as "13.3.33"."""
    return ".".join(map(str, ptxas(arch).release))


def has_native_fp4(arch: int) -> bool:
    """Whether both the chip and its ptxas convert FP4. Otherwise shifts and masks do."""
    return arch >= 100 and ptxas(arch).release >= NATIVE_FP4_RELEASE
