"""What one rank's attention layer holds in front of the attention itself."""

from dataclasses import dataclass

import torch

Q_LORA = 2048
NOPE = 192
INDEX_HEADS = 32
INDEX_DIM = 128


@dataclass(frozen=True)
class IndexerWeights:
    key_and_weights: torch.Tensor  # BF16 [INDEX_DIM + INDEX_HEADS, hidden]
    query: torch.Tensor  # BF16 [INDEX_HEADS x INDEX_DIM, Q_LORA]
    norm_gain: torch.Tensor  # [INDEX_DIM], of the key's LayerNorm
    norm_bias: torch.Tensor
    norm_eps: float
    cos_sin: torch.Tensor  # [positions, ROPE]: cosines, then sines
    packed_scales: bool  # cache a key's scale as four UE8M0 bytes (sm_100), not as FP32


@dataclass(frozen=True)
class QueryWeights:
    qkv_a: torch.Tensor  # BF16 [Q_LORA + LATENT + ROPE, hidden]
    q_gain: torch.Tensor  # [Q_LORA]: an RMSNorm's weight
    kv_gain: torch.Tensor  # [LATENT]: an RMSNorm's weight
    eps: float
    q_b: torch.Tensor  # BF16 [HEADS x (NOPE + ROPE), Q_LORA]
    w_uk: torch.Tensor  # BF16 [HEADS, NOPE, LATENT], its last axis contiguous
    cos_sin: torch.Tensor  # [positions, ROPE]; RoPE turns adjacent pairs
    cache_scale: float  # of a plain cache
    query_scale: float | None  # with a scale, queries come out as E4M3; else as BF16
    indexer: IndexerWeights | None


@dataclass(frozen=True)
class CacheSlots:
    """Where T tokens go in a paged cache. A negative slot is padding, and writes nothing."""

    cache: torch.Tensor  # bytes [pages, PAGE, row]
    slots: torch.Tensor  # int64 [T]: page x PAGE + row


@dataclass(frozen=True)
class Queries:
    query: torch.Tensor  # [T, HEADS, LATENT + ROPE], with W_UK absorbed and RoPE applied
    index_query: torch.Tensor | None  # E4M3 [T, INDEX_HEADS, INDEX_DIM]
    index_weights: torch.Tensor | None  # FP32 [T, INDEX_HEADS], times that query's scales
