"""Seeded weights and caches for checks and benchmarks. They draw from torch's global generator."""

from collections.abc import Iterator

import torch

from glmpatch_kernels.projection import reference
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.projection.layout import (
    INDEX_DIM,
    INDEX_HEADS,
    NOPE,
    Q_LORA,
    CacheSlots,
    IndexerWeights,
    QueryWeights,
)
from glmpatch_kernels.projection.op import linear, prepare_attention
from glmpatch_kernels.sparse_mla.layout import HEADS, LATENT, PAGE, ROPE, SCALED_ROW

POSITIONS = 256
INDEX_ROW = INDEX_DIM + 4


def random_matrix(rows: int, columns: int, device: str) -> torch.Tensor:
    return (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()


def random_weights(hidden: int, device: str, *, indexer: bool, blackwell: bool) -> QueryWeights:
    """`blackwell` chooses sm_100's formats: an FP8 query and packed scales for the indexer."""

    def gain(size: int) -> torch.Tensor:
        return torch.rand(size, device=device) + 0.5

    def cos_sin() -> torch.Tensor:
        angles = torch.rand(POSITIONS, ROPE // 2, device=device) * 6.3
        return torch.cat((angles.cos(), angles.sin()), dim=1).bfloat16()

    index = IndexerWeights(
        key_and_weights=random_matrix(INDEX_DIM + INDEX_HEADS, hidden, device),
        query=random_matrix(INDEX_HEADS * INDEX_DIM, Q_LORA, device),
        norm_gain=gain(INDEX_DIM),
        norm_bias=gain(INDEX_DIM) - 1,
        norm_eps=1e-6,
        cos_sin=cos_sin(),
        packed_scales=blackwell,
    )
    kv_b = random_matrix(HEADS * (NOPE + 256), LATENT, device).view(HEADS, -1, LATENT)
    return QueryWeights(
        qkv_a=random_matrix(Q_LORA + LATENT + ROPE, hidden, device),
        q_gain=gain(Q_LORA).bfloat16(),
        kv_gain=gain(LATENT).bfloat16(),
        eps=1e-5,
        q_b=random_matrix(HEADS * (NOPE + ROPE), Q_LORA, device),
        w_uk=kv_b[:, :NOPE],
        cos_sin=cos_sin(),
        cache_scale=0.75,
        query_scale=0.3 if blackwell else None,
        indexer=index if indexer else None,
    )


def empty_slots(tokens: int, row: int, device: str) -> CacheSlots:
    """Scattered slots in pages that are not adjacent, and full of FP8's NaN."""
    cache = torch.full((3, 2, PAGE, row), 0x7F, dtype=torch.uint8, device=device)[:, 0]
    return CacheSlots(cache, torch.randperm(3 * PAGE, device=device)[:tokens])


def rehearse_queries(
    tokens: int, config: GemmConfig, hidden: int, row: int, blackwell: bool
) -> None:
    """Call the op on meta tensors, which inside `compile_only` compiles its kernels."""
    x = random_matrix(tokens, hidden, "meta")
    selection = torch.empty(tokens, 2048, dtype=torch.int32, device="meta")
    kv = empty_slots(tokens, row, "meta")
    for index in (None, empty_slots(tokens, INDEX_ROW, "meta")):
        weights = random_weights(hidden, "meta", indexer=index is not None, blackwell=blackwell)
        prepare_attention(x, kv.slots, weights, kv, index, selection, config)


def rehearse_linear(tokens: int, config: GemmConfig, rows: int, depth: int) -> None:
    linear(random_matrix(tokens, depth, "meta"), random_matrix(rows, depth, "meta"), config)


def self_check() -> Iterator[tuple[str, float]]:
    """Errors against FP32, at sizes that the interpreter runs in seconds."""
    x, positions = torch.randn(2, 2048).bfloat16(), torch.tensor([3, 200])
    weights = random_weights(2048, "cpu", indexer=True, blackwell=False)
    slots = empty_slots(2, SCALED_ROW, "cpu"), empty_slots(2, INDEX_ROW, "cpu")
    selection, config = torch.empty(2, 64, dtype=torch.int32), GemmConfig(rows=128)
    queries = prepare_attention(x, positions, weights, *slots, selection, config)
    yield "projections", reference.error(x, positions, weights, *slots, queries)
