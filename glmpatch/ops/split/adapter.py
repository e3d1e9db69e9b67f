"""Splits decode steps. `prompt_graph` splits those with prompts, in its own graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP

from glmpatch.ops.adoption import Slot, on_every_rank, require, require_accuracy, require_supported
from glmpatch.ops.attention_layers import (
    AfterLoading,
    attention_layers,
    cache_format,
    check_support,
)
from glmpatch.ops.choices import Choices
from glmpatch.ops.indexer import adapter as indexer
from glmpatch.ops.split import OP, links
from glmpatch.ops.split.step import SplitConfig, SplitStep, Splitter
from glmpatch.patching.wrapping import replaced
from glmpatch_kernels.all_heads import cases as all_heads
from glmpatch_kernels.all_heads.config import AllHeadsConfig
from glmpatch_kernels.all_heads.layout import HEADS
from glmpatch_kernels.indexer.layout import IndexKeys
from glmpatch_kernels.launching import target_arch

STATE = Slot[Splitter](OP.name)
# Others plan on the host for the step's own tokens.
_BACKENDS = ("FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE")
_CHECKED_TOKENS = 70  # which leave the ranks unequal shares


def require_all_heads(layer: Any) -> None:
    check_support(layer)
    indexer.check_support(layer.indexer)
    backend = layer.attn_backend.get_name()
    require(backend in _BACKENDS, f"the attention backend {backend} is not supported")
    require(not layer.use_sp_shardq, "sequence-parallel attention is not supported")
    # vLLM then sets its kernel and its buffers up for all heads.
    require(layer.impl.use_shardq, "vLLM does not split this model's prefills by token")


def _check_own_kernel(layer: Any) -> None:
    require(
        (target_arch(), cache_format(layer)) == (90, "fp8_ds_mla")
        and layer.num_local_heads * get_tp_group().world_size <= HEADS,
        f"our attention for all heads needs Hopper, an fp8_ds_mla cache and at most {HEADS} heads",
    )
    error = all_heads.error(AllHeadsConfig(), layer.indexer.topk_tokens, str(layer.W_UV.device))
    require_accuracy(error, "attention with all heads")


def planned(op: str, layer: Any, max_tokens: int) -> Choices[SplitConfig]:
    """Once our kernels have passed their checks. It needs no peer."""
    require_all_heads(layer)
    budget = get_current_vllm_config().scheduler_config.max_num_batched_tokens
    require(budget >= _CHECKED_TOKENS, f"steps of at most {budget} tokens are too small to split")
    choices = Choices.planned(op, SplitConfig, cache_format(layer), max_tokens)
    indexer.check(layer, choices)
    if any(config.own_kernel for _, config in choices.to_compile()):
        _check_own_kernel(layer)
    return choices


def check_links(chosen: links.Links, layer: Any) -> None:
    dtype = torch.float8_e4m3fn if layer._fp8_query else torch.bfloat16
    links.check(chosen, _CHECKED_TOKENS, layer.indexer.topk_tokens, dtype, layer.W_UV.device)


def is_draft(model: Any) -> bool:
    """Its later steps reuse the first one's selection in other rows, so it stays whole."""
    return isinstance(model, DeepseekV32MTP)


def install_layers(original: AfterLoading) -> AfterLoading:
    def process_weights_after_loading(model: Any, model_config: Any, target_device: Any) -> None:
        original(model, model_config, target_device)
        made: list[Splitter] = []

        def alone() -> None:
            require_supported(OP.patch)
            first = attention_layers(model)[0]
            choices = planned(OP.name, first, max(OP.tokens))
            chosen = links.VllmLinks(first.W_UV.device)
            made.append(Splitter(OP.name, choices, chosen, first.indexer.k_cache))

        def together() -> None:
            check_links(made[0].links, attention_layers(model)[0])

        if not is_draft(model) and all(on_every_rank(OP.name, f) for f in (alone, together)):
            for layer in attention_layers(model):
                STATE.set(layer, made[0])
            made[0].choices.announce()

    return process_weights_after_loading


@dataclass(frozen=True)
class _Decode:
    """`step` is None for one that is not split."""

    step: SplitStep | None = None
    requests: Any = None


def index_keys(key_cache: Any, layer: Any) -> IndexKeys | None:
    metadata = get_forward_context().attn_metadata[key_cache.prefix]
    longest = layer.indexer.max_model_len if layer.indexer else 0
    return indexer.index_keys(metadata, key_cache.kv_cache, longest)


def _decode(splitter: Splitter, layer: Any) -> _Decode:
    every = get_forward_context().attn_metadata
    if not isinstance(every, dict) or (metadata := every[layer.layer_name]).num_prefills:
        return _Decode()
    keys, tokens = index_keys(splitter.key_cache, layer), metadata.num_actual_tokens
    is_even = keys is not None and len(keys.lengths) == tokens and metadata.shardq is None
    return _Decode(splitter.step(tokens) if is_even else None, metadata.req_id_per_token)


Attention = Callable[..., None]


def splitting(state: Slot[Splitter], decodes: Slot[_Decode]) -> Callable[[Attention], Attention]:
    """A replacement for the indexer and attention. `decodes` is kept on the forward context."""

    def replacement(original: Attention) -> Attention:
        @eager_break_during_capture
        def sparse_indexer_and_attn(layer: Any, *tensors: Any) -> None:
            if (splitter := state.get(layer)) is None:
                return original(layer, *tensors)
            # The first layer decides for all: they leave each other their positions.
            if (decode := decodes.get(context := get_forward_context())) is None:
                decodes.set(context, decode := _decode(splitter, layer))
            if (step := decode.step) is None:
                return original(layer, *tensors)
            if layer.indexer is not None and not layer.skip_topk:
                keys = index_keys(layer.indexer.k_cache, layer)
                assert keys is not None
                step.select(layer, tensors[4], tensors[6], keys)
            if step.config.attention:
                return step.attend(layer, decode.requests, tensors)
            with replaced(layer, "skip_topk", True):
                return original(layer, *tensors)

        return sparse_indexer_and_attn

    return replacement


run_attention = splitting(STATE, Slot(f"{OP.name}_decode"))
