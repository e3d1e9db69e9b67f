"""Sparse MLA in two launches: attention over splits of the keys, then a merge through W_UV."""

import math

import torch
import triton

from glmpatch_kernels._splits import KEYS, Partials, Selection
from glmpatch_kernels.launching import launch
from glmpatch_kernels.sparse_mla import _attend
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.heads import Heads
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, PLAIN_ROW, ROPE, SelectedKeys


def attend(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    keys: SelectedKeys,
    w_uv: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    config: SparseMlaConfig,
    *,
    skip_empty: bool = False,
    keys_are_early: bool = False,
) -> torch.Tensor:
    """Write softmax(`scale` q K^T) V W_UV to `out`. Safe to capture in a CUDA graph.

    q_latent [T, 8, 512] and q_rope [T, 8, 64] are BF16 or E4M3; fold a query's own scale into
    `scale`. w_uv is BF16 [8, 512, V], with any strides. out is BF16 [T, 8 V]. A token with no keys
    gets zeros. Returns each split's log-sum-exp of the scores, to base 2: FP32 [T, splits, 8].

    `skip_empty` spends almost nothing on tokens with no keys, but delays the others' loads. Without
    it, `keys_are_early` gathers them while the previous kernel runs. That kernel must then have
    flushed any write to the cache or the positions before it let this one start.
    """
    tokens, selected = keys.positions.shape
    value = w_uv.shape[2]
    for name, tensor, shape in (
        ("q_latent", q_latent, (tokens, HEADS, LATENT)),
        ("q_rope", q_rope, (tokens, HEADS, ROPE)),
        ("out", out, (tokens, HEADS * value)),
    ):
        if tensor.shape != shape or tensor.stride(-1) != 1:
            raise ValueError(
                f"{name} must be {list(shape)} with its last axis contiguous, "
                f"not {list(tensor.shape)} with strides {tensor.stride()}"
            )
    if w_uv.shape[:2] != (HEADS, LATENT) or value % config.merge_rows:
        raise ValueError(
            f"w_uv must be [{HEADS}, {LATENT}, a multiple of {config.merge_rows}], "
            f"not {list(w_uv.shape)}"
        )
    row = keys.cache.shape[2]
    cache_scale = keys.cache_scale if row == PLAIN_ROW else 1.0
    splits = triton.cdiv(selected, config.tiles * KEYS.value)
    partials = Partials(
        out=out.new_empty(tokens, splits, HEADS, LATENT),
        lse=out.new_empty(tokens, splits, HEADS, dtype=torch.float32),
    )
    if tokens == 0:
        return partials.lse
    launch(
        _attend.attend_split,
        (splits, tokens),
        Heads(q_latent, *q_latent.stride()[:2]),
        Heads(q_rope, *q_rope.stride()[:2]),
        Selection(keys.positions, keys.positions.stride(0)),
        partials,
        cache=keys.cache,
        page_table=keys.page_table,
        requests=keys.requests,
        table_stride=keys.page_table.stride(0),
        table_width=keys.page_table.shape[1],
        page_rows=keys.cache.stride(0) // row,
        score_scale=scale * cache_scale * math.log2(math.e),
        value_scale=cache_scale,
        keys_are_early=int(keys_are_early and not skip_empty),
        ROW=row,
        SELECTED=selected,
        TILES=config.tiles,
        STAGES=config.stages,
        SKIP_EMPTY=skip_empty,
        maxnreg=config.registers,
        warps=4,
    )
    block_tokens = max(1, config.merge_parts // triton.next_power_of_2(splits))
    launch(
        _attend.merge_and_project,
        (value // config.merge_rows, HEADS, triton.cdiv(tokens, block_tokens)),
        *(partials, _attend.ValueProjection(w_uv, *w_uv.stride()), out, tokens, out.stride(0)),
        VALUE=value,
        SPLITS=splits,
        ROWS=config.merge_rows,
        TOKENS=block_tokens,
        SKIP_EMPTY=skip_empty,
        warps=8 if config.merge_rows > 64 else 4,
    )
    return partials.lse
