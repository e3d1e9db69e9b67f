"""The vLLM model loader behind `generated.LOAD_FORMAT`.

vLLM's own dummy weights are so small that all tokens pick the same experts, which makes a
step look faster than it is. These keep activations near variance 1 through all 78 layers.
"""

from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from glmpatch.checkpoint.configs import MARKER
from glmpatch.checkpoint.draws import Draws

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Small updates keep the tokens' hidden states apart, and so their experts too.
_RESIDUAL_GAIN = 0.2
_BIAS_SPREAD = 0.01
# E4M3 bytes for 128 to 448, and the RMS of such a scale times a random E2M1 value.
_SCALE_BYTES = (0x70, 0x7F)
_QUANTISED_RMS = 810.0


class GeneratedLoader(BaseModelLoader):
    """Fills a target or draft model in place. Each value depends on only its name and the seed."""

    def download_model(self, model_config: "ModelConfig") -> None:
        """There are no files to fetch."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: "ModelConfig") -> None:
        config = model_config.hf_config
        parameters = dict(model.named_parameters())
        draws = Draws(getattr(config, MARKER, {}).get("seed", 0), next(model.parameters()).device)
        for name, parameter in parameters.items():
            if name.endswith("weight_scale_2"):
                packed = parameters[name.removesuffix("_scale_2")]
                _fill_global_scales(name, parameter.data, 2 * packed.shape[-1], draws)
            else:
                _fill(name, parameter.data, config, draws)


def _gain(name: str) -> float:
    if not any(part in name for part in (".o_proj.", ".down_proj.", ".w2_")):
        return 1.0
    # Every rank draws the same values, so their sum grows with the ranks and not with its root.
    return _RESIDUAL_GAIN / get_tensor_model_parallel_world_size()


def _copy_scales(tensor: torch.Tensor, scales: torch.Tensor) -> None:
    """One scale per expert, or one for a linear layer: gate and up share theirs."""
    tensor.copy_(scales[:, None] if tensor.ndim == 2 else scales)


def _scale_count(name: str, tensor: torch.Tensor) -> int:
    return len(tensor) if ".w13_" in name or ".w2_" in name else 1


def _fill_global_scales(name: str, tensor: torch.Tensor, fan_in: int, draws: Draws) -> None:
    scales = draws.uniform(name, 0.8, 1.2, _scale_count(name, tensor))
    _copy_scales(tensor, scales * (_gain(name) / _QUANTISED_RMS / fan_in**0.5))


def _fill(name: str, tensor: torch.Tensor, config: Any, draws: Draws) -> None:
    module, _, leaf = name.rpartition(".")
    if tensor.dtype == torch.uint8:
        tensor.random_(0, 256, generator=draws.stream(name))
    elif tensor.dtype == torch.float8_e4m3fn:
        tensor.view(torch.uint8).random_(*_SCALE_BYTES, generator=draws.stream(name))
    elif leaf in ("q_scale", "k_scale", "v_scale"):
        tensor.copy_(draws.cache_scale(module, leaf))
    elif leaf == "prob_scale":
        pass  # vLLM takes the initial value to mean that the checkpoint has none
    elif leaf.endswith("input_scale"):
        count = _scale_count(name, tensor)
        _copy_scales(tensor, draws.input_scales(name, count, after_swiglu=_gain(name) != 1))
    elif leaf == "e_score_correction_bias" or module.endswith(".gate"):
        block = name.rpartition(".mlp.")[0]
        bias, gains = draws.router(block, len(tensor), config.num_experts_per_tok, _BIAS_SPREAD)
        if leaf == "weight":
            rows = torch.nn.functional.normalize(draws.normal(name, *tensor.shape))
            tensor.copy_(rows * gains[:, None])
        else:
            tensor.copy_(bias)
    elif leaf == "bias":
        tensor.normal_(std=0.1, generator=draws.stream(name))
    elif tensor.ndim == 1:
        tensor.copy_(draws.norm_weight(name, len(tensor)))
    else:
        std = 1.0 if module.endswith("embed_tokens") else _gain(name) / tensor.shape[-1] ** 0.5
        tensor.normal_(std=std, generator=draws.stream(name))
