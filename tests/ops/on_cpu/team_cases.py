"""The ops that span ranks, on vLLM's own layers in two processes."""

import contextlib
import itertools
import logging
import math
import os
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from support.vllm_layers import HIDDEN, on_two_ranks, rank, receipt

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.models.deepseek_v32.nvidia import model as vllm_model
from vllm.v1.attention.backends.mla import indexer as vllm_indexer
from vllm.v1.attention.ops import shardq

from glmpatch.ops.adoption import from_every_rank
from glmpatch.ops.all_reduce.trial import AllReduceTrial
from glmpatch.ops.collectives import peers, watchdog
from glmpatch.ops.indexer import adapter as indexer
from glmpatch.ops.sparse_mla.adapter import select_keys
from glmpatch.ops.testbed import ranks, timing
from glmpatch.plan import stalls
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.exchange import op as exchange
from glmpatch_kernels.exchange.config import AllReduceConfig
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import reference as index_reference
from glmpatch_kernels.indexer.config import IndexerConfig

SMALL = AllReduceConfig(warps=8, push=False)


@pytest.fixture(autouse=True)
def peer_memory(tmp_path, monkeypatch):
    """Files stand for torch's symmetric memory, which needs a GPU."""
    numbers, names, mapped = itertools.count(), {}, []

    def opened(name, words):
        mapped.append(torch.from_file(name, shared=True, size=words, dtype=torch.int32))
        return mapped[-1]

    def shareable(shape, _device):
        name = str(tmp_path / f"inbox-{os.getpid()}-{next(numbers)}")
        names[(inbox := opened(name, math.prod(shape))).data_ptr()] = name
        return inbox.view(shape)

    def addresses(inbox, _group):
        every = from_every_rank(names[inbox.data_ptr()])
        return [opened(name, inbox.numel()).data_ptr() for name in every]

    monkeypatch.setattr(peers, "_shareable", shareable)
    monkeypatch.setattr(peers, "_addresses", addresses)
    monkeypatch.setattr(shardq, "direct_cp_enabled", lambda *_: False)  # vLLM's own use of it
    monkeypatch.setattr(stalls, "cache_folder", lambda: tmp_path / "cache")


@contextlib.contextmanager
def member(folder, index, two, model=None, **settings):
    widths = {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_intermediate_size": 512}
    with rank(folder, index=index, model=widths | (model or {}), **two | settings) as r:
        yield r


def loaded_norm(r):
    r.finish_loading(r.fill(norm := RMSNorm(HIDDEN, 1e-5), "input_layernorm"))
    return norm


def reduced(norm, tokens, index):
    """As vLLM's decoder layer calls it."""
    torch.manual_seed(tokens)
    x = torch.randn(3, tokens, HIDDEN)
    return torch.cat(vllm_model.fused_allreduce_rms_norm(x[index], x[2], norm))


def test_small_all_reduces_are_ours_and_agree_with_stocks(tmp_path):
    def run(index, two):
        with member(tmp_path, index, two) as r:
            stock = loaded_norm(r)
            assert "no plan covers all_reduce" in receipt("all_reduce")["declined"][0]
        with member(tmp_path / "planned", index, two) as r:
            r.plan("all_reduce", {2: SMALL, 4: None, 24: SMALL})
            target, draft = loaded_norm(r), loaded_norm(r)
            assert not receipt("all_reduce")["declined"] and peers.team_of.cache_info().misses == 1
            found = []
            for tokens, norm in ((2, target), (3, target), (5, draft), (25, target), (1, target)):
                found.append(reduced(norm, tokens, index))
                assert worst_row_error(found[-1], reduced(stock, tokens, index).float()) < TOLERANCE
            assert receipt("all_reduce")["launches"] == {"all_reduce_norm": 3}
            return hash(tuple(torch.cat(found).flatten().tolist()))

    (tmp_path / "planned").mkdir()
    first, second = on_two_ranks(run)
    assert first == second


def plant(monkeypatch, fault):
    """`fault(call, normed)` changes a result of our all-reduce."""
    right, calls = exchange.all_reduce_norm, itertools.count()

    def faulty(*arguments):
        normed, summed = right(*arguments)
        fault(next(calls), normed)
        return normed, summed

    monkeypatch.setattr(exchange, "all_reduce_norm", faulty)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no plan", "on rank 1, no plan covers"),
        ("no memory", "on rank 1, its start-up check raised ZeroDivisionError"),
        ("wrong", "on rank 1, the sum of 1 tokens differs from FP32"),
    ],
)
def test_a_fault_on_one_rank_leaves_the_op_stock_on_both(tmp_path, monkeypatch, fault, said):
    def run(index, two):
        with member(tmp_path, index, two) as r:
            if (index, fault) != (1, "no plan"):
                r.plan("all_reduce", {2: SMALL})
            if (index, fault) == (1, "no memory"):
                monkeypatch.setattr(peers, "_shareable", lambda *_: 1 / 0)
            if (index, fault) == (1, "wrong"):
                plant(monkeypatch, lambda call, normed: call or normed.mul_(1.1))
            for norm in (loaded_norm(r), loaded_norm(r)):  # the target's, and the draft's
                reduced(norm, 1, index)
            return receipt("all_reduce")

    for found in on_two_ranks(run):
        assert said in found["declined"][0] and not found["launches"] and not found["chosen"]


