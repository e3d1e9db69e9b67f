"""Attention with all heads in one launch, and in a second the merge of a token's splits."""

import heapq
import math
from functools import cache

import torch
import triton

from glmpatch_kernels._splits import KEYS, Partials, Selection
from glmpatch_kernels.all_heads import _attend
from glmpatch_kernels.all_heads.config import AllHeadsConfig
from glmpatch_kernels.all_heads.layout import HEADS, MOST_TILES
from glmpatch_kernels.launching import launch
from glmpatch_kernels.sparse_mla.heads import Heads
from glmpatch_kernels.sparse_mla.layout import LATENT, ROPE, SCALED_ROW, SelectedKeys

# In the time of a tile: a block's start and end, and the merge for each block that an SM has run.
_BLOCK_COST, _MERGE_COST = 4, 1.5
_MOST_WAVES = 4  # of blocks, beyond which splitting gains nothing
_MERGED_HEADS = 4


@cache
def fastest_tiles(tokens: int, tiles: int, processors: int) -> int:
    """How many of a token's tiles a block should take. The last splits are short, and run last."""

    def duration(each: int) -> float:
        sizes, ends = (
            [min(each, tiles - first) for first in range(0, tiles, each)],
            [0] * processors,
        )
        for size in sizes:
            for _ in range(tokens):
                heapq.heapreplace(ends, ends[0] + size + _BLOCK_COST)
        return max(ends) + (len(sizes) > 1) * _MERGE_COST * len(sizes) * tokens / processors

    most = min(tiles, MOST_TILES)
    fewer = (n for n in range(most - 1, 0, -1) if tokens * tiles <= n * processors * _MOST_WAVES)
    return min((most, *fewer), key=duration)


def _processors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1


def _part(name: str, x: torch.Tensor, tokens: int, width: int) -> Heads:
    """Triton loads 16 bytes at a time only if it sees that 16 divides the start and the strides."""
    shape, aligned = (tokens, HEADS, width), math.gcd(x.data_ptr(), *x.stride()[:2]) % 16 == 0
    if (x.dtype, x.shape, x.stride(-1), aligned) != (torch.bfloat16, shape, 1, True):
        raise ValueError(
            f"{name} must be BF16 {list(shape)}, with each head contiguous and aligned, "
            f"not {x.dtype} {list(x.shape)} with strides {x.stride()} from {x.storage_offset()}"
        )
    return Heads(x, *x.stride()[:2])


def attend(
    latent: torch.Tensor,
    rope: torch.Tensor,
    keys: SelectedKeys,
    scale: float,
    config: AllHeadsConfig,
) -> torch.Tensor:
    """softmax(`scale` q K^T) V, as BF16 [T, 64, 512]. Safe to capture in a CUDA graph.

    The query's parts are BF16 [T, 64, 512] and [T, 64, 64]. Their tokens and heads may lie any
    multiple of 16 values apart. A token with no keys gets zeros.
    """
    tokens, selected = keys.positions.shape
    query = _part("latent", latent, tokens, LATENT), _part("rope", rope, tokens, ROPE)
    if keys.cache.shape[2] != SCALED_ROW:
        raise ValueError(f"the cache's rows must have {SCALED_ROW} bytes: {list(keys.cache.shape)}")
    if not (scale > 0 and 0 <= config.tiles <= MOST_TILES):
        raise ValueError(f"scale must be positive and tiles 0 to {MOST_TILES}: {scale}, {config}")
    out = latent.new_empty(tokens, HEADS, LATENT)
    if not (tokens and selected):
        return out.zero_()
    tiles = triton.cdiv(selected, KEYS.value)
    each = config.tiles or fastest_tiles(tokens, tiles, _processors(out.device))
    splits = triton.cdiv(tiles, each)
    partials = Partials(
        out=out if splits == 1 else out.new_empty(tokens, splits, HEADS, LATENT),
        lse=out.new_empty(tokens, splits, HEADS, dtype=torch.float32),
    )
    launch(
        _attend.attend_heads,
        (tokens, splits),
        *(*query, Selection(keys.positions, keys.positions.stride(0)), partials),
        cache=keys.cache,
        page_table=keys.page_table,
        requests=keys.requests,
        table_stride=keys.page_table.stride(0),
        table_width=keys.page_table.shape[1],
        page_rows=keys.cache.stride(0) // SCALED_ROW,
        selected=selected,
        span=each * KEYS.value,
        score_scale=scale * math.log2(math.e),
        warps=4,
    )
    if splits > 1:
        launch(
            _attend.merge_heads,
            (tokens, HEADS // _MERGED_HEADS),
            *(partials, out, splits),
            HEADS=_MERGED_HEADS,
            maxnreg=128,
            warps=2 * _MERGED_HEADS,
        )
    return out
