"""The indexer in two launches: scores, then selection."""

from typing import NamedTuple

import torch
import triton

from glmpatch_kernels.arguments import require_tensor
from glmpatch_kernels.indexer import _score, _select, _workspace
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.indexer.layout import DIM, HEADS, PAGE, IndexKeys
from glmpatch_kernels.launching import launch

_MOST_STRANDS = 256  # every selecting block reads the minima of them all


def longest_context(selected: int) -> int:
    """The longest that is tested: 1,048,576 for the top 2,048."""
    return 512 * selected


class _Grid(NamedTuple):
    """For each token."""

    blocks: int
    strands: int
    slices: int
    row_words: int


def _grid(tokens: int, longest: int, selected: int, config: IndexerConfig) -> _Grid:
    pages, tile = max(triton.cdiv(longest, PAGE), 1), 2 * selected
    blocks = max(min(config.blocks // tokens, _MOST_STRANDS, pages), 1)
    strands = blocks * triton.cdiv(tile, blocks * PAGE)
    slices = min(config.select_blocks // tokens, triton.cdiv(longest, tile))
    slices = min(max(slices, 1), _workspace.MOST_SLICES.value)
    return _Grid(blocks, strands, slices, _workspace.row_words(pages, strands, slices, tile))


def workspace_bytes(tokens: int, longest: int, selected: int, config: IndexerConfig) -> int:
    """What `select` may use. It writes 4 bytes a key of the real contexts, and little else."""
    return 4 * tokens * _grid(tokens, longest, selected, config).row_words


def select(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    out: torch.Tensor,
    config: IndexerConfig,
    workspace: torch.Tensor | None = None,
) -> None:
    """Fill int32 out [T, K] with each token's best K positions, ascending, and then with -1.

    A key's score is its scale x the sum over heads of weight x relu(query . key), for E4M3 `query`
    [T, 32, 128] and FP32 `weights` [T, 32]. The result is the first K of a stable descending sort.
    Safe to capture in a CUDA graph. `workspace` lends `workspace_bytes` bytes, of any content.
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
    grid = _grid(tokens, keys.longest, selected, config)
    size = workspace_bytes(tokens, keys.longest, selected, config)
    if workspace is None:
        workspace = out.new_empty(size, dtype=torch.uint8)
    require_tensor("workspace", workspace[:size], torch.uint8, (size,))
    if workspace.data_ptr() % 16:
        raise ValueError("workspace must start at a multiple of 16 bytes")
    pages = min(triton.cdiv(keys.longest, PAGE), keys.page_table.shape[1])
    shared = {
        "lengths": keys.lengths,
        "workspace": workspace,
        "pages": pages,
        "strands": grid.strands,
        "row_stride": grid.row_words,
    }
    scoring = {
        "page_stride": keys.cache.stride(0),
        "table_stride": keys.page_table.stride(0),
        "SELECTED": selected,
        "PACKED_SCALES": keys.packed_scales,
        "STAGES": config.stages,
    }
    # Tokens come first in every grid, so that the blocks with no work are the last to start.
    if keys.requests is None:
        launch(
            _score.score,
            (tokens, grid.blocks),
            *(query, weights, keys.cache, keys.page_table),
            **shared | scoring,
            cache_pages=len(keys.cache),
            tokens_per_request=tokens // len(keys.page_table),
            warps=4,
        )
    else:
        require_tensor("requests", keys.requests, torch.int32, (tokens,))
        launch(
            _score.score_groups,
            (triton.cdiv(tokens, _score.GROUP.value), grid.blocks),
            *(query, weights, keys.cache, keys.page_table, keys.requests),
            **shared | scoring,
            tokens=tokens,
            warps=4,
        )
    launch(
        _select.select,
        (tokens, grid.slices),
        **shared,
        out=out,
        SELECTED=selected,
        WARPS=config.select_warps,
        warps=config.select_warps,
    )
