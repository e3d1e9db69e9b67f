"""Whether FlashInfer has its prebuilt binaries, found without importing it."""

import os
import re
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from glmpatch.checkpoint.findings import Finding
from glmpatch.host.gpus import BLACKWELL, HOPPER
from glmpatch.serving.doctor.machine import installed_version
from glmpatch.serving.environment import offline_environment

_CUBINS, _MODULES = "flashinfer-cubin", "flashinfer-jit-cache"
# The folders of trtllm-gen's attention and MoE kernels, which differ from release to release.
_PINS = re.compile(r'TRTLLM_GEN_(?:FMHA|BMM): str = \(?\s*"(\w+/[^"]+/)"')


def check_flashinfer(generation: int | None) -> Iterator[Finding]:
    """An error where a start cannot do without them, and can neither fetch nor build them."""
    wanted = installed_version("flashinfer-python")
    lacking = [
        name for name in (_MODULES, _CUBINS) if not wanted or installed_version(name) != wanted
    ]
    cache = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home(), ".cache/flashinfer")
    chosen = os.environ.get("FLASHINFER_CUBIN_DIR")
    held = 1.0
    if chosen or _CUBINS in lacking:  # FlashInfer prefers a chosen folder to the package.
        held = _share_held(Path(chosen) if chosen else cache / "cubins")
        lacking = [name for name in lacking if name != _CUBINS]
        if held < 1:
            lacking.append("the cubins in FLASHINFER_CUBIN_DIR" if chosen else _CUBINS)
    if not lacking:
        return

    no_cubins = held == 0 and bool(offline_environment()["FLASHINFER_NO_DOWNLOAD"])
    no_modules = _MODULES in lacking and not (
        _can_compile() or any(cache.glob(f"{wanted}/10*/cached_ops/*/*.so"))
    )
    fails = generation == BLACKWELL and (no_cubins or no_modules)
    if generation == HOPPER:
        effect = (
            "Hopper then cannot run BF16 experts offline, unless they are only the draft's and "
            "have --speculative-config.moe_backend=triton."
        )
    elif fails:
        effect = "Blackwell needs them, its cache lacks them, and the start cannot get them."
    else:
        effect = "A start may have to fetch or build some, and can fail at that."
    yield Finding(
        fails,
        f"FlashInfer's prebuilt binaries are missing or of another version "
        f"({', '.join(lacking)}). {effect} To get them: vllm download-kernels",
    )


def _share_held(folder: Path) -> float:
    """Of the cubins that each pin's manifest lists, the share in `folder`; the least of those.

    A cache that earlier starts have filled holds only those that they used.
    """
    spec = find_spec("flashinfer")
    source = Path(spec.origin).with_name("artifacts.py") if spec and spec.origin else None
    shares = []
    for pin in _PINS.findall(source.read_text()) if source and source.is_file() else ():
        manifest = folder / pin / "checksums.txt"
        words = manifest.read_text(errors="replace").split() if manifest.is_file() else []
        files = [folder / pin / word for word in words if word.endswith(".cubin")]
        shares.append(sum(f.is_file() and f.stat().st_size > 0 for f in files) / max(len(files), 1))
    return min(shares, default=0)


def _can_compile() -> bool:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return any(map(shutil.which, places)) and shutil.which("ninja") is not None
