"""`bench.serve`, `bench.host` and the served agents: their loads, their order and their rows."""

import contextlib
import statistics
from types import SimpleNamespace

import pytest

from bench import host, rank, serve, servers
from bench.scheduler import agents, agents_served
from bench.scheduler.workloads import Call, Outcome
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.client import Client
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from support import served_by_launcher
from support.openai_server import serving

GIB = 2**30


@pytest.mark.parametrize("name", [name for name in serve.CASES if "first_token" not in name])
def test_a_load_has_the_cases_lengths_and_repeats_no_prompt(name):
    case = serve.CASES[name]
    assert case.load(0) == case.load(0)
    shared = servers.prompt("shared", 32_768 * case.agent)
    added, outputs = [], []
    for load in map(case.load, (-1, 0, 1)):
        assert [each.after for each in load].count(None) == case.users
        for each in load:
            before = load[each.after].prompt if case.agent and each.after is not None else shared
            assert each.prompt[: len(before)] == before
            added.append(each.prompt[len(before) :])
            outputs.append(each.output_tokens)
    assert len({tuple(tokens[:8]) for tokens in added}) == len(added)
    for lengths, mean in ((list(map(len, added)), case.tokens_in), (outputs, case.tokens_out)):
        assert 0.75 * mean <= min(lengths) < max(lengths) <= 1.25 * mean
        assert statistics.mean(lengths) == pytest.approx(mean, rel=0.12)


@pytest.mark.parametrize(
    ("name", "tokens", "counts"),
    [
        ("decode", [4], True),
        ("decode", [1024], False),
        ("decode", [], False),
        ("short_prompt", [4, 4, 4, 4, 256], True),
        ("short_prompt", [4, 4, 4, 4], False),
        ("short_prompt", [4, 4, 4, 256, 1024], False),
        ("cached_turn", [4, 4, 4, 4, 576], True),
        ("cached_turn", [4, 4, 4, 4, 8176], False),
    ],
)
def test_only_the_cases_own_steps_are_counted(name, tokens, counts):
    assert host.CASES[f"host/{name}"].counts(tokens) == counts


def test_the_launcher_keeps_its_defaults_under_the_benchmarks_arguments():
    words = sweep.arguments(servers.server_flags(rank.CONFIG, **serve.GRAPHS) | serve.FORCED_MQA)
    with rank.model_folder(rank.CONFIG) as model:
        args = resolve(ServeArgs.parse(words, model=model)).args
    assert args.draft_tokens == 3
    assert 1 + sum(args.speculative_config["synthetic_acceptance_rates"]) == pytest.approx(2.99)
    assert args.max_num_batched_tokens == max(serve.GRAPHS["prefill_graphs"])
    assert args.kv_cache_memory_bytes == 57_344 * (79 * 656 + 22 * 132)


def test_variants_start_through_the_launcher_and_serve_a_load(tmp_path, monkeypatch):
    for name, value in served_by_launcher.install(tmp_path / "stand-in").items():
        monkeypatch.setenv(name, value)
    point = servers.server_flags(rank.CONFIG, **host.GRAPHS) | rank.STOCK
    with rank.model_folder(rank.CONFIG) as model:
        with servers.started(model, {"a": point, "b": point}, [], tmp_path / "log") as (a, b):
            metrics = serve.Case(3, 64, 8, requests=2).measure(a.client, 0)
            assert metrics["us"] > 0 and metrics["tokens_a_step"] == 2.5
            assert serve.FirstToken(64).measure(b.client, 0)["us"] > 0
            assert (b.label, servers.patches_of(b)) == ("b", [])
        variants = {"good": point, "bad": point | {"tensor-parallel-size": "many"}}
        failing = servers.started(model, variants, [], tmp_path / "log")
        with pytest.raises(GlmpatchError, match="many"), failing:
            pass
    with pytest.raises(GlmpatchError, match="has ended"):
        servers.patches_of(a)


