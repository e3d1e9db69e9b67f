"""The config.json of a synthetic checkpoint, for each size and each public layout."""

from typing import Any

from glmpatch.checkpoint import tokenizer
from glmpatch.errors import GlmpatchError

Config = dict[str, Any]

# Marks a config as synthetic, and records how its weights come about.
MARKER = "glmpatch_synthetic"
_MARKER_VERSION = 1

LAYOUTS = ("nvidia", "lukealonso", "mapika", "lorbus", "nvidia-5")
_DENSE_LAYERS = 3

_GLM_5_2: Config = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "hidden_size": 6144,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "vocab_size": 154880,
    "tie_word_embeddings": False,
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
    "rope_interleave": True,
    "attention_bias": False,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_share_for_mtp_iteration": True,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": _DENSE_LAYERS,
    "intermediate_size": 12288,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# Before 5.2, every layer has an indexer of its own, and the context is shorter.
_SHARING = ("index_topk_freq", "index_skip_topk_offset", "index_share_for_mtp_iteration")
_GLM_5: Config = {key: value for key, value in _GLM_5_2.items() if key not in _SHARING} | {
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
}
_MODELS = {"5": _GLM_5, "5.1": _GLM_5, "5.2": _GLM_5_2, "5.3": _GLM_5_2}
MODELS = tuple(_MODELS)
_RANK: Config = {
    key: _GLM_5_2[key] // 8
    for key in ("num_attention_heads", "intermediate_size", "moe_intermediate_size", "vocab_size")
}
_SIZES: dict[str, Config] = {
    # The cache rows (kv_lora_rank, rope, index_head_dim) keep their widths: vLLM knows no others.
    "tiny": {
        "num_hidden_layers": 7,
        "hidden_size": 256,
        "vocab_size": 2048,
        "num_attention_heads": 8,
        "q_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "index_n_heads": 4,
        "index_topk": 64,
        "intermediate_size": 256,
        "moe_intermediate_size": 128,
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
    },
    "mini-rank": _RANK | {"num_hidden_layers": 7},
    "mini": {"num_hidden_layers": 7, "n_routed_experts": 32, "vocab_size": _RANK["vocab_size"]},
    "rank": _RANK,
    "full": {},
}
SIZES = tuple(_SIZES)
GENERATED_SIZES = ("rank", "full")
"""Too large to store: their weights are made on the GPU."""


def model_config(
    size: str, *, layers: int | None = None, layout: str = "nvidia", model: str = "5.2"
) -> Config:
    """A fresh config of that size. `layers` counts from the first: three dense, then MoE."""
    choices = (("size", size, SIZES), ("layout", layout, LAYOUTS), ("model", model, MODELS))
    for what, value, known in choices:
        if value not in known:
            raise GlmpatchError(f"Unknown {what} {value!r}. Choose from {', '.join(known)}.")
    config = _MODELS[model] | _SIZES[size]
    if layers is None:
        layers = config["num_hidden_layers"]
    if layers < 1:
        raise GlmpatchError(f"A model needs at least one layer, not {layers}.")
    # The MTP layer follows the last one and is always a MoE layer.
    dense, every = min(_DENSE_LAYERS, layers), config.get("index_topk_freq", 1)
    return config | {
        "num_hidden_layers": layers,
        "first_k_dense_replace": dense,
        "num_key_value_heads": config["num_attention_heads"],
        "rope_parameters": dict(config["rope_parameters"]),
        "indexer_types": ["shared" if max(i - 2, 0) % every else "full" for i in range(layers)],
        "mlp_layer_types": ["dense" if i < dense else "sparse" for i in range(layers)],
        **tokenizer.special_ids(config["vocab_size"]),
        "quantization_config": _quantization_config(_unquantised(layout, layers, dense)),
        MARKER: {"version": _MARKER_VERSION, "size": size, "layout": layout, "seed": 0},
    }


def with_marker(config: Config, **fields: object) -> Config:
    """A copy of the config, marked as synthetic and with these fields in its marker."""
    marker = {"version": _MARKER_VERSION, "seed": 0} | config.get(MARKER, {}) | fields
    return config | {MARKER: marker}


def _unquantised(layout: str, layers: int, dense: int) -> list[str]:
    """The globs of the modules that a layout keeps in BF16. Layer `layers` is the MTP layer."""
    whole = {
        "nvidia": [*range(dense), layers],
        "lukealonso": [*range(dense)],
        "mapika": [layers],
        "nvidia-5": [layers],
        "lorbus": [0, 1, layers - 2, layers - 1, layers],
    }[layout]
    globs = ["lm_head", "model.embed_tokens"]
    for layer in range(layers + 1):
        prefix = f"model.layers.{layer}."
        if layer in whole:
            globs.append(f"{prefix}*")
            continue
        globs.append(f"{prefix}self_attn*")
        if layer >= dense and layout not in ("mapika", "nvidia-5"):
            globs.append(f"{prefix}mlp.shared_experts*")
        if layer == layers:
            globs += [f"{prefix}eh_proj", f"{prefix}shared_head*", f"{prefix}head"]
    return globs


def _quantization_config(ignore: list[str]) -> Config:
    fp4 = {"type": "float", "num_bits": 4, "group_size": 16, "dynamic": False}
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "producer": {"name": "modelopt", "version": "0.46.0"},
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": fp4, "input_activations": dict(fp4)}
        },
        "kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False},
        "ignore": ignore,
    }