def serving(r):
    r.plan("all_reduce", {2: SMALL})
    norm = loaded_norm(r)
    watchdog.after_warm_up(lambda _worker: None)(None)
    return norm


def test_a_slow_rank_is_waited_for_and_leaves_no_record(tmp_path):
    def run(index, two):
        with member(tmp_path, index, two) as r:
            norm = serving(r)
            deadline = time.monotonic() + 30
            while index == 1 and not stalls.objection("all_reduce"):
                assert time.monotonic() < deadline, "rank 0 did not notice its wait"
                time.sleep(0.05)
            found = reduced(norm, 1, index).flatten().tolist()
            time.sleep(1)
            return hash(tuple(found))

    first, second = on_two_ranks(run)
    assert first == second and stalls.objection("all_reduce") is None


def test_a_stalled_rank_ends_its_peer_and_the_next_start_is_stock(tmp_path, monkeypatch):
    log = tmp_path / "log"

    def stall(index, two):
        logging.getLogger("vllm").addHandler(logging.FileHandler(log))
        with member(tmp_path, index, two) as r:
            norm = serving(r)
            monkeypatch.setattr(watchdog, "SERVING_LIMIT_S", 1.0)  # too short for the check
            watchdog.after_warm_up(lambda _worker: None)(None)
            if index == 0:
                reduced(norm, 1, index)
            with contextlib.suppress(RuntimeError):
                from_every_rank(None)  # Rank 0 never comes.

    on_two_ranks(stall, exit_codes=(1, 0))
    assert "all_reduce: rank 0 has waited 1 s for rank 1" in log.read_text()

    def start_again(index, two):
        with member(tmp_path / "again", index, two) as r:
            reduced(serving(r), 1, index)
            return receipt("all_reduce")

    (tmp_path / "again").mkdir()
    for found in on_two_ranks(start_again):
        assert "stopped while rank 0 waited for rank 1; `glmpatch tune" in found["declined"][0]
        assert not found["launches"]


def one_bit(normed):
    normed.view(torch.int16)[0, 0] ^= 1