def compare(gpu_gib, times_us, ops=("moe",), together=False, before=(), rows=None):
    """Servers of 66 GiB each, with known times. Returns the rows, and the runs in their order."""
    up, order, rows = [], [], [] if rows is None else rows

    def server(name):
        patches = list(ops) * (name == "glmpatch")
        found = SimpleNamespace(ops=patches, patches=patches, lines=list)

        def answer(path, body):
            memory = [(gpu_gib - 66 * len(up)) * GIB, gpu_gib * GIB]
            return {"results": [memory if "free" in body["method"] else {"capture_s": len(name)}]}

        client = SimpleNamespace(json=answer, name=name)
        return SimpleNamespace(label=name, at_work=lambda: found, client=client)

    @contextlib.contextmanager
    def start(names):
        up.extend(names)
        assert 66 * len(up) < gpu_gib
        yield list(map(server, names))
        del up[-len(names) :]

    def measure(client, repeat):
        assert client.name in up
        order.append(f"{client.name}{repeat}")
        return {"us": times_us[client.name] + 2 * (repeat % 2)}

    groups = servers.groups(start, list(times_us)[1:], together=together)
    rows += servers.compare(groups, dict(before, a=SimpleNamespace(measure=measure)), 2)
    return rows, order


def test_a_case_that_fails_costs_no_other_its_row():
    def measure(client, repeat):
        raise GlmpatchError(f"not on {client.name}")

    rows, broken = [], {"b": SimpleNamespace(measure=measure)}
    with pytest.raises(GlmpatchError, match=r"^b failed: not on glmpatch$"):
        compare(79, {"glmpatch": 99, "stock": 149}, before=broken, rows=rows)
    assert [(row["case"], row["speedup"]) for row in rows] == [("a", 1.5)]


@pytest.mark.parametrize(
    ("gpu_gib", "together", "order", "interval"),
    [
        (139, False, "glmpatch0 stock0 stock1 glmpatch1", ("alternated", 1.213, 1.855)),
        (139, True, "glmpatch0 stock0 stock1 glmpatch1", ("alternated", 1.213, 1.855)),
        (79, False, "glmpatch0 glmpatch1 stock0 stock1", ("range", 1.475, 1.525)),
    ],
)
def test_the_variants_alternate_where_both_fit(gpu_gib, together, order, interval):
    (row,), measured = compare(gpu_gib, {"glmpatch": 99, "stock": 149}, together=together)
    assert measured == order.split()
    assert (row["glmpatch_us"], row["stock_us"], row["glmpatch_spread"]) == (100, 150, 0.02)
    assert (row["alternated"], row["patches"]) == (gpu_gib == 139, ["moe"])
    assert (row["interval"], row["speedup_low"], row["speedup_high"]) == interval
    assert row["speedup"] == 1.5


@pytest.mark.parametrize(("forced_us", "baseline"), [(119, "forced"), (199, "stock")])
def test_the_faster_stock_is_the_baseline_and_no_server_sees_a_load_twice(forced_us, baseline):
    (first, last), order = compare(139, {"glmpatch": 99, "stock": 149, "forced": forced_us})
    assert (first["rival"], last["rival"]) == ("stock", baseline)
    assert last["stock_us"] == min(150, forced_us + 1)
    assert last["start_up"]["forced"] == {"capture_s": 6}
    assert last["interval"] == "alternated"
    assert order[4:] == ["glmpatch2", "forced2", "forced3", "glmpatch3"]


@pytest.mark.parametrize(("sent", "value"), [("57344", 57_344), ([1, 2], [1, 2]), (None, None)])
def test_a_workers_number_stays_a_number_though_vllm_sends_text(sent, value):
    client = SimpleNamespace(json=lambda path, body: {"results": [sent]})
    assert servers.call_worker(client, "kv_tokens") == value


def test_stock_is_not_compared_with_itself():
    with pytest.raises(GlmpatchError, match="No kernel of ours"):
        compare(139, {"glmpatch": 99, "stock": 149}, ops=())


def test_an_agents_pauses_shrink_with_the_model():
    calls = [Call([97] * 20, 5, 0), Call([97] * 30, 3, 2, after=0)]
    with serving() as server:
        first, second = agents_served.send_calls(Client(server.url), calls, pace=0.1)
    assert first.end + 0.2 <= second.arrival < second.first_token < first.end + 2
    assert second.prefill_tokens == 30


def test_a_turn_is_late_by_its_new_tokens_and_not_by_its_history():
    calls = [Call([1] * 10, 1, 0), Call([1] * 8010, 11, 0, 0), Call([1] * 8110, 11, 0, 1)]
    outcomes = [Outcome(0, 1, 1, 0), Outcome(0, 2.9, 3.8, 0), Outcome(0, 1.1, 2, 0)]
    scores = [agents.score(calls, outcomes, pace) for pace in (1, 0.5)]
    assert [(each["late"], each["slow"]) for each in scores] == [(1, 0), (2, 2)]
