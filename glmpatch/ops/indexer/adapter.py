"""Runs the DSA indexer of decode steps on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.worker.workspace import current_workspace_manager

from glmpatch.ops.adoption import Slot, require, require_accuracy
from glmpatch.ops.attention_layers import adopting
from glmpatch.ops.choices import Choices
from glmpatch.ops.indexer import INDEXER_PARAMETERS
from glmpatch.patching import receipts
from glmpatch_kernels.indexer import cases, layout, op, reference
from glmpatch_kernels.indexer.config import IndexerConfig

_NAME = "indexer"
MOST_TOKENS = 256
STATE = Slot[Choices[IndexerConfig]](_NAME)


def require_covered(indexer: Any) -> None:
    shape = (indexer.n_head, indexer.head_dim, indexer.topk_tokens)
    require(
        shape == (layout.HEADS, layout.DIM, 2048), f"(heads, dim, top) = {shape} is not covered"
    )
    require(not indexer.k_cache.uses_shuffled_layout, "a shuffled cache is not covered")
    most = op.longest_context(indexer.topk_tokens)
    require(indexer.max_model_len <= most, f"a context over {most} is not covered")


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


def _adopt(layers: list[Any]) -> tuple[Choices[IndexerConfig], dict[Any, Choices[IndexerConfig]]]:
    indexer, device = layers[0].indexer, str(layers[0].W_UV.device)
    require_covered(indexer)
    choices = Choices.planned(_NAME, IndexerConfig, most_tokens=MOST_TOKENS)
    # It has no weights of its own. These lengths take each of its paths.
    lengths = [factor * indexer.topk_tokens + 1 for factor in (0, 1, 2, 8, 64)]
    keys = cases.random_keys(lengths, mqa_logits_use_mx_scales(), device)
    query = cases.random_query(len(lengths), device)
    for config in {config for _, config in choices.to_compile()}:
        out = keys.lengths.new_empty(len(lengths), indexer.topk_tokens)
        op.select(*query, keys, out, config)
        require_accuracy(reference.error(*query, keys, out), "the selection")
    return choices, dict.fromkeys(key_caches(layers), choices)


def key_caches(layers: list[Any]) -> list[Any]:
    """The modules by whose names vLLM calls the indexer."""
    return [layer.indexer.k_cache for layer in layers if layer.indexer]


adopt_layers = adopting(_NAME, STATE, _adopt)


def borrowed_workspace(size: int, prefill_keys: int) -> torch.Tensor | None:
    """The buffer in which vLLM gathers a prefill's keys, which is idle while ours runs.

    It grows with the model's length twice as fast as ours can, so only a small one does not fit.
    """
    if size > prefill_keys * layout.ROW:
        return None
    return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]


def run_indexer(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @eager_break_during_capture
    def sparse_attn_indexer(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = dict(zip(INDEXER_PARAMETERS, args, strict=False)) | kwargs
        context, name = get_forward_context(), given["k_cache_prefix"]
        holder = context.no_compile_layers.get(name) if isinstance(name, str) else None
        choices = None if holder is None else STATE.get(holder)
        if choices is None or not isinstance(context.attn_metadata, dict):
            return original(*args, **kwargs)
        metadata = context.attn_metadata[name]
        tokens, selection = metadata.num_decode_tokens, given["topk_indices_buffer"]
        config = choices[tokens]
        if not (
            config and (keys := index_keys(metadata, given["kv_cache"], given["max_model_len"]))
        ):
            return original(*args, **kwargs)
        receipts.launched(_NAME, "select")
        size = op.workspace_bytes(tokens, keys.longest, selection.shape[1], config)
        query, weights = given["q_quant"][:tokens], given["weights"][:tokens]
        workspace = borrowed_workspace(size, given["total_seq_lens"])
        op.select(query, weights, keys, selection[:tokens], config, workspace)
        return selection

    return sparse_attn_indexer
