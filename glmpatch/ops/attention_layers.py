"""What the patches on vLLM's attention layers have in common."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from glmpatch.ops import OPS
from glmpatch.ops.adoption import Slot, State, on_every_rank, require, require_supported
from glmpatch.ops.choices import Choices
from glmpatch_kernels.sparse_mla import layout

_CACHE_FORMATS = {"fp8_ds_mla": "fp8_ds_mla", "fp8": "fp8", "fp8_e4m3": "fp8"}
AfterLoading = Callable[[Any, Any, Any], None]


def cache_format(layer: Any) -> str:
    require(
        layer.kv_cache_dtype in _CACHE_FORMATS, f"a {layer.kv_cache_dtype} cache is not supported"
    )
    return _CACHE_FORMATS[layer.kv_cache_dtype]


def row_bytes(layer: Any) -> int:
    return layout.SCALED_ROW if cache_format(layer) == "fp8_ds_mla" else layout.PLAIN_ROW


def check_support(layer: Any) -> None:
    shape = (layer.num_local_heads, layer.kv_lora_rank, layer.qk_rope_head_dim)
    require(
        shape == (layout.HEADS, layout.LATENT, layout.ROPE) and layer.v_head_dim % 128 == 0,
        f"(heads, latent, rope) = {shape} with values {layer.v_head_dim} wide is not supported",
    )
    require(layer.W_UV.dtype == torch.bfloat16, "kv_b_proj is not BF16")


def attention_layers(model: Any) -> list[Any]:
    layers = [each for each in model.modules() if isinstance(each, DeepseekV32Attention)]
    require(layers, "the model has no sparse attention")
    return layers


def installing(
    patch: str,
    slot: Slot[State],
    prepare: Callable[[list[Any]], tuple[Choices[Any], Mapping[Any, State]]],
) -> Callable[[AfterLoading], AfterLoading]:
    """A replacement for vLLM's post-load step.

    `prepare` checks the model's attention layers, and returns a state for each module that the
    adapter will meet. The states go into the slot if it succeeds on all ranks.
    """

    def replacement(original: AfterLoading) -> AfterLoading:
        def process_weights_after_loading(
            model: Any, model_config: Any, target_device: Any
        ) -> None:
            original(model, model_config, target_device)
            results = []

            def attempt() -> None:
                require_supported(OPS[patch].patch)
                results.append(prepare(attention_layers(model)))

            if on_every_rank(patch, attempt):
                choices, states = results[0]
                for module, state in states.items():
                    slot.set(module, state)
                choices.announce()

        return process_weights_after_loading

    return replacement
