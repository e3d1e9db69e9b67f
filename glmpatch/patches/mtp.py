"""What the patches on MTP's draft model ask of it."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP

from glmpatch.ops.adoption import on_every_rank, require, require_plain_glm


def adopts(patch: str, speculator: Any, model: Any) -> bool:
    """Whether the patch may change this draft model. If not, its receipt has the reason."""

    def attempt() -> None:
        require_plain_glm(speculator.vllm_config.model_config)
        require(type(model) is DeepseekV32MTP, f"{type(model).__name__} is not covered")

    with set_current_vllm_config(speculator.vllm_config):
        return on_every_rank(patch, attempt)
