"""From the normed hidden state to attention's queries in three launches, and o_proj in one."""

import torch
import triton

from glmpatch_kernels.launching import launch
from glmpatch_kernels.projection import _finish, _gemm
from glmpatch_kernels.projection.config import MOST_TOKENS, GemmConfig, QueryConfig
from glmpatch_kernels.projection.layout import (
    INDEX_DIM,
    INDEX_HEADS,
    Q_LORA,
    CacheSlots,
    Queries,
    QueryWeights,
)
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, ROPE


def linear(x: torch.Tensor, weight: torch.Tensor, config: GemmConfig) -> torch.Tensor:
    """BF16 x [T, K] @ weight [N, K]^T, as a fresh BF16 [T, N]."""
    return _project(x, weight, None, config)


def prepare_attention(
    x: torch.Tensor,
    positions: torch.Tensor,
    weights: QueryWeights,
    kv: CacheSlots,
    index: CacheSlots | None,
    selection: torch.Tensor,
    config: QueryConfig,
) -> Queries:
    """Cache the keys of BF16 x [T, hidden] at int64 `positions` [T], and return its queries.

    With an indexer this also caches its keys in `index`, and fills the first T rows of the
    contiguous int32 `selection` with -1. Safe to capture in a CUDA graph.
    """
    tokens, indexer = len(x), weights.indexer
    if (indexer is None) != (index is None):
        raise ValueError("an indexer's weights and its cache come together")
    squares = x.new_empty(tokens, Q_LORA // config.a_rows, dtype=torch.float32)
    extra_a, extra_b = (indexer.key_and_weights, indexer.query) if indexer else (None, None)
    low_rank = _project(x, weights.qkv_a, extra_a, config.a, norm=(weights.q_gain, squares))
    heads = _project(low_rank[:, :Q_LORA], weights.q_b, extra_b, config.b)

    dtype = torch.bfloat16 if weights.query_scale is None else torch.float8_e4m3fn
    query = x.new_empty(tokens, HEADS, LATENT + ROPE, dtype=dtype)
    result = Queries(query, None, None)
    index_arguments: tuple[torch.Tensor | None, ...] = (None,) * 8
    if indexer and index:
        result = Queries(
            query,
            x.new_empty(tokens, INDEX_HEADS, INDEX_DIM, dtype=torch.float8_e4m3fn),
            x.new_empty(tokens, INDEX_HEADS, dtype=torch.float32),
        )
        index_arguments = (
            *(indexer.norm_gain, indexer.norm_bias, indexer.cos_sin, index.cache, index.slots),
            *(result.index_query, result.index_weights, selection),
        )
    launch(
        _finish.finish,
        (_finish.ABSORB_BLOCKS.value + tokens * (3 if indexer else 1),),
        *(low_rank, squares, heads, positions, weights.w_uk, weights.kv_gain, weights.cos_sin),
        *(kv.cache, kv.slots, query, *index_arguments, tokens),
        *(weights.w_uk.stride(0), kv.cache.stride(0), index.cache.stride(0) if index else 0),
        *(weights.eps, indexer.norm_eps if indexer else 0.0),
        *(1 / weights.cache_scale, 1 / (weights.query_scale or 1.0)),
        LOW_RANK=low_rank.shape[1],
        HEAD_ROWS=heads.shape[1],
        PARTS=squares.shape[1],
        TOKENS=max(16, triton.next_power_of_2(tokens)),
        ROW=kv.cache.shape[2],
        SELECTED=selection.shape[1] if indexer else 0,
        PACKED_SCALES=bool(indexer and indexer.packed_scales),
        # Fused with its squares, a sum differs in the last bit among the lanes that all store it.
        enable_fp_fusion=False,
        warps=4,
    )
    return result


def _project(
    x: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor | None,
    config: GemmConfig,
    norm: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    tokens, depth = x.shape
    if x.dtype != torch.bfloat16 or x.stride(1) != 1 or not 0 < tokens <= MOST_TOKENS:
        raise ValueError(
            f"x must be 1 to {MOST_TOKENS} contiguous BF16 rows, not {x.dtype} {list(x.shape)}"
        )
    matrices = [first] if second is None else [first, second]
    for weight in matrices:
        fits = weight.shape[1] == depth and depth % 2048 == 0 and len(weight) % config.rows == 0
        if not (fits and weight.dtype == torch.bfloat16 and weight.is_contiguous()):
            raise ValueError(
                f"a weight must be contiguous BF16 [a multiple of {config.rows}, {depth}], the "
                f"latter a multiple of 2,048, not {weight.dtype} {list(weight.shape)}"
            )
    out = x.new_empty(tokens, sum(map(len, matrices)))
    gain, squares = norm or (None, None)
    launch(
        _gemm.project,
        (out.shape[1] // config.rows,),
        *(x, first, matrices[-1], gain, out, squares, tokens, x.stride(0)),
        K=depth,
        FIRST_ROWS=len(first),
        OUT_ROWS=out.shape[1],
        NORMED_ROWS=0 if gain is None else len(gain),
        TOKENS=max(8, triton.next_power_of_2(tokens)),
        ROWS=config.rows,
        WARPS=config.warps,
        DEPTH=config.depth,
        maxnreg=config.registers,
        warps=config.warps,
    )
    return out
