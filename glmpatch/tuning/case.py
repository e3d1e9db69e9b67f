"""What to tune for: the GPU, the model's config and the cache format. None of it needs torch."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError

_HOPPER, _BLACKWELL = "9", "10"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str  # such as "9.0"

    @property
    def default_cache_format(self) -> str:
        return "fp8_ds_mla" if self.capability.startswith(f"{_HOPPER}.") else "fp8"

    def cache_format(self, kv_cache_dtype: str, backend: str) -> str | None:
        """The FP8 format that vLLM stores under these options; None for any other format."""
        if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla"):
            return None
        if kv_cache_dtype == "fp8_ds_mla" or backend.upper() == "FLASHMLA_SPARSE":
            return "fp8_ds_mla"
        return self.default_cache_format if backend.upper() == "AUTO" else "fp8"


def first_gpu() -> Gpu:
    """The first visible GPU, from NVML's command line, which needs no CUDA context."""
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not device or device.startswith("-"):
        raise GlmpatchError("Tuning needs a GPU, and CUDA_VISIBLE_DEVICES hides them all.")
    query = [
        "nvidia-smi",
        f"--id={device}",
        "--query-gpu=name,compute_cap",
        "--format=csv,noheader",
    ]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        name, capability = (part.strip() for part in answer.stdout.rsplit(",", 1))
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise GlmpatchError(f"Tuning needs a GPU, and nvidia-smi names none: {error}") from error
    if capability.partition(".")[0] not in (_HOPPER, _BLACKWELL):
        raise GlmpatchError(f"Our kernels need sm_90 or sm_100, and {name} is {capability}.")
    return Gpu(name, capability)


def read_model_config(model: Path) -> dict[str, Any]:
    """`model` is a checkpoint's folder, or its config.json."""
    path = model / "config.json" if model.is_dir() else model
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise GlmpatchError(f"Cannot read the model's config {path}: {error}") from error
    if not isinstance(config, dict):
        raise GlmpatchError(f"The model's config {path} is not a JSON object.")
    return config
