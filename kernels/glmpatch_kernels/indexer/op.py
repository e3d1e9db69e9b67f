"""The indexer in two launches: scores, then selection."""

import bisect
from typing import Any

import torch
import triton

from glmpatch_kernels.arguments import require_tensor
from glmpatch_kernels.indexer import _score, _select, _workspace
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.indexer.layout import DIM, GROUP, HEADS, PAGE, IndexKeys
from glmpatch_kernels.launching import launch, target_arch

MAX_ALLOCATED = 2**28
"""In bytes, for a workspace that is not lent."""
_SELECT_WARPS = 16
_FEW_ROWS = 2 * GROUP


def longest_context(selected: int) -> int:
    """The longest that is tested: 1,048,576 for the top 2,048."""
    return 512 * selected


def workspace_bytes(tokens: int, longest: int, selected: int, config: IndexerConfig) -> int:
    """To serve these at once. Little is written but 4 bytes a key of the real contexts."""
    rows = tokens * _workspace.row_words(longest, _workspace.most_minima(selected, config.minima))
    return 4 * (rows + (tokens + 2 * config.select_blocks) * 4 * selected)


def _select_grid(tokens: int, config: IndexerConfig) -> tuple[int, ...]:
    """Each block has a shortlist. A second group's rows get as many blocks as the first's."""
    if tokens > _FEW_ROWS:
        return (config.select_blocks + tokens,)
    each = config.select_blocks // min(tokens, GROUP)
    return tokens, max(1, min(each, _workspace.MOST_SLICES.value))


def tokens_in(groups: range, tokens: int) -> int:
    """Of a step's last group, some may be missing."""
    if groups and not 0 <= groups[0] <= groups[-1] < triton.cdiv(tokens, GROUP):
        raise ValueError(f"{tokens} tokens do not have the groups {groups}")
    return len(groups) and GROUP * len(groups) - max(GROUP * (groups[-1] + 1) - tokens, 0)


def select(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    out: torch.Tensor,
    config: IndexerConfig,
    workspace: torch.Tensor | None = None,
    groups: range | None = None,
) -> None:
    """Fill int32 out [T, K] with each token's best K positions, ascending, and then with -1.

    A key's score is its scale x the sum over heads of weight x relu(query . key), for E4M3 `query`
    [T, 32, 128] and FP32 `weights` [T, 32]. The result is the first K of a stable descending sort.
    Safe to capture in a CUDA graph. `workspace` lends bytes of any content. With fewer than
    `workspace_bytes`, the tokens take turns in it.

    Without `keys.requests` it reads the lengths and the page table early, so the previous kernel
    must not write them. With `groups`, only those groups of GROUP tokens are served, and `out` has
    only their rows.
    """
    tokens, selected = len(query), out.shape[1]
    groups = range(triton.cdiv(tokens, GROUP)) if groups is None else groups
    served = tokens_in(groups, tokens)
    for name, tensor, dtype, shape in (
        ("query", query, torch.float8_e4m3fn, (tokens, HEADS, DIM)),
        ("weights", weights, torch.float32, (tokens, HEADS)),
        ("lengths", keys.lengths, torch.int32, (tokens,)),
        ("out", out, torch.int32, (served, triton.next_power_of_2(selected))),
    ):
        require_tensor(name, tensor, dtype, shape)
    if keys.longest > longest_context(selected):
        raise ValueError(f"a context of {keys.longest} is over {longest_context(selected)}")
    if keys.requests is not None:
        require_tensor("requests", keys.requests, torch.int32, (tokens,))
    if not served:
        return

    def size(count: int) -> int:
        return workspace_bytes(min(GROUP * count, served), keys.longest, selected, config)

    if workspace is None:
        workspace = out.new_empty(min(size(len(groups)), MAX_ALLOCATED), dtype=torch.uint8)
    require_tensor("workspace", workspace, torch.uint8, (len(workspace),))
    at_once = bisect.bisect(range(1, len(groups) + 1), len(workspace), key=size)
    if not at_once or workspace.data_ptr() % 16:
        raise ValueError(f"workspace must have {size(1)} bytes, and start at a multiple of 16")
    for turn, rows in enumerate(out.split(GROUP * at_once)):
        _select_some(query, weights, keys, rows, config, workspace, groups[turn * at_once :])


def _select_some(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    out: torch.Tensor,
    config: IndexerConfig,
    workspace: torch.Tensor,
    groups: range,
) -> None:
    """The first tokens of these groups, as many as `out` has rows."""
    tokens, (served, selected) = len(query), out.shape
    longest = min(keys.longest, PAGE * keys.page_table.shape[1])
    minima = _workspace.most_minima(selected, config.minima)
    shared: dict[str, Any] = {
        "lengths": keys.lengths,
        "workspace": workspace,
        "tokens": served,
        "longest": longest,
        "row_stride": _workspace.row_words(longest, minima),
        "SELECTED": selected,
        "MINIMA": minima,
    }
    which = {"first_group": groups.start, "group_step": groups.step}
    in_tensor_memory = target_arch() >= 100  # the MMA's sums
    span = PAGE * (2 if in_tensor_memory else 1)
    scoring: dict[str, Any] = {
        "page_stride": keys.cache.stride(0),
        "SPAN": span,
        "PACKED_SCALES": keys.packed_scales,
        "RUN": HEADS if in_tensor_memory else 2,
        "warps": 8 if in_tensor_memory else 4,
    }
    each, first = tokens // len(keys.page_table), GROUP * groups.start
    if keys.requests is None and served <= min(GROUP, each - first % each):
        launch(
            _score.score_lone,
            (minima // span,),
            *(query, weights, keys.cache, keys.page_table[first // each]),
            **shared,
            **scoring,
            group=groups.start,
            STAGES=config.lone_stages,
            maxnreg=128 if span == PAGE else None,  # Two then leave room for one that selects.
        )
    else:
        shares_keys = keys.requests is not None or each > 1
        registers = 168 if shares_keys else 80  # Three then share an SM, or six.
        launch(
            _score.score,
            (config.blocks if shares_keys else config.single_blocks,),
            *(query, weights, keys.cache, keys.page_table, keys.requests),
            **shared,
            **which,
            **scoring,
            table_stride=keys.page_table.stride(0),
            tokens_per_request=each,
            SIZE=GROUP if shares_keys else 1,
            STAGES=config.stages,
            maxnreg=registers if span == PAGE else None,
        )
    launch(
        _select.select,
        _select_grid(served, config),
        **shared,
        **which,
        out=out,
        FEW=served <= _FEW_ROWS,
        WARPS=_SELECT_WARPS,
        maxnreg=1024 // _SELECT_WARPS,  # Two blocks then share an SM.
        warps=_SELECT_WARPS,
    )
