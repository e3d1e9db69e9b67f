"""The ops that work in and around attention, on vLLM's own attention layer."""

import contextlib
import inspect
import itertools
from dataclasses import asdict, replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import rms_norm

from support.split_steps import fp32_selection
from support.vllm_layers import HIDDEN, rank, receipt

# isort: split
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v32 import attention as vllm_attention
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope
from vllm.models.deepseek_v32.nvidia.ops import fused_q_cutedsl
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as vllm_indexer
from vllm.v1.attention.ops.shardq import build_shardq_split
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.workspace import current_workspace_manager

from glmpatch.ops import OPS
from glmpatch.ops.adoption import Slot
from glmpatch.ops.choices import Choices
from glmpatch.ops.fused_q.trial import FusedQTrial
from glmpatch.ops.o_proj.trial import OutputTrial
from glmpatch.ops.projections import adapter as projections
from glmpatch.ops.prompt_graph import adapter as prompt_graph
from glmpatch.ops.prompt_graph import graphs
from glmpatch.ops.sparse_mla import adapter as sparse_mla
from glmpatch.patching import bypassed
from glmpatch.plan import Row
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.fused_q.config import FusedQConfig
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import op as index_op
from glmpatch_kernels.indexer import reference as index_reference
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.projection import op as projection_op
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.projection.layout import CacheSlots
from glmpatch_kernels.projection.reference import read_index_keys
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.sparse_mla import op as mla_op
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import PAGE
from glmpatch_kernels.sparse_mla.reference import decode_rows

# The interpreter's time goes with the number of blocks.
CONFIGS = {
    "projections": GemmConfig(rows=32),
    "sparse_mla": SparseMlaConfig(merge_rows=128),
    "o_proj": GemmConfig(rows=32),
}
CHIPS = {"sm_90": (9, "fp8_ds_mla", 656), "sm_100": (10, "fp8", 576)}
WITH_INDEXER, WITHOUT_INDEXER = 2, 3
TOKENS, PAGES = 2, 6
# Two roundings of nearly the same values to E4M3 differ in a few of them.
FP8_CLOSE = 0.02


class Reached(Exception):
    """Ends a forward pass where the rest would need a GPU."""


@pytest.fixture(autouse=True)
def triton_for_stocks_query(monkeypatch):
    """On sm_100 vLLM prefers a CuTe kernel, which has no interpreter, to its Triton twin."""
    monkeypatch.setattr(fused_q_cutedsl, "is_fused_q_cutedsl_supported", lambda *_, **__: False)


