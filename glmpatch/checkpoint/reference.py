"""transformers' own GLM model on a checkpoint's dequantised weights: an opinion free of vLLM.

It computes in FP32 throughout, with no FP8 cache or indexer.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from glmpatch.checkpoint import files, generated, nvfp4, schema
from glmpatch.errors import GlmpatchError


def build_model(folder: Path, device: str | None = None) -> Any:
    """The model, on the GPU if there is one. `mini-rank` takes about 21 GiB there."""
    if generated.is_generated(folder):
        raise GlmpatchError(f"{folder} stores no weights, so it has no reference model.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    tensors = schema.model_tensors(files.read_json(Path(folder, files.CONFIG)), mtp=False)
    weights = dequantised_weights(Path(folder), tensors, device)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    model.load_state_dict(weights, assign=True)
    # Its frequencies are computed, not stored, so they are still on the meta device.
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for layer in model.model.layers:
        follow_config_epsilon(layer, config)
    return model.eval()


def follow_config_epsilon(layer: Any, config: Any) -> None:
    """transformers leaves these two norms at 1e-6, where vLLM follows the config."""
    for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
        norm.variance_epsilon = config.rms_norm_eps


@torch.no_grad()
def log_probabilities(model: Any, token_ids: Sequence[int]) -> torch.Tensor:
    """FP32 [tokens, vocabulary] on the CPU. Row i is the distribution of token i + 1.

    The indexer needs about 256 bytes per pair of tokens: 16 GiB for a sequence of 8,192.
    """
    tokens = torch.tensor([list(token_ids)], device=model.device)
    return model(tokens, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def dequantised_weights(
    folder: Path, tensors: Iterable[schema.Plain | schema.Mlp], device: str
) -> dict[str, torch.Tensor]:
    """FP32 weights by transformers' names, which stack a layer's experts."""
    stored: dict[str, torch.Tensor] = {}
    for shard in set(files.read_json(folder / files.INDEX)["weight_map"].values()):
        stored |= load_file(folder / shard)

    def projection(mlp: schema.Mlp, name: str) -> torch.Tensor:
        modules = [mlp.module(index, name) for index in range(mlp.count)]

        def stacked(leaf: str) -> torch.Tensor:
            return torch.stack([stored[f"{module}.{leaf}"] for module in modules]).to(device)

        weight = stacked("weight")
        if weight.dtype != torch.uint8:
            return weight.float()
        return nvfp4.dequantise(weight, stacked("weight_scale"), stacked("weight_scale_2"))

    weights = {}
    for item in tensors:
        if isinstance(item, schema.Plain):
            weights[item.name] = stored[item.name].to(device).float()
        elif item.part is schema.Part.ROUTED:
            halves = [projection(item, "gate_proj"), projection(item, "up_proj")]
            weights[f"{item.name}.gate_up_proj"] = torch.cat(halves, dim=1)
            weights[f"{item.name}.down_proj"] = projection(item, "down_proj")
        else:
            weights |= {f"{item.name}.{n}.weight": projection(item, n)[0] for n in item.shapes}
    return weights
