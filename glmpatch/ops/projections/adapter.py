"""Runs the projections around attention, and the glue between them, for small batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from glmpatch.ops.adoption import Slot, random_input, require, require_accuracy
from glmpatch.ops.attention_layers import cache_format, check_support, installing, row_bytes
from glmpatch.ops.choices import Choices
from glmpatch.ops.prompt_graph.adapter import config_for_last_rows
from glmpatch.ops.sparse_mla.adapter import KEYS_ARE_EARLY
from glmpatch.patching import receipts
from glmpatch_kernels.projection import cases, layout, op, reference
from glmpatch_kernels.projection.config import MOST_TOKENS, GemmConfig
from glmpatch_kernels.sparse_mla.layout import LATENT, PAGE

_NAME = "projections"


@dataclass(frozen=True)
class LayerState:
    choices: Choices[GemmConfig]
    weights: layout.QueryWeights

    @cached_property
    def without_indexer(self) -> layout.QueryWeights:
        """For the draft layer, which skips its indexer after its first step."""
        return replace(self.weights, indexer=None)


STATE = Slot[LayerState](_NAME)


def read_weights(layer: Any) -> layout.QueryWeights:
    """Views of a `DeepseekV32Attention`'s weights, once vLLM has finished with them."""
    check_support(layer)
    widths = (layer.q_lora_rank, layer.qk_nope_head_dim)
    require(widths == (layout.Q_LORA, layout.NOPE), f"(q_lora, nope) = {widths} is not supported")
    require(not layer.use_sp_shardq, "sequence-parallel attention is not supported")
    require(layer.W_UK_T.stride()[1:] == (LATENT, 1), "vLLM has moved W_UK")
    index_weights = None
    if (indexer := layer.indexer) is not None:
        require(
            (indexer.n_head, indexer.head_dim) == (layout.INDEX_HEADS, layout.INDEX_DIM)
            and layer._index_rope_interleave
            and not indexer.k_cache.uses_shuffled_layout,
            "the indexer is not GLM-5.2's",
        )
        index_weights = layout.IndexerWeights(
            key_and_weights=_bf16_weight(indexer.wk_weights_proj),
            query=_bf16_weight(indexer.wq_b),
            norm_gain=indexer.k_norm.weight.data,
            norm_bias=indexer.k_norm.bias.data,
            norm_eps=indexer.k_norm.eps,
            cos_sin=layer.indexer_rope_emb.cos_sin_cache,
            packed_scales=mqa_logits_use_mx_scales(),
        )
    return layout.QueryWeights(
        qkv_a=_bf16_weight(layer.fused_qkv_a_proj),
        q_gain=layer.q_a_layernorm.weight.data,
        kv_gain=layer.kv_a_layernorm.weight.data,
        eps=layer.q_a_layernorm.variance_epsilon,
        q_b=_bf16_weight(layer.q_b_proj),
        w_uk=layer.W_UK_T.data,
        cos_sin=layer.rotary_emb.cos_sin_cache,
        cache_scale=float(layer._k_scale_float),
        query_scale=float(layer._q_scale_float) if layer._fp8_query else None,
        indexer=index_weights,
    )


def _bf16_weight(linear: Any) -> torch.Tensor:
    require(linear.weight.dtype == torch.bfloat16, f"{linear.prefix} is not BF16")
    return linear.weight.data


def cache_slots(
    layer: Any, weights: layout.QueryWeights
) -> tuple[layout.CacheSlots, layout.CacheSlots | None]:
    """Where this step's keys go, in the layer's cache and in its indexer's."""
    mapping = get_forward_context().slot_mapping
    kv = layout.CacheSlots(layer.kv_cache.view(torch.uint8), mapping[layer.layer_name])
    if weights.indexer is None:
        return kv, None
    index = layer.indexer.k_cache
    return kv, layout.CacheSlots(index.kv_cache.view(torch.uint8), mapping[index.prefix])


def _check(layer: Any, weights: layout.QueryWeights, tokens: int, config: GemmConfig) -> None:
    device = str(weights.qkv_a.device)
    x = random_input(tokens, weights.qkv_a)
    positions = torch.randint(len(weights.cos_sin), (tokens,), device=device)
    kv = cases.empty_slots(tokens, row_bytes(layer), device)
    index = cases.empty_slots(tokens, cases.INDEX_ROW, device) if weights.indexer else None
    selection = torch.empty_like(layer.topk_indices_buffer[:tokens])
    queries = op.prepare_attention(x, positions, weights, kv, index, selection, config)
    error = reference.error(x, positions, weights, kv, index, queries)
    require_accuracy(error, f"the projection of {tokens} tokens")


def _prepare(layers: list[Any]) -> tuple[Choices[GemmConfig], dict[Any, LayerState]]:
    choices = Choices.planned(_NAME, GemmConfig, cache_format(layers[0]), MOST_TOKENS)
    every = choices.to_compile()
    states = {layer: LayerState(choices, read_weights(layer)) for layer in layers}
    for layer, state in states.items():
        for tokens, config in every if layer is layers[0] else every[:1]:
            _check(layer, state.weights, tokens, config)
            if layer is layers[0]:
                _check(layer, state.without_indexer, tokens, config)
    return choices, states


install_layers = installing(_NAME, STATE, _prepare)


def _can_fuse(layer: Any, tokens: int, positions: torch.Tensor) -> bool:
    # A piecewise graph is replayed for steps of every kind, and dense prefill needs more tensors.
    context = get_forward_context()
    if context.attn_metadata is None or context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
        return False
    metadata, _, cache, slots = get_attention_context(layer.layer_name)
    return (
        slots is not None
        and len(positions) == tokens
        and cache.ndim == 3
        and cache.shape[1] == PAGE
        and metadata.shardq is None
        and not layer._use_sparse_mha(metadata)
        and not config_for_last_rows(layer)  # which needs the query before W_UK
    )


def run_projections(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def forward(layer: Any, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        state, tokens = STATE.get(layer), len(hidden_states)
        if not (
            state and (config := state.choices[tokens]) and _can_fuse(layer, tokens, positions)
        ):
            return original(layer, positions, hidden_states)
        receipts.launched(_NAME, "prepare_attention")
        weights = state.without_indexer if layer.skip_topk else state.weights
        queries = op.prepare_attention(
            hidden_states,
            positions,
            weights,
            *cache_slots(layer, weights),
            layer.topk_indices_buffer,
            config,
        )
        latent, rope = queries.query[..., :LATENT], queries.query[..., LATENT:]
        KEYS_ARE_EARLY.set(latent, weights.indexer is None)
        output = hidden_states.new_empty(tokens, layer.num_local_heads * layer.v_head_dim)
        # Each None is for dense prefill or context parallelism alone.
        layer._sparse_indexer_and_attn(
            *(positions, hidden_states, None, None, queries.index_query, None),
            *(queries.index_weights, None, None, latent),
            *(queries.query if layer._fp8_query else rope, output),
        )
        return layer.o_proj(output)[0]

    return forward
