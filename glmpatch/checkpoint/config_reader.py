"""Reads a checkpoint's config, and makes sure of every value that `schema` computes with."""

from pathlib import Path
from typing import Any

from glmpatch.checkpoint import files
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.schema import BLOCK
from glmpatch.errors import GlmpatchError

_WIDTHS = (
    "hidden_size vocab_size intermediate_size moe_intermediate_size num_attention_heads "
    "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim index_n_heads "
    "index_head_dim"
)
# Far above the real values, yet low enough that a wild one cannot stall the audit.
_RANGES = {key: range(1, 2**24) for key in _WIDTHS.split()} | {
    "num_hidden_layers": range(1, 129),
    "n_routed_experts": range(1, 1025),
    "n_shared_experts": range(1, 17),
    "first_k_dense_replace": range(129),
    "num_nextn_predict_layers": range(2),
    "moe_layer_freq": range(1, 129),
    "index_topk_freq": range(1, 129),
    "index_skip_topk_offset": range(129),
}
_DEFAULTS = {
    "num_nextn_predict_layers": 0,
    "moe_layer_freq": 1,
    "index_topk_freq": 1,
    "index_skip_topk_offset": 2,
}


class ForeignModelError(GlmpatchError):
    """The checkpoint may well be sound, but it is not GLM-5.x in modelopt's NVFP4."""


def read_config(folder: Path) -> Config:
    """The config. Its `quantization_config` has just `ignore` and `fp4_activations`."""
    path = folder / files.CONFIG
    config = _DEFAULTS | files.read_json(path)
    if (kind := config.get("model_type")) != "glm_moe_dsa":
        raise ForeignModelError(f"{path} has model_type {kind!r}, not GLM-5's 'glm_moe_dsa'.")
    for key, allowed in _RANGES.items():
        if type(value := config.get(key)) is not int or value not in allowed:
            raise GlmpatchError(
                f"{path}: {key} must be a whole number from {allowed[0]} to {allowed[-1]}, "
                f"not {value!r}."
            )
    _check_indexers(path, config)
    return config | {"quantization_config": _quantization(path, config)}


def _check_indexers(path: Path, config: Config) -> None:
    types, layers = config.get("indexer_types"), config["num_hidden_layers"]
    if types is not None and not (
        isinstance(types, list)
        and len(types) == layers
        and types[0] == "full"
        and all(kind in ("full", "shared") for kind in types)
    ):
        raise GlmpatchError(
            f"{path}: indexer_types must list 'full' or 'shared' for each of the {layers} layers, "
            "starting with 'full'."
        )
    if not isinstance(config.get("index_topk_pattern"), str | list | None):
        raise GlmpatchError(f"{path}: index_topk_pattern must be a string or a list.")


def _quantization(path: Path, config: Config) -> dict[str, Any]:
    settings = config.get("quantization_config")
    if settings is None and (older := path.with_name("hf_quant_config.json")).exists():
        path, settings = older, files.read_json(older)
    if isinstance(settings, dict):
        settings = settings.get("quantization", settings)
    algorithm = str(settings.get("quant_algo")).upper() if isinstance(settings, dict) else None
    if not isinstance(settings, dict) or algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ForeignModelError(f"{path} does not describe modelopt's NVFP4 quantisation.")
    if settings.get("weight_scale_encoding") or settings.get("group_size") not in (None, BLOCK):
        raise ForeignModelError(f"{path} has other block scales than one E4M3 per {BLOCK} weights.")
    ignore = settings.get("ignore", settings.get("exclude_modules", []))
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise GlmpatchError(f"{path}: the modules to leave unquantised must be a list of names.")
    groups = settings.get("config_groups")
    weights_only = isinstance(groups, dict) and {
        isinstance(group, dict) and group.get("input_activations") is None
        for group in groups.values()
    } == {True}
    return {"ignore": ignore, "fp4_activations": algorithm == "NVFP4" and not weights_only}
