"""The widths that one tensor-parallel rank computes with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from glmpatch.errors import GlmpatchError

_CONFIG_KEYS = {
    "hidden": "hidden_size",
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "heads": "num_attention_heads",
    "q_lora": "q_lora_rank",
    "kv_lora": "kv_lora_rank",
    "rope": "qk_rope_head_dim",
    "nope": "qk_nope_head_dim",
    "v_head": "v_head_dim",
    "index_heads": "index_n_heads",
    "index_topk": "index_topk",
}


@dataclass(frozen=True)
class Shape:
    """One rank's widths. A model at TP=8 and its one-rank stand-in at TP=1 have the same shape."""

    SHARDED: ClassVar = ("expert_width", "heads")

    hidden: int
    experts: int
    top_k: int
    expert_width: int
    heads: int
    q_lora: int
    kv_lora: int
    rope: int
    nope: int
    v_head: int
    index_heads: int
    index_topk: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any], tensor_parallel_size: int) -> "Shape":
        """Reads the contents of a checkpoint's config.json."""

        def width(name: str, ranks: int) -> int:
            value = config.get(name)
            if type(value) is not int or value < 1:
                raise GlmpatchError(f"The model's {name} is {value!r}, not a positive integer.")
            if ranks < 1 or value % ranks:
                raise GlmpatchError(f"The model's {name} of {value} does not split {ranks} ways.")
            return value // ranks

        return cls(
            **{
                field: width(key, tensor_parallel_size if field in cls.SHARDED else 1)
                for field, key in _CONFIG_KEYS.items()
            }
        )

    def unsharded(self, ranks: int) -> "Shape":
        """The whole model's widths, if this is one of so many ranks."""
        return replace(self, **{name: ranks * getattr(self, name) for name in self.SHARDED})

    def to_config(self) -> dict[str, int]:
        """The widths in config.json of a model that has this shape at TP=1."""
        return {key: getattr(self, field) for field, key in _CONFIG_KEYS.items()}


GLM_5_2_RANK = Shape(
    hidden=6144,
    experts=256,
    top_k=8,
    expert_width=256,
    heads=8,
    q_lora=2048,
    kv_lora=512,
    rope=64,
    nope=192,
    v_head=256,
    index_heads=32,
    index_topk=2048,
)
"""The real model at TP=8."""
