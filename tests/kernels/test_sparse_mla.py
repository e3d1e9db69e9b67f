from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.sparse_mla import cases, op, reference
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import PAGE, PLAIN_ROW, SCALED_ROW
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only

pytestmark = MARKS
SELECTED = 2048 if ON_GPU else 256
CONFIG = SparseMlaConfig(tiles=2, merge_rows=128)
FP8_NAN = 0x7F


@pytest.fixture(params=[SCALED_ROW, PLAIN_ROW])
def row(request):
    torch.manual_seed(0)
    return request.param


def keys_for(tokens, row, context=2 * SELECTED):
    return cases.random_keys(tokens, context, SELECTED, row, DEVICE)


def attend_and_check(keys, config=CONFIG, query=None, scale=1 / 16, rows=slice(None)):
    query = query or cases.random_query(len(keys.requests), torch.bfloat16, DEVICE)
    arguments = (*query, keys, cases.random_w_uv(DEVICE), scale)
    out = torch.full((len(keys.requests), 2048), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    op.attend(*arguments, out, config)
    assert worst_row_error(out[rows], reference.attend(*arguments)[rows]) < TOLERANCE
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("tiles", "stages"), [(1, 1), (3, 2)])
def test_matches_fp32(row, dtype, tiles, stages):
    config = replace(CONFIG, tiles=tiles, stages=stages)
    attend_and_check(keys_for(3, row), config, cases.random_query(3, dtype, DEVICE))


@pytest.mark.parametrize("context", [1, 65, SELECTED - 1])
def test_short_contexts(row, context):
    attend_and_check(keys_for(1, row, context))


def test_unselected_rows_may_hold_nan(row):
    keys = keys_for(1, row)
    keys.positions[0, ::3] = -1  # holes in mid-row must not be read as row 0 or row -1
    keys.positions[keys.page_table[0, keys.positions // PAGE] == 0] = -1
    used = keys.positions[keys.positions >= 0]
    place = keys.page_table[0, used // PAGE], used % PAGE
    kept = keys.cache[place]
    keys.cache.fill_(FP8_NAN)
    keys.cache[place] = kept
    attend_and_check(keys)


def test_padding_rows_come_out_zero_and_touch_no_other(row):
    keys, query = keys_for(4, row), cases.random_query(4, torch.bfloat16, DEVICE)
    keys.positions[1] = -1
    keys.page_table[2] = -1
    query[0][1:] = torch.nan
    out = attend_and_check(keys, query=query, rows=slice(1))
    assert not out[1:3].any()


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_queries_outside_the_range_of_fp16(row, size):
    query = tuple(part * size for part in cases.random_query(1, torch.bfloat16, DEVICE))
    attend_and_check(keys_for(1, row), query=query, scale=1 / 16 / size)


@pytest.mark.parametrize("size", [2.0**-24, 2.0**24])
def test_row_scales_outside_the_range_of_fp16(size):
    keys = keys_for(1, SCALED_ROW)
    keys.cache[..., 512:528].view(torch.float32).mul_(size)
    latent, rope = cases.random_query(1, torch.bfloat16, DEVICE)
    attend_and_check(keys, query=(latent / size, rope * 0))


def test_tokens_of_one_request_and_pages_far_apart(row):
    """On a GPU the last pages lie beyond 2^32 bytes."""
    keys = keys_for(2, row)
    pages = len(keys.cache)
    gap = 2**32 // (pages * PAGE * row) + 8 if ON_GPU else 3
    spread = torch.empty(pages, gap, PAGE, row, dtype=torch.uint8, device=DEVICE)
    spread[:, 1] = keys.cache
    attend_and_check(replace(keys, cache=spread[:, 1], requests=torch.ones_like(keys.requests)))


@gpu_only
def test_a_graph_follows_a_growing_context(row):
    keys, w_uv = keys_for(6, row), cases.random_w_uv(DEVICE)
    arguments = (*cases.random_query(6, torch.bfloat16, DEVICE), keys, w_uv, 1 / 16)
    out, every = w_uv.new_empty(6, 2048), keys.positions.clone()
    graph, _ = captured(lambda: op.attend(*arguments, out, CONFIG))
    for count in (1, 700, SELECTED):
        keys.positions.fill_(-1)[:, :count] = every[:, :count]
        graph.replay()
        assert worst_row_error(out, reference.attend(*arguments)) < TOLERANCE


def test_another_cache_format_is_named(row):
    keys = keys_for(1, row)
    with pytest.raises(ValueError, match="the cache must be bytes"):
        replace(keys, cache=keys.cache[..., :352])
