"""Attention to the cached keys by token, and then to each prompt's own keys in BF16."""

import math

import torch
import triton

from glmpatch_kernels.arguments import require_tensor
from glmpatch_kernels.launching import launch
from glmpatch_kernels.prompt_attention import _own
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.prompt_attention.layout import NOPE, VALUE, OwnKeys, Queries
from glmpatch_kernels.sparse_mla import op as sparse_mla
from glmpatch_kernels.sparse_mla.heads import Heads
from glmpatch_kernels.sparse_mla.layout import HEADS, ROPE, SelectedKeys


def attend(
    queries: Queries,
    cached: SelectedKeys,
    own: OwnKeys | None,
    w_uv: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    config: PromptConfig,
) -> None:
    """One softmax over a token's `cached` and `own` keys, into BF16 out [T, 8 VALUE].

    w_uv is BF16 [8, 512, VALUE]. A token with no keys gets zeros. Safe to capture in a CUDA graph.
    """
    tokens = len(out)
    # A fresh prompt has no cached keys.
    lse = sparse_mla.attend(
        queries.latent, queries.rope, cached, w_uv, scale, out, config.cached, skip_empty=True
    )
    if own is None or tokens == 0:
        return
    for name, tensor, dtype, shape in (
        ("heads", own.heads, torch.bfloat16, (tokens, HEADS, NOPE + VALUE)),
        ("rope", own.rope, torch.bfloat16, (tokens, ROPE)),
        ("first", own.first, torch.int32, (tokens,)),
        ("out", out, torch.bfloat16, (tokens, HEADS * VALUE)),
    ):
        require_tensor(name, tensor, dtype, shape)
    if queries.nope.shape != (tokens, HEADS, NOPE) or queries.nope.stride(2) != 1:
        raise ValueError(
            f"nope must be {[tokens, HEADS, NOPE]} with its last axis contiguous, "
            f"not {list(queries.nope.shape)} with strides {queries.nope.stride()}"
        )
    launch(
        _own.attend_own,
        (2 * HEADS, triton.cdiv(tokens, config.queries)),
        Heads(queries.nope, *queries.nope.stride()[:2]),
        Heads(queries.rope, *queries.rope.stride()[:2]),
        *(own.heads, own.rope, own.first, lse, out, tokens, scale * math.log2(math.e)),
        SPLITS=lse.shape[1],
        QUERIES=config.queries,
        KEYS=config.keys,
        warps=config.queries // 16,
        num_stages=2,
    )
