"""Which tensors a config calls for: their names, shapes and sharding, and which are NVFP4."""

import fnmatch
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from glmpatch.checkpoint.configs import Config

BLOCK = 16  # weights that share an E4M3 scale
_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class Part(StrEnum):
    """What a tensor belongs to."""

    EMBEDDING = "embedding"
    HEAD = "LM head"
    NORM = "norms"
    ATTENTION = "attention"
    INDEXER = "indexer"
    ROUTER = "router"
    DENSE = "dense MLP"
    SHARED = "shared experts"
    ROUTED = "routed experts"
    DRAFT_INPUT = "MTP projection"


@dataclass(frozen=True)
class Plain:
    """A tensor that is never quantised. `sharded`: tensor-parallel ranks divide it."""

    name: str
    shape: tuple[int, ...]
    part: Part
    sharded: bool = False


@dataclass(frozen=True)
class Mlp:
    """`count` SwiGLU blocks that vLLM holds as one module. Ranks divide their width."""

    name: str
    hidden: int
    width: int
    part: Part
    count: int = 1

    def module(self, index: int, projection: str) -> str:
        """The name of a block's gate_proj, up_proj or down_proj."""
        block = f"{self.name}.{index}" if self.part is Part.ROUTED else self.name
        return f"{block}.{projection}"

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """[out, in] of each projection."""
        wide = (self.width, self.hidden)
        return {"gate_proj": wide, "up_proj": wide, "down_proj": (self.hidden, self.width)}


def model_tensors(config: Config, *, mtp: bool) -> Iterator[Plain | Mlp]:
    """All the tensors, with or without the MTP layer's."""
    yield from outer_tensors(config)
    for layer in range(config["num_hidden_layers"] + mtp):
        yield from layer_tensors(config, layer)


def outer_tensors(config: Config) -> Iterator[Plain]:
    """The tensors outside the layers."""
    table = (config["vocab_size"], config["hidden_size"])
    yield Plain("model.embed_tokens.weight", table, Part.EMBEDDING, sharded=True)
    yield Plain("model.norm.weight", table[1:], Part.NORM)
    yield Plain("lm_head.weight", table, Part.HEAD, sharded=True)


def layer_tensors(config: Config, layer: int) -> Iterator[Plain | Mlp]:
    """One layer's tensors. The MTP layer's index is `num_hidden_layers`."""
    prefix, hidden = f"model.layers.{layer}", config["hidden_size"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if layer >= config["num_hidden_layers"]:
        norms += ["enorm", "hnorm", "shared_head.norm"]
        yield Plain(f"{prefix}.eh_proj.weight", (hidden, 2 * hidden), Part.DRAFT_INPUT)
    yield from (Plain(f"{prefix}.{norm}.weight", (hidden,), Part.NORM) for norm in norms)
    yield from _attention(config, f"{prefix}.self_attn")
    if has_indexer(config, layer):
        yield from _indexer(config, f"{prefix}.self_attn.indexer")
    if layer < config["first_k_dense_replace"] or layer % config.get("moe_layer_freq", 1):
        yield Mlp(f"{prefix}.mlp", hidden, config["intermediate_size"], Part.DENSE)
        return
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    yield Plain(f"{prefix}.mlp.gate.weight", (experts, hidden), Part.ROUTER)
    yield Plain(f"{prefix}.mlp.gate.e_score_correction_bias", (experts,), Part.ROUTER)
    shared = width * config["n_shared_experts"]
    yield Mlp(f"{prefix}.mlp.shared_experts", hidden, shared, Part.SHARED)
    yield Mlp(f"{prefix}.mlp.experts", hidden, width, Part.ROUTED, experts)


def has_indexer(config: Config, layer: int) -> bool:
    """Whether a layer selects keys itself. The others reuse the last selection."""
    if layer >= config["num_hidden_layers"]:
        return True
    if choices := config.get("indexer_types") or config.get("index_topk_pattern"):
        return layer >= len(choices) or choices[layer] not in ("shared", "S")
    past_offset = max(layer + 1 - config.get("index_skip_topk_offset", 2), 0)
    return not past_offset % config.get("index_topk_freq", 1)


def is_excluded(module: str, patterns: Sequence[str]) -> bool:
    """Whether vLLM takes modelopt's ignore list to name a module.

    It takes substrings as well as globs, but tries both on its own name for a fused module.
    """
    parent, _, leaf = module.rpartition(".")
    for fused, halves in _FUSED.items():
        if leaf in halves:
            if all(f"{parent}.{half}" in patterns for half in halves):
                return True
            module = f"{parent}.{fused}"
    return any(pattern in module for pattern in patterns) or bool(
        patterns and _any_glob(tuple(patterns)).match(module)
    )


@cache
def _any_glob(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


def is_quantised(mlp: Mlp, projection: str, patterns: Sequence[str]) -> bool:
    """Whether vLLM builds this projection as NVFP4, given the ignore list."""
    if mlp.part is not Part.ROUTED:
        return not is_excluded(mlp.module(0, projection), patterns)
    # A pattern that names any one expert outright excludes them all.
    return not (is_excluded(mlp.name, patterns) or any(mlp.name in entry for entry in patterns))


def weight_bytes(config: Config, ranks: int, *, mtp: bool) -> int:
    """The bytes of weights on each of `ranks` tensor-parallel ranks."""
    ignore = config["quantization_config"]["ignore"]
    total = 0.0
    for item in model_tensors(config, mtp=mtp):
        if isinstance(item, Plain):
            total += 2 * math.prod(item.shape) / (ranks if item.sharded else 1)
            continue
        for projection in item.shapes:
            each = 1 / 2 + 1 / BLOCK if is_quantised(item, projection, ignore) else 2
            total += each * item.count * item.hidden * item.width / ranks
    return round(total)


def _attention(config: Config, prefix: str) -> Iterator[Plain]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query, latent = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    for name, shape, sharded in (
        ("q_a_proj", (query, hidden), False),
        ("kv_a_proj_with_mqa", (latent + rope, hidden), False),
        ("q_b_proj", (heads * (nope + rope), query), True),
        ("kv_b_proj", (heads * (nope + value), latent), True),
        ("o_proj", (hidden, heads * value), True),
    ):
        yield Plain(f"{prefix}.{name}.weight", shape, Part.ATTENTION, sharded)
    yield Plain(f"{prefix}.q_a_layernorm.weight", (query,), Part.NORM)
    yield Plain(f"{prefix}.kv_a_layernorm.weight", (latent,), Part.NORM)


def _indexer(config: Config, prefix: str) -> Iterator[Plain]:
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield Plain(f"{prefix}.wq_b.weight", (heads * width, config["q_lora_rank"]), Part.INDEXER)
    yield Plain(f"{prefix}.wk.weight", (width, hidden), Part.INDEXER)
    yield Plain(f"{prefix}.weights_proj.weight", (heads, hidden), Part.INDEXER)
    yield Plain(f"{prefix}.k_norm.weight", (width,), Part.NORM)
    yield Plain(f"{prefix}.k_norm.bias", (width,), Part.NORM)
