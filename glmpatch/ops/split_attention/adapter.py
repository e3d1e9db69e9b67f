"""Sends each token's queries to its owner, which attends with all heads on vLLM's own kernel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.attention import get_attention_context

from glmpatch.ops.adoption import Slot, require
from glmpatch.ops.attention_layers import attention_layers, cache_format, check_support
from glmpatch.ops.choices import Choices
from glmpatch.ops.collectives.installing import Exchange, Proposal, check_rows, installing_together
from glmpatch.ops.collectives.peers import Room
from glmpatch.ops.sparse_mla.adapter import select_keys
from glmpatch.patching import receipts
from glmpatch_kernels.exchange import op
from glmpatch_kernels.exchange.config import RowsConfig
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, ROPE

_NAME = "split_attention"
MAX_TOKENS = 256
STATE = Slot[Exchange[RowsConfig]](_NAME)
# Others plan on the host for the step's own tokens.
_BACKENDS = ("FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE")


def rooms(ranks: int, fp8_query: bool) -> tuple[Room, ...]:
    """For the queries, and for the attended latents."""
    rows, value_bytes = -(-MAX_TOKENS // ranks), 1 if fp8_query else 2
    return Room(rows, HEADS * (LATENT + ROPE) * value_bytes), Room(rows, HEADS * LATENT * 2)


def require_all_heads(layer: Any) -> None:
    check_support(layer)
    backend = layer.attn_backend.get_name()
    require(backend in _BACKENDS, f"the attention backend {backend} is not supported")
    # vLLM then sets its kernel up for all heads.
    require(layer.impl.use_shardq, "vLLM does not split this model's prefills by token")


def _check(exchange: Exchange[RowsConfig]) -> None:
    check_rows(exchange.mailboxes, [config for _, config in exchange.choices.to_compile()])


def _propose(model: Any) -> Proposal[RowsConfig]:
    layers = attention_layers(model)
    for layer in layers:
        require_all_heads(layer)
    choices = Choices.planned(_NAME, RowsConfig, cache_format(layers[0]), MAX_TOKENS)
    return Proposal(choices, layers, rooms(get_tp_group().world_size, layers[0]._fp8_query), _check)


install_layers = installing_together(_NAME, STATE, _propose)


def _narrowed(metadata: Any, own: slice) -> Any:
    """For these tokens alone, in the form that vLLM gives its share of a long prefill."""
    requests = metadata.req_id_per_token[own]
    narrowed = replace(
        metadata,
        num_decodes=0,
        num_decode_tokens=0,
        topk_start=own.start,
        req_id_per_token=requests,
    )
    if whole := getattr(metadata, "fp8_extra_metadata", None):
        # FlashMLA's schedule holds for one token count, and a step keeps one for each.
        unmade = type(whole.scheduler_metadata)()
        schedule = whole.chunk_scheduler_metadata.setdefault(len(requests), unmade)
        narrowed.fp8_extra_metadata = replace(whole, scheduler_metadata=schedule)
        # As a decode step, it maps positions once for an indexer's layers, on a side stream.
        narrowed.num_decode_tokens = narrowed.num_actual_tokens = len(requests)
    return narrowed


def _attend(
    layer: Any, query: torch.Tensor, exchange: Exchange[RowsConfig], config: RowsConfig
) -> torch.Tensor:
    """This rank's heads, from queries [T, 8, 576] to attended latents, BF16 [T, 8, 512]."""
    metadata, _, cache, _ = get_attention_context(layer.layer_name)
    (inward, outward), tokens = exchange.mailboxes, len(query)
    # By a token's row in the padded batch, so that a graph holds for any requests.
    share = -(-tokens // inward.ranks)
    queries = op.to_owners(query.flatten(1), share, inward, config)
    out = layer.W_UV.new_empty(tokens, HEADS * LATENT)
    attended = out[:0]
    if len(queries):
        attended, _ = layer.impl.forward_mqa(
            queries.view(len(queries), -1, LATENT + ROPE),
            cache.view(torch.float8_e4m3fn) if layer._fp8_kv_needs_view else cache,
            _narrowed(metadata, op.owned(tokens, share, inward.rank)),
            layer,
        )
    parts = attended.reshape(len(queries), outward.ranks, HEADS * LATENT)
    op.from_owners(parts, out, share, outward, config)
    return out.view(tokens, HEADS, LATENT)


def run_attention(original: Callable[..., None]) -> Callable[..., None]:
    @eager_break_during_capture
    def sparse_indexer_and_attn(layer: Any, *tensors: Any) -> None:
        if (exchange := STATE.get(layer)) is None:
            return original(layer, *tensors)
        metadata = get_attention_context(layer.layer_name)[0]
        is_decode = metadata is not None and not metadata.num_prefills and metadata.shardq is None
        if not (is_decode and (config := exchange.choices[tokens := metadata.num_actual_tokens])):
            return original(layer, *tensors)
        _, q_c, _, _, index_query, _, index_weights, _, _, ql_nope, mqa_q, output = tensors
        if layer.indexer is not None and not layer.skip_topk:
            select_keys(layer, q_c, index_query, index_weights)
        layer.impl.record_logical_topk_ready()
        receipts.launched(_NAME, "swap_rows")
        query = mqa_q[:tokens]
        if not layer._fp8_query:  # then mqa_q holds only the rotated part
            query = torch.cat((ql_nope[:tokens], query), -1)
        latents = _attend(layer, query, exchange, config)
        values = output[:tokens].unflatten(1, (HEADS, -1))
        torch.bmm(latents.transpose(0, 1), layer.W_UV, out=values.transpose(0, 1))

    return sparse_indexer_and_attn
