"""From the normed hidden state to attention's queries in three launches, and o_proj in one."""

import torch
import triton

from glmpatch_kernels._outbox import Outbox
from glmpatch_kernels.launching import launch
from glmpatch_kernels.overlap import X, beside_previous_kernel
from glmpatch_kernels.projection import _gemm, _norm_rope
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


def linear(
    x: torch.Tensor, weight: torch.Tensor, config: GemmConfig, outbox: Outbox | None = None
) -> torch.Tensor:
    """BF16 x [T, K] @ weight [N, K]^T, as a fresh BF16 [T, N].

    A config with `blocks` also pushes it to `outbox`.
    """
    return _project(x, weight, None, config, outbox=outbox)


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
    sum_squares = x.new_empty(tokens, triton.cdiv(Q_LORA, config.a_rows), dtype=torch.float32)
    extra_a, extra_b = (indexer.key_and_weights, indexer.query) if indexer else (None, None)
    with beside_previous_kernel(X["a"]):
        qkv_lora = _project(x, weights.qkv_a, extra_a, config.a, (weights.q_gain, sum_squares), None, weights.q_b)
    q = _project(qkv_lora[:, :Q_LORA], weights.q_b, extra_b, config.b)

    dtype = torch.bfloat16 if weights.query_scale is None else torch.float8_e4m3fn
    mla = _norm_rope.Mla(
        w_uk=weights.w_uk,
        w_uk_head_stride=weights.w_uk.stride(0),
        kv_norm_weight=weights.kv_gain,
        eps=weights.eps,
        cos_sin=weights.cos_sin,
        cache=kv.cache,
        page_stride=kv.cache.stride(0),
        inverse_cache_scale=1 / weights.cache_scale,
        query=x.new_empty(tokens, HEADS, LATENT + ROPE, dtype=dtype),
        inverse_query_scale=1 / (weights.query_scale or 1.0),
    )
    result, indexing = Queries(mla.query, None, None), None
    if indexer and index:
        indexing = _norm_rope.Indexer(
            norm_weight=indexer.norm_gain,
            norm_bias=indexer.norm_bias,
            eps=indexer.norm_eps,
            cos_sin=indexer.cos_sin,
            cache=index.cache,
            page_stride=index.cache.stride(0),
            query=x.new_empty(tokens, INDEX_HEADS, INDEX_DIM, dtype=torch.float8_e4m3fn),
            head_weights=x.new_empty(tokens, INDEX_HEADS, dtype=torch.float32),
            topk_indices=selection,
        )
        result = Queries(mla.query, indexing.query, indexing.head_weights)
    launch(
        _norm_rope.norm_rope_absorb,
        (_norm_rope.ABSORB_BLOCKS.value + tokens * (3 if indexer else 1),),
        *(_norm_rope.Projected(qkv_lora, q, sum_squares), mla, indexing),
        *(positions, kv.slots, index.slots if index else None, tokens),
        LORA_WIDTH=qkv_lora.shape[1],
        Q_WIDTH=q.shape[1],
        PARTS=sum_squares.shape[1],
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
    outbox: Outbox | None = None,
    following: torch.Tensor | None = None,
) -> torch.Tensor:
    tokens, k = x.shape
    if x.dtype != torch.bfloat16 or x.stride(1) != 1 or not 0 < tokens <= MOST_TOKENS:
        raise ValueError(
            f"x must be 1 to {MOST_TOKENS} contiguous BF16 rows, not {x.dtype} {list(x.shape)}"
        )
    matrices = [first] if second is None else [first, second]
    for weight in matrices:
        fits = weight.shape[1] == k and k % 2048 == 0 and (len(weight) % config.rows == 0 or config.rows == 24)
        if not (fits and weight.dtype == torch.bfloat16 and weight.is_contiguous()):
            raise ValueError(
                f"a weight must be contiguous BF16 [a multiple of {config.rows}, {k}], the "
                f"latter a multiple of 2,048, not {weight.dtype} {list(weight.shape)}"
            )
    out = x.new_empty(tokens, sum(map(len, matrices)))
    norm_weight, sum_squares = norm or (None, None)
    arguments = (x, first, matrices[-1], norm_weight, out, sum_squares, tokens, x.stride(0))
    constants = {
        "K": k,
        "FIRST_ROWS": len(first),
        "OUT_ROWS": out.shape[1],
        "NORMED_ROWS": 0 if norm_weight is None else len(norm_weight),
        "TOKENS": max(8, triton.next_power_of_2(tokens)),
        "ROWS": config.rows,
        "WARPS": config.warps,
        "PREFETCH": config.depth,
        "maxnreg": config.registers,
        "warps": config.warps,
    }
    parts = triton.cdiv(out.shape[1], config.rows)
    if config.rows == 24:
        launch(_gemm.project_resident, (parts,), *arguments, **constants, CHUNK=config.chunk, FOLD=int(config.fold & 1 and tokens <= 4), PIN=config.fold >> 1, following=following, share=following.numel() // parts // 64 * 64, early=config.early + 8)
    elif config.blocks:
        turns = triton.cdiv(parts, config.blocks)
        grid = (triton.cdiv(parts, turns),)
        route, ranks = (outbox.start("linear", out), outbox.ranks) if outbox else (None, 0)
        constants |= {"TURNS": turns, "RANKS": ranks}
        launch(_gemm.project_staged, grid, *arguments, route=route, late=8 + (X.get("lo", 0) if k == 2048 and len(first) == 6144 else 0), **constants)
    else:
        launch(_gemm.project, (parts,), *arguments, **constants)
    return out