class Attention:
    """A loaded layer, and a decode step of two requests."""

    def __init__(self, rank, index, row=656):
        self.rank, self.row = rank, row
        selection = torch.full((TOKENS, rank.hf_config.index_topk), -1, dtype=torch.int32)
        prefix = f"model.layers.{index}.self_attn"
        self.layer = vllm_attention.DeepseekV32Attention(
            rank.config, rank.hf_config, prefix, selection
        )
        rank.finish_loading(rank.fill(self.layer, "self_attn"))
        torch.manual_seed(0)
        self.x, self.positions = torch.randn(TOKENS, HIDDEN), torch.tensor([150, 70])
        self.table = torch.tensor([[4, 1, 3], [5, 2, 0]], dtype=torch.int32)
        self.slots = self.table[[0, 1], self.positions // PAGE] * PAGE + self.positions % PAGE
        self.empty_caches()

    def empty_caches(self):
        """Pages lie apart, as when layers share an allocation."""
        holders = [(self.layer, self.row)]
        holders += [(self.layer.indexer.k_cache, 132)] if self.layer.indexer else []
        for holder, row in holders:
            holder.kv_cache = torch.zeros(PAGES, 2, PAGE, row, dtype=torch.uint8)[:, 1]

    def metadata(self):
        return self.layer.attn_backend.get_builder_cls().metadata_cls(
            num_reqs=TOKENS,
            max_query_len=1,
            max_seq_len=151,
            num_actual_tokens=TOKENS,
            query_start_loc=torch.arange(TOKENS + 1),
            slot_mapping=self.slots,
            block_table=self.table,
            req_id_per_token=torch.arange(TOKENS, dtype=torch.int32),
        )

    def step(self, mode=CUDAGraphMode.NONE):
        names = self.rank.config.compilation_config.static_forward_context
        return set_forward_context(
            dict.fromkeys(names, self.metadata()),
            self.rank.config,
            TOKENS,
            cudagraph_runtime_mode=mode,
            slot_mapping=dict.fromkeys(names, self.slots),
        )

    def handed_to_attention(self, mode=CUDAGraphMode.NONE):
        """Runs the layer up to its attention, and returns what it made, decoded to FP32."""
        layer, seen = self.layer, []

        def stop(*tensors):
            seen.extend(tensors)
            raise Reached

        self.empty_caches()
        layer.topk_indices_buffer.fill_(7)
        layer._sparse_indexer_and_attn = stop
        with self.step(mode), contextlib.suppress(Reached):
            layer(self.positions, self.x)
        del layer._sparse_indexer_and_attn
        _, _, _, _, index_query, _, shares, _, _, latent, query, _ = seen
        found = {
            "query": query if layer._fp8_query else torch.cat((latent, query), dim=2),
            "key": self.cached_keys()[self.slots],
            "selection": layer.topk_indices_buffer.clone(),
        }
        if layer.indexer and not layer.skip_topk:
            cache = CacheSlots(layer.indexer.k_cache.kv_cache, self.slots)
            found["index_key"] = read_index_keys(cache, packed_scales=self.row == 576)
            found["index_query"] = index_query.float() * shares[..., None]
        return {name: tensor.float() for name, tensor in found.items()}

    def cache_with_stocks_kernel(self, slots):
        layer, count = self.layer, len(slots)
        q, latent, rope = torch.randn(count, 2048 + 512 + 64).split([2048, 512, 64], dim=1)
        fused_norm_rope(
            *(slots, q, layer.q_a_layernorm.weight, 1e-5, latent, layer.kv_a_layernorm.weight),
            *(1e-5, rope, layer.rotary_emb.cos_sin_cache, None, None, None, 0.0, None),
            layer.topk_indices_buffer,
            slot_mapping=slots,
            mla_kv_cache=layer.kv_cache,
            mla_kv_cache_dtype=layer.kv_cache_dtype,
            mla_k_scale=layer._k_scale,
            has_indexer=False,
        )

    def cached_keys(self):
        return decode_rows(self.layer.kv_cache.flatten(0, 1), self.layer._k_scale_float)


def plan_for(r, cache_format, *ops):
    for op in ops:
        r.plan(op, {TOKENS: CONFIGS[op]}, cache_format)


@pytest.mark.parametrize("chip", CHIPS)
def test_projections_hand_over_and_cache_what_stock_does(tmp_path, monkeypatch, chip):
    major, cache_format, row = CHIPS[chip]
    # The other cases run the start-up check, which takes as long as all of this one.
    monkeypatch.setattr(projections, "_check", lambda *_: None)
    with rank(tmp_path, major=major) as r:
        plan_for(r, cache_format, "projections")
        attention = Attention(r, WITH_INDEXER, row)
        assert attention.layer._fp8_query == (major == 10)
        for skip_topk in (False, True):  # the latter as in a draft's later steps
            attention.layer.skip_topk = skip_topk
            ours = attention.handed_to_attention()
            stock = attention.handed_to_attention(CUDAGraphMode.PIECEWISE)
            assert receipt("projections")["launches"] == {"prepare_attention": 1 + skip_topk}
            assert ours.keys() == stock.keys()
            assert ours.pop("selection").equal(stock["selection"])
            errors = {name: worst_row_error(ours[name], stock[name]) for name in ours}
            assert all(error < FP8_CLOSE for error in errors.values()), errors


@pytest.mark.parametrize("chip", CHIPS)
def test_fused_q_hands_over_what_stock_does_and_passes_its_trial(tmp_path, chip):
    major, cache_format, row = CHIPS[chip]
    with rank(tmp_path, major=major) as r:
        r.plan("fused_q", {TOKENS: FusedQConfig()}, cache_format)
        attention = Attention(r, WITH_INDEXER, row)
        for skip_topk in (False, True):
            attention.layer.skip_topk = skip_topk
            ours = attention.handed_to_attention()
            with bypassed(["fused_q"]):
                stock = attention.handed_to_attention()
            assert receipt("fused_q")["launches"] == {"rotate": 1 + skip_topk}
            errors = {name: worst_row_error(ours[name], stock[name]) for name in stock}
            assert all(error < FP8_CLOSE for error in errors.values()), errors
        trial = FusedQTrial(SimpleNamespace(attention=[attention.layer]), compiler=None)
        assert max(trial.error(1, each) for each in (asdict(FusedQConfig()), None)) <= TOLERANCE


def expected_output(attention):
    """Plain FP32 attention with unabsorbed heads, over the keys as they are cached."""
    layer, x = attention.layer, attention.x.float()
    w = {name: weight.data.float() for name, weight in layer.named_parameters()}
    q = rms_norm(x @ w["fused_qkv_a_proj.weight"][:2048].T, [2048], w["q_a_layernorm.weight"], 1e-5)
    q = (q @ w["q_b_proj.weight"].T).unflatten(1, (8, 256))
    cos, sin = layer.rotary_emb.cos_sin_cache[attention.positions, None].float().chunk(2, dim=2)
    even, odd = q[..., 192::2].clone(), q[..., 193::2].clone()
    q[..., 192::2], q[..., 193::2] = even * cos - odd * sin, odd * cos + even * sin
    heads = []
    for token, chosen in enumerate(layer.topk_indices_buffer):
        chosen = chosen[chosen >= 0]
        slots = attention.table[token, chosen // PAGE] * PAGE + chosen % PAGE
        latent, rope = attention.cached_keys()[slots].split([512, 64], dim=1)
        k, v = (latent @ w["kv_b_proj.weight"].T).unflatten(1, (8, -1)).split([192, 256], dim=2)
        k = torch.cat((k, rope[:, None].expand(-1, 8, -1)), dim=2)
        shares = (torch.einsum("hd,khd->hk", q[token], k) / 16).softmax(dim=1)
        heads.append(torch.einsum("hk,khv->hv", shares, v).flatten())
    return torch.stack(heads) @ w["o_proj.weight"].T


@pytest.mark.parametrize(
    ("index", "reuses", "expected"),
    [(WITHOUT_INDEXER, True, True), (WITH_INDEXER, True, True), (WITH_INDEXER, False, False)],
)
def test_keys_are_gathered_early_only_if_nothing_selects(
    tmp_path, monkeypatch, index, reuses, expected
):
    """A split step selects first, and then passes the layer on as one that reuses positions."""
    seen = []
    monkeypatch.setattr(projections, "_check", lambda *_: None)
    with rank(tmp_path) as r:
        plan_for(r, "fp8_ds_mla", "projections", "sparse_mla")
        attention = Attention(r, index)
        layer, inner = attention.layer, attention.layer._sparse_indexer_and_attn

        def already_selected(*tensors):
            layer.skip_topk = True
            inner(*tensors)

        layer.skip_topk, layer._sparse_indexer_and_attn = reuses, already_selected
        monkeypatch.setattr(mla_op, "attend", lambda *_, **options: seen.append(options))
        with attention.step():
            layer(attention.positions, attention.x)
    assert seen == [{"keys_are_early": expected}]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_whole_layer_matches_fp32(tmp_path, chip):
    major, cache_format, row = CHIPS[chip]
    with rank(tmp_path, major=major) as r:
        plan_for(r, cache_format, *CONFIGS)
        attention = Attention(r, WITHOUT_INDEXER, row)
        layer = attention.layer
        assert not any(receipt(patch)["declined"] for patch in CONFIGS)
        attention.cache_with_stocks_kernel(torch.arange(0, PAGES * PAGE, 8))
        for token, position in enumerate(attention.positions.tolist()):
            chosen = torch.tensor([position, *range(0, position, 8)])
            layer.topk_indices_buffer[token, : len(chosen)] = chosen
        with attention.step():
            out = layer(attention.positions, attention.x)
        assert all(sum(receipt(patch)["launches"].values()) == 1 for patch in CONFIGS)
        # On sm_100 vLLM's interface to attention is an FP8 query.
        limit = 0.04 if layer._fp8_query else TOLERANCE
        assert worst_row_error(out, expected_output(attention)) <= limit


@pytest.mark.parametrize("settings", [{"enable_expert_parallel": True}, {"kv_offloading_size": 1}])
def test_a_deployment_finds_the_plan_of_a_plain_server(tmp_path, monkeypatch, settings):
    for adapter in (projections, sparse_mla, prompt_graph):
        monkeypatch.setattr(adapter, "_check", lambda *_: None)
    configs, model = CONFIGS | {"prompt_graph": PromptConfig()}, {"index_topk": 2048}
    with rank(tmp_path, model=model) as r:
        for op, config in configs.items():
            r.plan(op, {TOKENS: config}, "fp8_ds_mla")
    with rank(tmp_path, model=model, **settings) as r:
        Attention(r, WITH_INDEXER)
        assert {op: receipt(op)["declined"] for op in configs} == {op: [] for op in configs}
        assert all(receipt(op)["chosen"] for op in configs)


def test_a_wrong_kernel_leaves_only_its_own_patch_stock(tmp_path, monkeypatch):
    monkeypatch.setattr(projection_op, "linear", lambda x, weight, config: x @ weight.T * 1.02)
    with rank(tmp_path) as r:
        plan_for(r, "fp8_ds_mla", "sparse_mla", "o_proj")
        layer = Attention(r, WITHOUT_INDEXER).layer
        assert "differs from FP32 by 0.02" in receipt("o_proj")["declined"][0]
        assert "no plan covers projections" in receipt("projections")["declined"][0]
        assert receipt("sparse_mla")["chosen"] and not receipt("o_proj")["chosen"]
        layer.o_proj(torch.ones(1, 2048))
        assert not receipt("o_proj")["launches"]
        # vLLM's profiling run has no metadata, and stock reserves its memory in it.
        with set_forward_context(None, r.config, TOKENS):
            assert not layer(torch.arange(TOKENS), torch.ones(TOKENS, HIDDEN)).any()
        assert not receipt("sparse_mla")["launches"]


def sizes(op):
    return [tuple(each.values()) for each in receipt(op)["notes"]["sizes"]]


def test_the_receipt_says_which_sizes_are_ours_and_why_the_others_are_not(tmp_path):
    with rank(tmp_path) as r:
        ours = CONFIGS["o_proj"]
        r.plan("o_proj", {1: ours, 2: ours, 8: None, 16: ours})
        Attention(r, WITHOUT_INDEXER)
    beyond = (33, None, "its kernels take at most 32 tokens")
    assert sizes("o_proj") == [(1, 2, None), (3, 8, "slower"), (9, 32, None), beyond]


def test_a_size_that_is_left_to_stock_without_a_reason_is_not_claimed(tmp_path):
    with rank(tmp_path):
        Choices("o_proj", dict, [Row(8, None), Row(16, {"warps": 4})]).announce()
    assert sizes("o_proj") == [(1, 8, "no reason is recorded"), (9, None, None)]


def test_a_superseded_op_is_not_claimed_where_the_other_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(OPS, "o_proj", replace(OPS["o_proj"], supersedes=("sparse_mla",)))
    with rank(tmp_path) as r:
        plan_for(r, "fp8_ds_mla", "sparse_mla", "o_proj")
        Attention(r, WITHOUT_INDEXER)
    assert sizes("sparse_mla")[:2] == [(1, 32, "o_proj does its work"), (33, 1023, None)]
    assert receipt("o_proj")["chosen"] and not receipt("sparse_mla")["chosen"]


def test_an_op_that_is_superseded_at_every_size_need_not_launch(tmp_path):
    whole, split = "split", "direct_split"
    with rank(tmp_path):
        both = [Choices(op, dict, [Row(1, {"warps": 4})]) for op in (whole, split)]
        for choices in both:
            choices.announce()
    assert sizes(whole) == [(1, None, f"{split} does its work")]
    assert receipt(split)["chosen"] and not receipt(whole)["chosen"]


def test_a_trial_goes_through_the_adapter_and_meets_its_faults(tmp_path, monkeypatch):
    config = asdict(CONFIGS["o_proj"])
    with rank(tmp_path) as r:
        layer = Attention(r, WITHOUT_INDEXER).layer
        trial = OutputTrial(SimpleNamespace(attention=[layer]), compiler=None)
        assert trial.error(1, config) <= TOLERANCE
        assert trial.error(1, None) <= TOLERANCE
        assert receipt("o_proj")["launches"] == {"linear": 1}
        monkeypatch.setattr(Choices, "__getitem__", lambda *_: None)
        with pytest.raises(RuntimeError, match="left the step to stock"):
            trial.error(1, config)


def test_the_indexer_gets_the_arguments_that_stock_gives_it(tmp_path, monkeypatch):
    signature, calls = inspect.signature(vllm_attention.sparse_attn_indexer), []

    def record(*args, **kwargs):
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        calls.append({k: id(v) if torch.is_tensor(v) else v for k, v in bound.arguments.items()})
        raise Reached

    monkeypatch.setattr(vllm_attention, "sparse_attn_indexer", record)
    with rank(tmp_path) as r:
        layer = Attention(r, WITH_INDEXER).layer
        q_c, query, shares, out = (torch.zeros(1) for _ in range(4))
        with pytest.raises(Reached):
            sparse_mla.select_keys(layer, q_c, query, shares)
        with set_forward_context(None, r.config, TOKENS), pytest.raises(Reached):
            layer._sparse_indexer_and_attn(
                None, q_c, None, None, query, None, shares, *[None] * 4, out
            )
    ours, stock = calls
    assert ours == stock


def test_the_indexer_selects_for_a_request_with_a_draft(tmp_path, monkeypatch):
    model = {"index_topk": 2048, "max_position_embeddings": 4096}
    with rank(tmp_path, model=model, max_model_len=4096) as r:
        r.plan("indexer", {TOKENS: IndexerConfig(blocks=2, single_blocks=2, select_blocks=1)})
        with monkeypatch.context() as start_up:  # its check would take the interpreter minutes
            start_up.setattr(index_op, "select", fp32_selection)
            layer = Attention(r, WITH_INDEXER).layer
        assert receipt("indexer")["chosen"]
        lengths = torch.tensor([[2199, 2200]], dtype=torch.int32)
        keys = replace(index_cases.random_keys([2200], False, "cpu"), lengths=lengths[0])
        query, shares = index_cases.random_query(TOKENS, "cpu")
        layer.indexer.k_cache.kv_cache = keys.cache
        decode = vllm_indexer.DeepSeekV32IndexerDecodeMetadata(
            block_table=keys.page_table,
            seq_lens=lengths,
            decode_lens=torch.tensor([TOKENS]),
            requires_padding=False,
            schedule_metadata=None,
        )
        metadata = vllm_indexer.DeepseekV32IndexerMetadata(
            seq_lens=lengths[:, -1],
            max_seq_len=2200,
            slot_mapping=None,
            num_decodes=1,
            num_decode_tokens=TOKENS,
            num_prefills=0,
            num_prefill_tokens=0,
            decode=decode,
        )
        reserved = ((layer.indexer.max_total_seq_len * 132,), torch.uint8)  # as in vLLM's profiling
        (prefill_buffer,) = current_workspace_manager().get_simultaneous(reserved)
        prefill_buffer.zero_()
        current_workspace_manager().lock()
        with set_forward_context({layer.indexer.k_cache.prefix: metadata}, r.config, TOKENS):
            sparse_mla.select_keys(layer, shares, query, shares.float())
        assert receipt("indexer")["launches"] == {"select": 1}
        # The scores went into vLLM's buffer, and took room only for the real contexts.
        assert 2 * 2199 <= prefill_buffer.view(torch.int32).count_nonzero() <= 2 * 2305
        found = layer.topk_indices_buffer
        assert index_reference.error(query, shares.float(), keys, found) <= TOLERANCE


@pytest.fixture
def prompt_graphs(tmp_path, monkeypatch):
    """For an attention config: a layer, a runner's parts, and graphs that are not captured."""
    monkeypatch.setattr(prompt_graph, "_check", lambda *_: None)  # minutes in the interpreter
    monkeypatch.setattr(torch.cpu, "graph_pool_handle", lambda: None, raising=False)

    @contextlib.contextmanager
    def built(*other_ops, **attention_config):
        options = {"max_model_len": 4096, "max_num_seqs": 4, "max_num_batched_tokens": 2048}
        model = {"index_topk": 2048, "max_position_embeddings": 4096}
        with rank(tmp_path, model=model, attention_config=attention_config, **options) as r:
            r.plan("prompt_graph", {TOKENS: PromptConfig()}, "fp8_ds_mla")
            plan_for(r, "fp8_ds_mla", *other_ops)
            attention, manager = Attention(r, WITH_INDEXER), mock.Mock(use_breakable_cg=True)
            runner = SimpleNamespace(
                vllm_config=r.config,
                model=attention.layer,
                input_buffers=InputBuffers(1, TOKENS, "cpu"),
                block_tables=SimpleNamespace(block_sizes=[PAGE]),
                cudagraph_manager=manager,
                attn_groups=[],
                speculator=None,
                decode_query_len=1,
            )
            both = graphs._Graphs(runner)
            both.models[manager].sizes[False].update({TOKENS, 2048})
            yield attention, runner, both

    return built


@pytest.mark.parametrize("force_mqa", [False, True])
def test_a_short_prompt_reads_its_keys_where_stock_does(prompt_graphs, monkeypatch, force_mqa):
    monkeypatch.setattr(index_op, "select", fp32_selection)
    with prompt_graphs(sparse_mla_force_mqa=force_mqa) as (attention, runner, both):
        attention.positions, attention.table = torch.arange(TOKENS), attention.table[[0, 0]]
        attention.slots = attention.table[0, 0] * PAGE + attention.positions
        runner.input_buffers.query_start_loc[1] = runner.input_buffers.seq_lens[0] = TOKENS
        with attention.step():
            inputs = {"positions": attention.positions, "hidden_states": attention.x}
            out = both.models[runner.cudagraph_manager].runs[False](PromptConfig(), None, **inputs)
        from_cache = (attention.layer.topk_indices_buffer >= 0).sum(1).tolist()
        assert from_cache == ([1, 2] if force_mqa else [0, 0])
        if force_mqa:
            assert worst_row_error(out, expected_output(attention)) <= TOLERANCE


@pytest.mark.parametrize(("last", "other_ops"), [(0, []), (1, []), (1, ["projections"])])
def test_a_drafts_last_row_gets_what_it_gets_among_all(prompt_graphs, monkeypatch, last, other_ops):
    monkeypatch.setattr(index_op, "select", fp32_selection)
    monkeypatch.setattr(projections, "_check", lambda *_: None)
    with prompt_graphs(*other_ops) as (attention, _, _), attention.step():
        layer, attention.table[:] = attention.layer, attention.table[0].clone()
        attention.cache_with_stocks_kernel(torch.arange(PAGES * PAGE))
        token = prompt_graph.last_rows.set(torch.tensor([last, 0]))  # The second seat is unused.
        out = layer(attention.positions, attention.x)
        prompt_graph.last_rows.reset(token)
        selection = layer.topk_indices_buffer[last]
        assert selection[selection >= 0].tolist() == [*range(attention.positions[last] + 1)]
        assert worst_row_error(out[[last]], expected_output(attention)[[last]]) <= TOLERANCE
        assert not out[1 - last].any()


@pytest.mark.parametrize("threshold", [256, 1024])
def test_no_graph_of_ours_serves_a_step_that_vllm_shards(prompt_graphs, threshold):
    sizes = (1, 2, threshold // 2, threshold - 1, threshold)
    requests = [(new, context) for new in sizes for context in (2048, 2049)]
    with prompt_graphs(sparse_mla_shard_q_min_tokens=threshold) as (_, runner, both):
        for step in itertools.combinations_with_replacement(requests, 2):
            new, contexts = torch.tensor(sorted(step), dtype=torch.int32).T
            starts = torch.nn.functional.pad(new.cumsum(0), (1, 0))
            metadata = CommonAttentionMetadata(
                *(starts, starts, contexts, len(new), int(new.sum()), int(new.max()), 2049),
                block_table_tensor=None,
                slot_mapping=None,
                seq_lens_cpu_upper_bound=contexts,
            )
            batch = SimpleNamespace(
                num_tokens_after_padding=2048,
                num_scheduled_tokens=new.numpy(),
                seq_lens_cpu_upper_bound=contexts,
            )
            is_sharded = bool(build_shardq_split(metadata, runner.vllm_config))
            assert (both.route(batch) is None) == is_sharded


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(1, 3000), (600, 4000)], "_WHOLE"),
        ([(1, 3000), (1000, 4000), (30, 30)], "_SPLIT"),
        ([(1, 3000), (90, 900_000)], "_SPLIT"),  # One rank would score it too slowly.
        ([(1, 3000)] * 1100 + [(30, 30)], "_WHOLE"),  # Stock would read those 30 keys in BF16.
        ([(1, 900_000), (30, 30)], "_WHOLE"),
        ([(1, 900_000)] * 90 + [(30, 30)], None),
    ],
)
def test_a_step_is_split_if_most_rows_gain_or_if_it_must_be(prompt_graphs, requests, expected):
    new, contexts = torch.tensor(requests).T
    batch = SimpleNamespace(
        num_tokens_after_padding=2048,
        num_scheduled_tokens=new.numpy(),
        seq_lens_cpu_upper_bound=contexts,
    )
    with prompt_graphs() as (_, runner, both):
        both.models[runner.cudagraph_manager].sizes[True].add(2048)
        assert both.route(batch) is (expected and getattr(graphs, expected))


