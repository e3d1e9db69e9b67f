"""Attention to cached and own keys in plain FP32 torch."""

from collections.abc import Sequence

import torch

from glmpatch_kernels.prompt_attention.layout import NOPE, VALUE, OwnKeys, Queries
from glmpatch_kernels.sparse_mla.layout import LATENT, PAGE, SelectedKeys
from glmpatch_kernels.sparse_mla.reference import decode_rows


def attend(
    queries: Queries,
    cached: SelectedKeys,
    own: OwnKeys,
    w_uv: torch.Tensor,
    scale: float,
    rows: Sequence[int],
) -> torch.Tensor:
    """See `op.attend`. Returns FP32 [len(rows), heads, VALUE]."""
    results = []
    for row in rows:
        nope, latent, rope = (q[row].float() for q in (queries.nope, queries.latent, queries.rope))
        positions = cached.positions[row][cached.positions[row] >= 0]
        pages = cached.page_table[cached.requests[row], positions // PAGE]
        old = decode_rows(cached.cache[pages, positions % PAGE], cached.cache_scale)
        new = slice(int(own.first[row]), row + 1)
        keys, values = own.heads[new].float().split([NOPE, VALUE], dim=2)
        old_scores = torch.cat((latent, rope), dim=1) @ old.T
        new_scores = torch.einsum("hd,khd->hk", nope, keys) + rope @ own.rope[new].float().T
        p = (torch.cat((old_scores, new_scores), dim=1) * scale).softmax(dim=1)
        results.append(
            torch.einsum("hd,hdv->hv", p[:, : len(old)] @ old[:, :LATENT], w_uv.float())
            + torch.einsum("hk,khv->hv", p[:, len(old) :], values)
        )
    return torch.stack(results)
