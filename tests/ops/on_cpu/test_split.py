"""`split` on two ranks, with vLLM's own layers, collectives and mapping of positions to rows."""

import itertools

import pytest
import torch

from support.split_steps import CACHES, MODEL, SELECTED, metadata_of, without_a_gpu
from support.vllm_layers import on_two_ranks, rank, receipt

# isort: split
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backends.mla.index_group import SparseMLAIndexGroupBuilder

from glmpatch.ops.indexer import adapter as indexer
from glmpatch.ops.sparse_mla import adapter as sparse_mla
from glmpatch.ops.split import adapter, deal
from glmpatch.ops.split.step import SplitConfig
from glmpatch.ops.split.trial import SplitTrial
from glmpatch.patches.start_check import adapter as start_check
from glmpatch.patches.start_check.checks import CHECKS
from glmpatch.tuning.combining import combined
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import reference as index_reference
from glmpatch_kernels.launching import compile_only
from glmpatch_kernels.sparse_mla import cases, reference
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import PAGE, SelectedKeys

# Each has a draft. The ranks own six rows and four, and only the second selects among its keys.
CONTEXTS, TOKENS = [9, 70, 2100, 130, 5], 10


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    without_a_gpu(monkeypatch)
    monkeypatch.setattr(indexer, "check", lambda *_: None)  # It would take minutes.


@pytest.mark.parametrize(
    ("major", "attention", "own", "is_sharded"),
    [
        (9, True, False, False),
        (9, False, False, False),
        (9, True, True, True),
        (10, True, False, False),
    ],
)
def test_each_rank_gets_its_heads_of_every_row(
    tmp_path, monkeypatch, major, attention, own, is_sharded
):
    cache_format, row_bytes = CACHES[major]
    dtype, q_scale = (torch.float8_e4m3fn, 1.25) if major == 10 else (torch.bfloat16, 1.0)
    monkeypatch.setattr(sparse_mla, "_check", lambda *_: None)

    def run(index, two):
        options = {"max_model_len": 4096, "max_num_batched_tokens": 128, "max_num_seqs": 5}
        with rank(tmp_path, major=major, index=index, model=MODEL, **two, **options) as r:
            config = SplitConfig(blocks=2, select_blocks=1, attention=attention, own_kernel=own)
            r.plan("split", {TOKENS: config}, cache_format)
            r.plan("sparse_mla", {TOKENS: SparseMlaConfig(32, merge_rows=128)}, cache_format)
            selection = torch.full((TOKENS, SELECTED), -1, dtype=torch.int32)
            shared = selection, None, SparseMLAIndexGroupBuilder(selection)
            layers = [
                DeepseekV32Attention(r.config, r.hf_config, f"model.layers.{n}.self_attn", *shared)
                for n in (2, 3)  # The second has no indexer.
            ]
            r.finish_loading(torch.nn.ModuleList(r.fill(each, "self_attn") for each in layers))
            torch.set_default_dtype(torch.float32)
            torch.manual_seed(0)
            keys = index_cases.ragged_keys([[n - 1, n] for n in CONTEXTS], major == 10, "cpu")
            index_query, weights = index_cases.random_query(TOKENS, "cpu")
            layers[0].indexer.k_cache.kv_cache = keys.cache
            cache = cases.random_rows(len(keys.cache) * PAGE, row_bytes, "cpu")
            cache = cache.view(-1, PAGE, row_bytes)
            expected_selection = torch.full_like(selection, -1)
            for token, row in enumerate(expected_selection):
                scores = index_reference.scores(index_query, weights, keys, token)
                row[: min(len(scores), SELECTED)] = index_reference.best(scores, SELECTED)
            selected = SelectedKeys(cache, keys.page_table, keys.requests, expected_selection, 0.75)
            of_attention, of_indexer = metadata_of(keys, is_sharded, major)
            step = {layer.layer_name: of_attention for layer in layers}
            step[layers[0].indexer.k_cache.prefix] = of_indexer
            torch.manual_seed(1 + index)
            errors = []
            with set_forward_context(step, r.config, TOKENS):
                for layer in layers:
                    layer.kv_cache, out = cache, layer.W_UV.new_empty(TOKENS, 8 * 256)
                    layer._q_scale_float, layer._k_scale_float = q_scale, selected.cache_scale
                    latent, rope = query = cases.random_query(TOKENS, dtype, "cpu")
                    layer._sparse_indexer_and_attn(
                        keys.lengths.long() - 1,
                        *[None] * 3,
                        index_query,
                        None,
                        weights,
                        None,
                        None,
                        latent,
                        torch.cat(query, 2) if major == 10 else rope,
                        out,
                    )
                    expected = reference.attend(*query, selected, layer.W_UV, layer.scale * q_scale)
                    errors.append(worst_row_error(out, expected))
            return errors, receipt("split"), receipt("sparse_mla")["launches"]

    for errors, found, whole in on_two_ranks(run):
        assert not found["declined"] and max(errors) <= TOLERANCE
        assert found["launches"] == {"select": 1} | ({"attend": 2} if attention else {})
        assert bool(whole) != attention


