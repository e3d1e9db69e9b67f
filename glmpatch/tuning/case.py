"""What to tune for: the GPU, the model's config and the cache format. None of it needs torch."""

from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host import gpus
from glmpatch.host.files import read_json
from glmpatch.patching.features import FP8_CACHES


def cache_format(gpu: gpus.Gpu, kv_cache_dtype: str, backend: str) -> str:
    """The FP8 format that vLLM stores under these options. If it stores none, its default one."""
    if kv_cache_dtype not in FP8_CACHES:
        return gpu.default_cache_format
    if kv_cache_dtype == "fp8_ds_mla" or backend.upper() == "FLASHMLA_SPARSE":
        return "fp8_ds_mla"
    return gpu.default_cache_format if backend.upper() == "AUTO" else "fp8"


def first_gpu() -> gpus.Gpu:
    """The first that CUDA shows."""
    gpu = next(iter(gpus.visible_gpus()), None)
    if gpu is None:
        raise GlmpatchError("Tuning needs a GPU, and CUDA shows none.")
    if gpu.generation not in (gpus.HOPPER, gpus.BLACKWELL):
        capability = f"{gpu.generation}.{gpu.minor}"
        raise GlmpatchError(f"Our kernels need sm_90 or sm_100, and {gpu.name} is {capability}.")
    return gpu


def read_model_config(model: Path) -> dict[str, Any]:
    """`model` is a checkpoint's folder, or its config.json."""
    return read_json(model / "config.json" if model.is_dir() else model, "model's config")
