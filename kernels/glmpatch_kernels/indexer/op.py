"""The indexer in two launches: scores, then selection."""

import torch
import triton

from glmpatch_kernels.checking import require_tensor
from glmpatch_kernels.indexer import _select
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.indexer.layout import DIM, HEADS, PAGE, IndexKeys
from glmpatch_kernels.launching import launch


def longest_context(selected: int) -> int:
    """What two levels of groups reach: 1,048,576 for the top 2,048."""
    return 512 * selected


def select(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    out: torch.Tensor,
    config: IndexerConfig,
) -> None:
    """Fill int32 out [T, K] with each token's best K positions, ascending, and then with -1.

    A key's score is its scale x the sum over heads of weight x relu(query . key), for E4M3 `query`
    [T, 32, 128] and FP32 `weights` [T, 32]. The result is the first K of a stable descending sort.
    Safe to capture in a CUDA graph.
    """
    tokens, selected = out.shape
    for name, tensor, dtype, shape in (
        ("query", query, torch.float8_e4m3fn, (tokens, HEADS, DIM)),
        ("weights", weights, torch.float32, (tokens, HEADS)),
        ("lengths", keys.lengths, torch.int32, (tokens,)),
        ("out", out, torch.int32, (tokens, triton.next_power_of_2(selected))),
    ):
        require_tensor(name, tensor, dtype, shape)
    if keys.longest > longest_context(selected):
        raise ValueError(f"a context of {keys.longest} is over {longest_context(selected)}")
    # A multiple of 16 gives whole vectors at every level, and Triton only one case to compile.
    pages = triton.cdiv(max(keys.longest, 1), 16 * PAGE) * 16
    ranks = out.new_empty(tokens, pages * 80)
    launch(
        _select.score,
        (min(pages, max(1, config.blocks // tokens)), tokens),
        *(query, weights, keys.cache, keys.page_table, keys.lengths, ranks, keys.cache.stride(0)),
        *(pages, keys.page_table.stride(0), tokens // len(keys.page_table)),
        SELECTED=selected,
        PACKED_SCALES=keys.packed_scales,
        STAGES=config.stages,
        warps=4,
    )
    launch(
        _select.select,
        (tokens,),
        *(keys.lengths, ranks, out, pages),
        SELECTED=selected,
        WARPS=config.select_warps,
        warps=config.select_warps,
    )
