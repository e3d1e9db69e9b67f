"""Sparse MLA in plain FP32 torch."""

import torch

from glmpatch_kernels.sparse_mla.layout import LATENT, PAGE, PLAIN_ROW, SelectedKeys


def decode_rows(rows: torch.Tensor, cache_scale: float) -> torch.Tensor:
    """Cache rows, bytes [n, row], to FP32 [n, LATENT + ROPE]."""
    if rows.shape[1] == PLAIN_ROW:
        return rows.view(torch.float8_e4m3fn).float() * cache_scale
    latent, scales, rope = (part.contiguous() for part in rows.split([LATENT, 16, 128], dim=1))
    factors = scales.view(torch.float32).repeat_interleave(128, dim=1)
    values = latent.view(torch.float8_e4m3fn).float() * factors
    return torch.cat((values, rope.view(torch.bfloat16).float()), dim=1)


def attend(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    keys: SelectedKeys,
    w_uv: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """See `op.attend`. Returns FP32 [T, heads, V]; a token with no keys gets zeros."""
    queries = torch.cat((q_latent.float(), q_rope.float()), dim=2)
    attended = torch.zeros_like(queries[:, :, :LATENT])
    for token, query in enumerate(queries):
        positions = keys.positions[token][keys.positions[token] >= 0]
        pages = keys.page_table[keys.requests[token], positions // PAGE]
        present = pages >= 0
        if present.any():
            rows = keys.cache[pages[present], positions[present] % PAGE]
            values = decode_rows(rows, keys.cache_scale)
            attended[token] = (query @ values.T * scale).softmax(dim=1) @ values[:, :LATENT]
    return torch.einsum("thd,hdv->thv", attended, w_uv.float())
