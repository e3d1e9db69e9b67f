"""`bench.node`: its links, its loads, its rival and its kernels' shares."""

import contextlib
import statistics

import pytest
from transformers import AutoTokenizer

from bench import rank, servers
from bench.node import links, prompts, rival
from bench.node.__main__ import CASES, served
from bench.node.steps import Turn, by_kernel
from glmpatch.evaluation.benchmark import sweep
from glmpatch.host.gpus import ASSUMABLE
from support.configuring import resolved

MIB = 2**20


def test_links_take_the_published_times_and_what_lies_between():
    assert [links.gather_us(n * MIB) for n in (4, 16, 40, 64, 128)] == [41, 67, 136.5, 206, 380]
    assert [links.all_reduce_us(n) for n in (1, MIB // 8, 2 * MIB, 14 * MIB)] == [8, 8, 18, 78]
    assert links.all_to_all_us(8 * 340_000) == 5 + 7


@pytest.mark.parametrize(
    ("name", "mean", "prefixes"),
    [("b8_ctx128k", 2**17, 8), ("b64_ctx16k", 2**14, 64), ("b64_ctx128k", 2**17, 8)],
)
def test_contexts_vary_by_a_quarter_and_fit_the_cache(name, mean, prefixes):
    lengths = [len(each.prompt) for each in CASES[f"node/decode_{name}"].case.contexts()]
    assert len(set(lengths)) == prefixes and statistics.mean(lengths) == mean
    assert 0.75 * mean < min(lengths) < 0.8 * mean < 1.2 * mean < max(lengths) < 1.25 * mean


def test_an_agents_turn_adds_4k_to_128k_of_which_it_shares_96k():
    with rank.model_folder(served(4, modelled=True)[0]) as model:
        tokenizer = AutoTokenizer.from_pretrained(model)
    assert len(tokenizer) == 154_880
    assert len(tokenizer.encode(prompts.text("any", 4096))) == 4096
    first, second, other, *_ = load = CASES["node/serve_agent_c8"].case.load(0)
    assert [each.after for each in load[:4]] == [None, 0, None, 2] and len(load) == 16
    assert first.messages[:2] == prompts.conversation(0).messages
    assert second.messages[:4] == first.messages and second.tools
    assert other.messages[0] == first.messages[0] and other.messages[1] != first.messages[1]
    system, own, _, *added = (len(each["content"]) * 2 // 5 for each in second.messages)
    assert (system, own) == (96 * 1024, 32 * 1024)
    assert all(3072 <= each <= 5120 for each in added[::2])
    assert len({each.messages[-1]["content"] for each in load}) == 16


@pytest.mark.parametrize(("modelled", "ranks"), [(True, 1), (False, 8)])
def test_the_launcher_keeps_its_context_and_chunk(modelled, ranks):
    config, options = served(rank.LAYERS, modelled=modelled)
    words = sweep.arguments(servers.server_flags(config, **options))
    with rank.model_folder(config) as model:
        args = resolved(model, words, [ASSUMABLE["h200"]] * ranks).args
    assert (args.max_model_len, args.max_num_batched_tokens) == (1_000_000, 8192)
    assert (args.tensor_parallel_size, args.draft_tokens) == (ranks, 3)


@pytest.mark.parametrize(("patches", "sharded_from"), [([], 256), (["moe"], 1024)])
def test_only_stock_takes_a_setting_and_only_if_it_gains(monkeypatch, patches, sharded_from):
    settings = {}

    def timed(turn, client, run):
        return {"us": settings[rival.SHARDING] + 100 * settings[rival.FORCED_MQA]}

    monkeypatch.setattr(rival, "call_worker", lambda client, method, new: settings.update(new))
    monkeypatch.setattr(servers, "patches_of", lambda server: patches)
    monkeypatch.setattr(Turn, "prepared", lambda turn, client: contextlib.nullcontext())
    monkeypatch.setattr(Turn, "timed", timed)
    case = rival.Rivalled(Turn(512, 0), dict.fromkeys(rival.DEFAULTS, Turn(512, 0)))
    found = case.measure(rival.Client(f"http://127.0.0.1:{sharded_from}"), 0)
    assert found["us"] == sharded_from
    assert (found[f"gain_{rival.SHARDING}"], settings[rival.FORCED_MQA]) == (4, False)


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [("a", 0, 10), ("b", 2, 12), ("a", 20, 5), ("side", 21, 1)]
    events = [{"cat": "kernel", "name": name, "ts": ts, "dur": us} for name, ts, us in spans]
    assert by_kernel([*events, {"cat": "cuda_runtime"}]) == [
        {"kernel": "a", "launches": 2, "us": 13},
        {"kernel": "b", "launches": 1, "us": 4},
        {"kernel": "side", "launches": 1, "us": 1},
    ]
