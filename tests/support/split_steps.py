"""What a step that is split by token needs of vLLM, on the CPU."""

import torch

import support.vllm_layers  # noqa: F401

# isort: split
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.mla import indexer as vllm_indexer

from glmpatch_kernels.indexer import reference as index_reference
from glmpatch_kernels.indexer.layout import GROUP
from glmpatch_kernels.sparse_mla import reference

SELECTED = 2048
MODEL = {"index_topk": SELECTED, "max_position_embeddings": 4096, "num_attention_heads": 16}


def fp32_selection(query, weights, keys, out, _config, _workspace=None, groups=None):
    """In place of our indexer, which takes the interpreter long."""
    out.fill_(-1)
    tokens = [token for token in range(len(query)) if groups is None or token // GROUP in groups]
    for token, row in zip(tokens, out, strict=True):
        if keys.lengths[token]:
            scores = index_reference.scores(query, weights, keys, token)
            row[: len(scores)] = index_reference.best(scores, len(row))


def fp32_flash_mla(*, q, k_cache, indices, softmax_scale, **_):
    """In place of the GPU's kernel."""
    rows = reference.decode_rows(k_cache.flatten(0, 2), 1.0)[indices[0].clamp(min=0)]
    scores = torch.einsum("thd,tkd->thk", q[0].float(), rows) * softmax_scale
    shares = scores.masked_fill(indices[0, :, None] < 0, -torch.inf).softmax(2)
    return (shares @ rows[..., :512]).bfloat16()[None], scores.logsumexp(2).T[None]


def metadata_of(keys, is_sharded):
    """Of attention and of the indexer. Each request has two tokens."""
    lengths, table, tokens = keys.lengths.view(-1, 2), keys.page_table, len(keys.lengths)
    decode = vllm_indexer.DeepSeekV32IndexerDecodeMetadata(table, lengths, None, False, None)
    counts = {"num_decodes": len(table), "num_decode_tokens": tokens, "num_prefills": 0}
    of_indexer = vllm_indexer.DeepseekV32IndexerMetadata(
        lengths[:, -1],
        keys.longest,
        None,
        **counts,
        num_prefill_tokens=0,
        decode=decode,
        block_table=table,
    )
    kind = flashmla_sparse.FlashMLASparseMetadata
    of_attention = kind(
        num_reqs=len(table),
        max_query_len=2,
        max_seq_len=keys.longest,
        num_actual_tokens=tokens,
        query_start_loc=torch.arange(0, tokens + 1, 2),
        slot_mapping=None,
        block_table=table,
        req_id_per_token=keys.requests,
        fp8_use_mixed_batch=True,
        fp8_extra_metadata=kind.FP8KernelMetadata(flashmla_sparse.FlashMLASchedMeta(), None, None),
    )
    if is_sharded:  # as for a long prompt
        of_attention.num_prefills, of_attention.shardq, of_indexer.decode = 1, object(), None
    return of_attention, of_indexer