@pytest.mark.parametrize(
    ("fault", "faulty_ranks", "least_error"),
    [
        pytest.param(lambda call, normed: None, (), 0, id="right"),
        pytest.param(lambda call, normed: normed.mul_(1.1), (0, 1), 0.05, id="wrong"),
        pytest.param(lambda call, normed: one_bit(normed), (1,), math.inf, id="ranks differ"),
        pytest.param(
            lambda call, normed: call == 12 and one_bit(normed), (1,), math.inf, id="once"
        ),
    ],
)
def test_the_trial_demands_fp32s_values_and_the_same_bits_always(
    tmp_path, monkeypatch, fault, faulty_ranks, least_error
):
    # The CPU has no graphs, and would take an hour over all the rounds.
    monkeypatch.setattr(timing, "replay", lambda call, times: [call() for _ in range(times)])
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _cycles: time.sleep(0.05))
    monkeypatch.setattr(ranks, "ROUNDS", 12)

    def run(index, two):
        with member(tmp_path, index, two):
            norm = RMSNorm(HIDDEN, 1e-5)
            attention, shape = [SimpleNamespace(W_UV=norm.weight)], SimpleNamespace(hidden=HIDDEN)
            layers = SimpleNamespace(
                decoder=[norm], attention=attention, shape=shape, modelled_latency_ns=0
            )
            trial = AllReduceTrial(layers, compiler=None)
            assert trial.error(2, None) <= TOLERANCE
            if index in faulty_ranks:
                plant(monkeypatch, fault)
            return trial.error(2, asdict(SMALL))

    worst = max(on_two_ranks(run))
    assert worst >= least_error and (worst <= TOLERANCE) == (not faulty_ranks)


def attention_layer(r, index, rows):
    selection = torch.full((rows, r.hf_config.index_topk), -1, dtype=torch.int32)
    prefix = f"model.layers.{index}.self_attn"
    layer = DeepseekV32Attention(r.config, r.hf_config, prefix, selection)
    r.finish_loading(r.fill(layer, "self_attn"))
    return layer


def indexer_metadata(keys, each):
    lengths, tokens = keys.lengths.view(-1, each), len(keys.lengths)
    decode = vllm_indexer.DeepSeekV32IndexerDecodeMetadata(
        keys.page_table, lengths, torch.full((len(lengths),), each), False, None
    )
    counts = {"num_decodes": len(lengths), "num_decode_tokens": tokens}
    counts |= {"num_prefills": 0, "num_prefill_tokens": 0}
    return vllm_indexer.DeepseekV32IndexerMetadata(
        seq_lens=lengths[:, -1], max_seq_len=2200, slot_mapping=None, decode=decode, **counts
    )


def test_each_rank_selects_for_its_own_requests_and_all_get_every_selection(tmp_path, monkeypatch):
    # Its check would take the interpreter minutes, and so would a mailbox of the full size.
    monkeypatch.setattr(indexer, "check", lambda *_: None)
    monkeypatch.setattr(indexer, "MOST_TOKENS", 8)
    scored, select = [], indexer.op.select
    monkeypatch.setattr(indexer.op, "select", lambda q, *a: (scored.append(len(q)), select(q, *a)))

    def run(index, two):
        model = {"index_topk": 2048, "max_position_embeddings": 4096}
        with member(tmp_path, index, two, model, max_model_len=4096) as r:
            r.plan("split_indexer", {8: IndexerConfig(blocks=2)})
            layer = attention_layer(r, 2, 6)
            # Three requests with a draft, the last of them padding; then one alone.
            for contexts in ([2200, 70, 1], [90]):
                torch.manual_seed(0)
                keys = index_cases.random_keys(contexts, False, "cpu")
                lengths = torch.tensor([[n - 1, n] for n in contexts], dtype=torch.int32)
                keys = replace(keys, lengths=lengths.flatten())
                query, shares = index_cases.random_query(tokens := lengths.numel(), "cpu")
                layer.indexer.k_cache.kv_cache = keys.cache
                layer.topk_indices_buffer.fill_(7)
                step = {layer.indexer.k_cache.prefix: indexer_metadata(keys, 2)}
                with set_forward_context(step, r.config, tokens):
                    select_keys(layer, shares, query, shares.float())
                found, rest = layer.topk_indices_buffer.split([tokens, 6 - tokens])
                assert index_reference.error(query, shares.float(), keys, found) <= TOLERANCE
                assert (rest == 7).all()
            assert receipt("split_indexer")["launches"] == {"gather": 2}
            return scored

    assert on_two_ranks(run) == ([4, 2], [2])


def test_one_rank_declines(tmp_path):
    with rank(tmp_path) as r:
        attention_layer(r, 2, 1)
        for op in ("all_reduce", "split_indexer", "split_attention"):
            assert receipt(op)["declined"] == ["one rank has nothing to exchange"]
