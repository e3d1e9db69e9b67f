"""From the normed hidden state to attention's queries in three launches, and o_proj in one."""

from typing import Any

import torch
import triton

from glmpatch_kernels._outbox import Outbox
from glmpatch_kernels.launching import launch
from glmpatch_kernels.overlap import beside_previous_kernel
from glmpatch_kernels.projection import _gemm, _lora, _norm_rope
from glmpatch_kernels.projection.config import MOST_TOKENS, GemmConfig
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
    return _project(x, weight, None, config, outbox)


def prepare_attention(
    x: torch.Tensor,
    positions: torch.Tensor,
    weights: QueryWeights,
    kv: CacheSlots,
    index: CacheSlots | None,
    selection: torch.Tensor,
    config: GemmConfig,
) -> Queries:
    """Cache the keys of BF16 x [T, hidden] at int64 `positions` [T], and return its queries.

    With an indexer this also caches its keys in `index`, and fills the first T rows of the
    contiguous int32 `selection` with -1. `config` is for q_b. Safe to capture in a CUDA graph.
    """
    tokens, indexer = len(x), weights.indexer
    if (indexer is None) != (index is None):
        raise ValueError("an indexer's weights and its cache come together")
    sum_squares = x.new_empty(tokens, _lora.PARTS.value, dtype=torch.float32)
    extra_a, extra_b = (indexer.key_and_weights, indexer.query) if indexer else (None, None)
    qkv_lora, operands = _operands(x, weights.qkv_a, extra_a, 1)
    with beside_previous_kernel():
        launch(
            _lora.project_resident,
            (triton.cdiv(qkv_lora.shape[1], _lora.ROWS.value),),
            **operands,
            norm=_lora.QueryNorm(weights.q_gain, sum_squares),
            maxnreg=_lora.REGISTERS,
            warps=_lora.WARPS.value,
        )
    q = _project(qkv_lora[:, :Q_LORA], weights.q_b, extra_b, config)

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
        TOKENS=max(16, triton.next_power_of_2(tokens)),
        ROW=kv.cache.shape[2],
        SELECTED=selection.shape[1] if indexer else 0,
        PACKED_SCALES=bool(indexer and indexer.packed_scales),
        # Fused with its squares, a sum differs in the last bit among the lanes that all store it.
        enable_fp_fusion=False,
        warps=4,
    )
    return result


def _operands(
    x: torch.Tensor, first: torch.Tensor, second: torch.Tensor | None, rows: int
) -> tuple[torch.Tensor, dict[str, Any]]:
    """The output, and the arguments that every GEMM takes. Each weight has a multiple of `rows`."""
    tokens, k = x.shape
    if x.dtype != torch.bfloat16 or x.stride(1) != 1 or not 0 < tokens <= MOST_TOKENS:
        raise ValueError(
            f"x must be 1 to {MOST_TOKENS} contiguous BF16 rows, not {x.dtype} {list(x.shape)}"
        )
    matrices = [first] if second is None else [first, second]
    for weight in matrices:
        fits = weight.shape[1] == k and k % 2048 == 0 and len(weight) % rows == 0
        if not (fits and weight.dtype == torch.bfloat16 and weight.is_contiguous()):
            raise ValueError(
                f"a weight must be contiguous BF16 [a multiple of {rows}, {k}], the "
                f"latter a multiple of 2,048, not {weight.dtype} {list(weight.shape)}"
            )
    out = x.new_empty(tokens, sum(map(len, matrices)))
    return out, {
        "x": x,
        "first": first,
        "second": matrices[-1],
        "out": out,
        "tokens": tokens,
        "x_stride": x.stride(0),
        "K": k,
        "FIRST_ROWS": len(first),
        "OUT_ROWS": out.shape[1],
        "TOKENS": max(8, triton.next_power_of_2(tokens)),
    }


def _project(
    x: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor | None,
    config: GemmConfig,
    outbox: Outbox | None = None,
) -> torch.Tensor:
    out, operands = _operands(x, first, second, config.rows)
    operands |= {
        "ROWS": config.rows,
        "WARPS": config.warps,
        "PREFETCH": config.depth,
        "maxnreg": config.registers,
        "warps": config.warps,
    }
    parts = out.shape[1] // config.rows
    if config.blocks:
        turns = triton.cdiv(parts, config.blocks)
        grid = (triton.cdiv(parts, turns),)
        route, ranks = (outbox.start("linear", out), outbox.ranks) if outbox else (None, 0)
        launch(_gemm.project_staged, grid, **operands, TURNS=turns, route=route, RANKS=ranks)
    else:
        launch(_gemm.project, (parts,), **operands)
    return out