def receipts_after_loading(tmp_path, config):
    def run(index, two):
        options = {"max_num_batched_tokens": 128, "max_num_seqs": 2}
        with rank(tmp_path, index=index, model=MODEL, **options, **two) as r:
            r.plan("split", {TOKENS: config}, "fp8_ds_mla")
            selection = torch.empty(TOKENS, SELECTED, dtype=torch.int32)
            layer = DeepseekV32Attention(
                r.config, r.hf_config, "model.layers.2.self_attn", selection
            )
            r.finish_loading(r.fill(layer, "self_attn"))
            (check,) = (each for each in CHECKS if each.patch == "split")
            return receipt("split") | {"is_checked": start_check._is_active(check)}

    return on_two_ranks(run)


def test_it_is_checked_before_serving_though_no_graph_has_launched_it(tmp_path):
    for found in receipts_after_loading(tmp_path, SplitConfig()):
        assert found["is_checked"] and not found["launches"]


def test_rows_that_arrive_changed_leave_the_op_stock_on_both_ranks(tmp_path, monkeypatch):
    right = deal.RoundRobin.to_owners

    def one_rank_is_wrong(own, query):
        return right(own, query).roll(get_tp_group().rank_in_group, 0)

    monkeypatch.setattr(deal.RoundRobin, "to_owners", one_rank_is_wrong)
    for found in receipts_after_loading(tmp_path, SplitConfig()):
        assert "on rank 1, rows from other ranks arrived changed" in found["declined"][0]
        assert not found["chosen"] and not found["is_checked"]


@pytest.mark.parametrize(("arch", "reason"), [(90, "differs from FP32"), (100, "needs Hopper")])
def test_our_kernel_serves_only_where_it_is_right(tmp_path, monkeypatch, arch, reason):
    monkeypatch.setattr(adapter, "target_arch", lambda: arch)
    monkeypatch.setattr(
        adapter.all_heads, "attend", lambda *a: 1.02 * adapter.all_heads.expected(*a[:4])
    )
    for found in receipts_after_loading(tmp_path, SplitConfig(own_kernel=True)):
        assert reason in found["declined"][0] and not found["chosen"]


@pytest.mark.parametrize("arch", [90, 100])
def test_our_kernel_is_tried_first_and_only_on_hopper(arch):
    with compile_only(arch):
        offered = [SplitConfig(**each) for each in SplitTrial.candidates(512)]
    ways = [(True, True)] * (arch == 90) + [(True, False), (False, False)]
    assert [(each.attention, each.own_kernel) for each in offered] == ways


def test_the_search_tries_no_mix_of_its_ways_whichever_is_fastest():
    """A wrong result of such a mix would cost the op every size."""
    with compile_only(90):
        offered = SplitTrial.candidates(512)
    for times in itertools.permutations(range(len(offered))):
        assert combined(list(zip(offered, times, strict=True))) in offered
