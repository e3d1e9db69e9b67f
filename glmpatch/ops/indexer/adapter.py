"""Runs the DSA indexer of decode steps on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.worker.workspace import current_workspace_manager

from glmpatch.ops.adoption import Slot, require, require_accuracy
from glmpatch.ops.attention_layers import installing
from glmpatch.ops.choices import Choices
from glmpatch.ops.targets import INDEXER_PARAMETERS
from glmpatch.patching import receipts
from glmpatch_kernels.indexer import cases, layout, op, reference
from glmpatch_kernels.indexer.config import IndexerConfig

_NAME = "indexer"
MAX_TOKENS = 256
STATE = Slot[Choices[IndexerConfig]](_NAME)


def check_support(indexer: Any) -> None:
    shape = (indexer.n_head, indexer.head_dim, indexer.topk_tokens)
    require(
        shape == (layout.HEADS, layout.DIM, 2048), f"(heads, dim, top) = {shape} is not supported"
    )
    require(not indexer.k_cache.uses_shuffled_layout, "a shuffled cache is not supported")
    most = op.longest_context(indexer.topk_tokens)
    require(indexer.max_model_len <= most, f"a context over {most} is not supported")


def index_keys(metadata: Any, cache: torch.Tensor, max_model_len: int) -> layout.IndexKeys | None:
    """vLLM's tensors as the op takes them; None for a step that is not all even decodes."""
    decode = metadata.decode
    if (
        decode is None
        or metadata.num_prefills
        or decode.requires_padding
        or decode.seq_lens.numel() != metadata.num_decode_tokens
        or len(decode.seq_lens) != len(decode.block_table)
        or cache.shape[1:] != (layout.PAGE, layout.ROW)
    ):
        return None
    return layout.IndexKeys(
        cache=cache.view(torch.uint8),
        page_table=decode.block_table,
        lengths=decode.seq_lens.reshape(-1),
        longest=max_model_len,  # a graph is replayed for contexts of any length
        packed_scales=mqa_logits_use_mx_scales(),
    )


def keys_by_token(
    indexer: Any, table: torch.Tensor, contexts: torch.Tensor, requests: torch.Tensor, longest: int
) -> layout.IndexKeys:
    """For a step of any mix. `contexts` and `requests` have a value for each token."""
    cache = indexer.k_cache.kv_cache.view(torch.uint8)
    return layout.IndexKeys(cache, table, contexts, longest, mqa_logits_use_mx_scales(), requests)


def check(layer: Any, choices: Choices[Any]) -> None:
    """It has no weights of its own. These lengths take each of its paths."""
    selected, device = layer.indexer.topk_tokens, str(layer.W_UV.device)
    lengths = [factor * selected + 1 for factor in (0, 1, 2, 8, 64) * 2]
    keys = cases.random_keys(lengths, mqa_logits_use_mx_scales(), device)
    for case in cases.decode_forms(keys):
        check_selection(case, selected, {config for _, config in choices.to_compile()})


def check_selection(keys: layout.IndexKeys, selected: int, configs: set[IndexerConfig]) -> None:
    query = cases.random_query(len(keys.lengths), str(keys.lengths.device))
    for config in configs:
        out = keys.lengths.new_empty(len(keys.lengths), selected)
        op.select(*query, keys, out, config)
        require_accuracy(reference.error(*query, keys, out), "the selection")


def _prepare(layers: list[Any]) -> tuple[Choices[IndexerConfig], dict[Any, Choices[IndexerConfig]]]:
    check_support(layers[0].indexer)
    choices = Choices.planned(_NAME, IndexerConfig, max_tokens=MAX_TOKENS)
    check(layers[0], choices)
    return choices, dict.fromkeys(key_caches(layers), choices)


def key_caches(layers: list[Any]) -> list[Any]:
    """The modules by whose names vLLM calls the indexer."""
    return [layer.indexer.k_cache for layer in layers if layer.indexer]


install_layers = installing(_NAME, STATE, _prepare)


def select(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: layout.IndexKeys,
    out: torch.Tensor,
    config: IndexerConfig,
    prefill_keys: int,
    groups: range | None = None,
) -> None:
    """`op.select`, in the buffer in which vLLM gathers a prefill's keys, which is idle meanwhile.

    That holds the scores of 500 tokens at a long context. At a short one it may be too small.
    """
    size, workspace = op.workspace_bytes(len(out), keys.longest, out.shape[1], config), None
    if (lent := min(size, prefill_keys * layout.ROW)) >= min(size, op.MAX_ALLOCATED):
        (workspace,) = current_workspace_manager().get_simultaneous(((lent,), torch.uint8))
    op.select(query, weights, keys, out, config, workspace, groups)


def run_indexer(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @eager_break_during_capture
    def sparse_attn_indexer(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = dict(zip(INDEXER_PARAMETERS, args, strict=False)) | kwargs
        context, name = get_forward_context(), given["k_cache_prefix"]
        holder = context.no_compile_layers.get(name) if isinstance(name, str) else None
        choices = None if holder is None else STATE.get(holder)
        if choices is not None and isinstance(context.attn_metadata, dict):
            metadata, selection = context.attn_metadata[name], given["topk_indices_buffer"]
            keys = index_keys(metadata, given["kv_cache"], given["max_model_len"])
            if keys and (config := choices[tokens := metadata.num_decode_tokens]):
                receipts.launched(_NAME, "select")
                rows = given["q_quant"][:tokens], given["weights"][:tokens]
                select(*rows, keys, selection[:tokens], config, given["total_seq_lens"])
                return selection
        return original(*args, **kwargs)

    return sparse_attn_indexer