@pytest.mark.parametrize(
    ("tokens", "planned", "expected"),
    [
        (TOKENS, (), {"target": [None], "draft": [None]}),
        (TOKENS, ("split", "borrowed_weights"), {"target": [None, "borrowed_weights"]}),
        (4096, ("split",), {"target": ["split"]}),
        (4097, ("split",), {"target": [], "draft": []}),
        (4097, ("split", "borrowed_weights"), {"target": ["borrowed_weights"]}),
    ],
)
def test_a_split_graph_has_one_of_the_draft_at_any_size(prompt_graphs, tokens, planned, expected):
    with prompt_graphs() as (attention, runner, _):
        rows = [Row(TOKENS, asdict(PromptConfig())), Row(8192, None)]
        prompt_graph.STATE.set(attention.layer, Choices("", PromptConfig, rows))
        for op in planned:
            Slot(op).set(attention.layer, SimpleNamespace(choices={tokens: True}))
        op, captured = graphs._splitting_op(attention.layer, tokens), {"target": [], "draft": []}
        for name, ops in captured.items():
            model = graphs._ModelGraphs(runner, attention.layer, is_draft=name == "draft")
            model.runs = [lambda _config, op, ops=ops, **_: ops.append(op)] * 2
            model.capture({"positions": range(tokens)}, op)
    assert captured == {"draft": [None]} | expected


@pytest.mark.parametrize(
    ("settings", "expected", "patches"),
    [
        ({"enable_lora": True}, "--enable-lora", CONFIGS),
        (
            {"kv_cache_dtype": "bfloat16"},
            "--kv-cache-dtype bfloat16",
            ("projections", "sparse_mla"),
        ),
        ({"model": {"num_attention_heads": 16}}, "(16, 512, 64)", ("projections", "sparse_mla")),
        ({"model": {"q_lora_rank": 1024}}, "(1024, 192)", ("projections",)),
    ],
)
def test_what_is_not_covered_stays_stock(tmp_path, settings, expected, patches):
    with rank(tmp_path, **settings) as r:
        plan_for(r, "fp8_ds_mla", *patches)
        Attention(r, WITHOUT_INDEXER)
        for patch in patches:
            assert expected in receipt(patch)["declined"][0]
            assert not receipt(patch)["chosen"]
