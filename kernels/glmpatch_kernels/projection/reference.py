"""The way to attention's queries and keys in plain FP32 torch, and how far a result is from it."""

import torch
from torch.nn.functional import layer_norm, rms_norm

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.projection.layout import (
    INDEX_DIM,
    INDEX_HEADS,
    NOPE,
    Q_LORA,
    CacheSlots,
    Queries,
    QueryWeights,
)
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, PAGE, ROPE
from glmpatch_kernels.sparse_mla.reference import decode_rows

# Rounding to E4M3 alone gives 0.027 on average, and up to 0.04 in a row of 128.
_FP8_TOLERANCE = 0.045


def _rotate(values: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """RoPE on the first ROPE of [T, heads, n], for cos_sin [T, ROPE]."""
    turn = torch.complex(*cos_sin.float()[:, None].chunk(2, dim=2))
    pairs = torch.complex(values[..., 0:ROPE:2], values[..., 1:ROPE:2])
    return torch.cat((torch.view_as_real(pairs * turn).flatten(2), values[..., ROPE:]), dim=2)


def prepare_attention(
    x: torch.Tensor, positions: torch.Tensor, weights: QueryWeights
) -> dict[str, torch.Tensor]:
    """Unquantised "query" and "key"; with an indexer, "index_key" and weighted "index_query"."""
    x, angles = x.float(), weights.cos_sin[positions]
    q, latent, rope = (x @ weights.qkv_a.float().T).split([Q_LORA, LATENT, ROPE], dim=1)
    q = rms_norm(q, [Q_LORA], weights.q_gain.float(), weights.eps)
    latent = rms_norm(latent, [LATENT], weights.kv_gain.float(), weights.eps)
    nope, turning = (q @ weights.q_b.float().T).unflatten(1, (HEADS, -1)).split([NOPE, ROPE], dim=2)
    absorbed = torch.einsum("thn,hnl->thl", nope, weights.w_uk.float())
    result = {
        "query": torch.cat((absorbed, _rotate(turning, angles)), dim=2),
        "key": torch.cat((latent, _rotate(rope[:, None], angles)[:, 0]), dim=1),
    }
    if indexer := weights.indexer:
        angles = indexer.cos_sin[positions]
        key, shares = (x @ indexer.key_and_weights.float().T).split([INDEX_DIM, INDEX_HEADS], dim=1)
        affine = indexer.norm_gain.float(), indexer.norm_bias.float()
        key = layer_norm(key, [INDEX_DIM], *affine, indexer.norm_eps)
        asking = _rotate((q @ indexer.query.float().T).unflatten(1, (INDEX_HEADS, -1)), angles)
        result["index_key"] = _rotate(key[:, None], angles)[:, 0]
        result["index_query"] = asking * shares[..., None] * (INDEX_DIM * INDEX_HEADS) ** -0.5
    return result


def read_index_keys(index: CacheSlots, packed_scales: bool) -> torch.Tensor:
    """FP32 [T, INDEX_DIM] from the indexer's cache."""
    pages = index.cache[index.slots // PAGE].flatten(1)
    place = torch.arange(len(pages), device=pages.device), index.slots % PAGE
    values = pages[:, : PAGE * INDEX_DIM].unflatten(1, (PAGE, -1))[place]
    scales = pages[:, PAGE * INDEX_DIM :].unflatten(1, (PAGE, 4))[place]
    if packed_scales:  # one byte for each 32 values
        factors = (scales.float() - 127).exp2().repeat_interleave(INDEX_DIM // 4, dim=1)
    else:
        factors = scales.view(torch.float32)
    return values.view(torch.float8_e4m3fn).float() * factors


def error(
    x: torch.Tensor,
    positions: torch.Tensor,
    weights: QueryWeights,
    kv: CacheSlots,
    index: CacheSlots | None,
    queries: Queries,
) -> float:
    """The worst error in the queries and in the caches, with FP8's scaled to BF16's TOLERANCE."""
    rows = kv.cache[kv.slots // PAGE, kv.slots % PAGE]
    found = {
        "query": queries.query.float() * (weights.query_scale or 1.0),
        "key": decode_rows(rows, weights.cache_scale),
    }
    if weights.indexer and index:
        assert queries.index_query is not None and queries.index_weights is not None
        found["index_key"] = read_index_keys(index, weights.indexer.packed_scales)
        found["index_query"] = queries.index_query.float() * queries.index_weights[..., None]
    errors = [
        worst_row_error(found[name], expected)
        * (1 if name == "query" and weights.query_scale is None else TOLERANCE / _FP8_TOLERANCE)
        for name, expected in prepare_attention(x, positions, weights).items()
    ]
    return torch.tensor(errors).max().item()  # unlike Python's max, it keeps a NaN
