from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.projection import cases, op, reference
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.sparse_mla import cases as mla_cases
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import LATENT, PLAIN_ROW, SCALED_ROW, SelectedKeys
from glmpatch_kernels.sparse_mla.op import attend
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only
from support.projection_steps import step

pytestmark = MARKS
CONFIG = GemmConfig() if ON_GPU else GemmConfig(rows=128, warps=16)


@pytest.mark.parametrize(
    ("tokens", "row", "indexer"),
    [(1, SCALED_ROW, False), (3, SCALED_ROW, True), (17, PLAIN_ROW, True)],
)
def test_queries_and_caches_match_fp32(tokens, row, indexer):
    arguments = step(tokens, row, indexer)
    selection = torch.zeros(tokens + 1, 2048, dtype=torch.int32, device=DEVICE)
    config = replace(CONFIG, blocks=132 if ON_GPU else 17) if tokens == 3 else CONFIG
    queries = op.prepare_attention(*arguments, selection, config)
    assert reference.error(*arguments, queries) < TOLERANCE
    # A layer without an indexer must leave an earlier layer's selection alone.
    assert selection[:-1].unique().tolist() == [-1 if indexer else 0]
    assert not selection[-1].any()


def test_padding_writes_nothing_and_spoils_nothing():
    x, positions, weights, kv, index = step(2, SCALED_ROW, True)
    x[1], kv.slots[1], index.slots[1] = torch.nan, -1, -1
    selection = torch.zeros(2, 2048, dtype=torch.int32, device=DEVICE)
    queries = op.prepare_attention(x, positions, weights, kv, index, selection, CONFIG)
    real = replace(queries, **{name: tensor[:1] for name, tensor in vars(queries).items()})
    slots = [replace(each, slots=each.slots[:1]) for each in (kv, index)]
    assert reference.error(x[:1], positions[:1], weights, *slots, real) < TOLERANCE
    for each in (kv, index):
        assert (each.cache._base != 0x7F).sum() <= each.cache.shape[2]


@gpu_only
def test_attention_that_gathers_early_finds_the_steps_own_keys():
    x, positions, weights, kv, _ = step(4, SCALED_ROW, False)
    selection = torch.full((4, 2048), -1, dtype=torch.int32, device=DEVICE)
    selection[:, :4] = kv.slots
    table = torch.arange(len(kv.cache), dtype=torch.int32, device=DEVICE)[None]
    keys = SelectedKeys(kv.cache, table, table.new_zeros(4), selection)
    w_uv, config = mla_cases.random_w_uv(DEVICE), SparseMlaConfig(tiles=1, stages=1)

    def layer(early=True):
        query = op.prepare_attention(x, positions, weights, kv, None, selection, CONFIG).query
        parts, out = (query[..., :LATENT], query[..., LATENT:]), x.new_empty(4, 2048)
        attend(*parts, keys, w_uv, 1 / 16, out, config, keys_are_early=early)
        return out

    expected, (graph, out) = layer(early=False), captured(layer)
    for _ in range(200):
        kv.cache.fill_(0x7F)
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 16), (9, 16), (32, 32)])
def test_linear_matches_fp32(tokens, rows):
    x, weight = cases.random_matrix(tokens, 2048, DEVICE), cases.random_matrix(96, 2048, DEVICE)
    out = op.linear(x, weight, GemmConfig(rows=rows, warps=4))
    assert worst_row_error(out, x.float() @ weight.float().T) < TOLERANCE


@pytest.mark.parametrize(("tokens", "warps", "depth"), [(1, 8, 4), (9, 4, 3), (32, 8, 9)])
def test_staged_linear_matches_fp32(tokens, warps, depth):
    """Seven parts among three blocks: two of them have nothing to do in the last turn."""
    x, weight = cases.random_matrix(tokens, 2048, DEVICE), cases.random_matrix(112, 2048, DEVICE)
    out = op.linear(x, weight, GemmConfig(warps=warps, depth=depth, blocks=3))
    assert worst_row_error(out, x.float() @ weight.float().T) < TOLERANCE


def test_a_weight_that_does_not_fit_is_named():
    x, weight = cases.random_matrix(1, 2048, DEVICE), cases.random_matrix(24, 2048, DEVICE)
    with pytest.raises(ValueError, match="a multiple of 16"):
        op.linear(x, weight, GemmConfig())


def test_outputs_and_workspaces_start_as_nan():
    x = torch.zeros(1, device=DEVICE)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float32):
        assert x.new_empty(4, dtype=dtype).float().isnan().all()
