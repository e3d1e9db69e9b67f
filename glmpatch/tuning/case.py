"""What to tune for: the GPU, the model's config and the cache format. None of it needs torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host import gpus
from glmpatch.host.files import read_json
from glmpatch.patching.features import FP8_CACHES


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str  # such as "9.0"

    @property
    def generation(self) -> int:
        return int(self.capability.partition(".")[0])

    @property
    def default_cache_format(self) -> str:
        return "fp8_ds_mla" if self.generation == gpus.HOPPER else "fp8"

    def cache_format(self, kv_cache_dtype: str, backend: str) -> str | None:
        """The FP8 format that vLLM stores under these options; None for any other format."""
        if kv_cache_dtype not in FP8_CACHES:
            return None
        if kv_cache_dtype == "fp8_ds_mla" or backend.upper() == "FLASHMLA_SPARSE":
            return "fp8_ds_mla"
        return self.default_cache_format if backend.upper() == "AUTO" else "fp8"


def first_gpu() -> Gpu:
    """The first that CUDA shows."""
    found = next(iter(gpus.visible_gpus()), None)
    if found is None:
        raise GlmpatchError("Tuning needs a GPU, and CUDA shows none.")
    gpu = Gpu(found.name, f"{found.generation}.{found.minor}")
    if gpu.generation not in (gpus.HOPPER, gpus.BLACKWELL):
        raise GlmpatchError(
            f"Our kernels need sm_90 or sm_100, and {gpu.name} is {gpu.capability}."
        )
    return gpu


def read_model_config(model: Path) -> dict[str, Any]:
    """`model` is a checkpoint's folder, or its config.json."""
    return read_json(model / "config.json" if model.is_dir() else model, "model's config")
