"""`bench.serve` and `bench.host`: their loads, their turns and their rows."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench import host, serve, serve_sides
from glmpatch.checkpoint import configs, generated
from glmpatch.errors import GlmpatchError
from support import served_by_launcher
from support.configuring import resolved, value
from support.openai_server import serving

GIB = 2**30


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["serve/chat_c1", "host/short_prompt"])
def test_a_case_is_measured_and_recorded(case, tmp_path):
    command = [sys.executable, "-m", f"bench.{case.partition('/')[0]}", "--cases", case]
    folders = ["--out", tmp_path, "--logs", tmp_path]
    subprocess.run([*command, *folders], cwd=Path(__file__).parents[1], check=True)
    ((row,),) = (json.loads(path.read_bytes()) for path in tmp_path.glob("*.json"))
    assert row["case"] == case and "moe" in row["patches"]
    assert min(row["stock_us"], row["glmpatch_us"]) > 0


@pytest.mark.parametrize("name", serve.CASES)
def test_a_load_has_the_cases_lengths_and_repeats_no_prompt(name):
    case = serve.CASES[name]
    assert case.load(0) == case.load(0)
    users = [user for turn in (-1, 0, 1) for user in case.load(turn)]
    added, outputs = [], []
    for user in users:
        before = serve_sides.prompt("shared", 32_768 * case.agent)
        for tokens, new_tokens in user:
            assert tokens[: len(before)] == before
            added.append(tokens[len(before) :])
            outputs.append(new_tokens)
            before = tokens if case.agent else []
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


def test_the_launcher_keeps_its_defaults_under_the_benchmarks_arguments(tmp_path):
    generated.write_folder(tmp_path, configs.model_config("rank"))
    words = serve_sides.server_args("ServingWorker", serve.GRAPHS, hopper=True)
    config = resolved(tmp_path, [*words, *serve.FORCED_MQA.args], GLMPATCH="off")
    speculation = json.loads(value(config, "--speculative-config"))
    assert (speculation["method"], speculation["num_speculative_tokens"]) == ("mtp", 3)
    assert 1 + sum(speculation["synthetic_acceptance_rates"]) == pytest.approx(2.99)
    chunk = int(value(config, "--max-num-batched-tokens"))
    assert chunk == max(serve.GRAPHS["prefill_cudagraph_capture_token_sizes"])


def test_a_side_starts_through_the_launcher_and_serves_a_load(tmp_path):
    generated.write_folder(model := tmp_path / "rank", configs.model_config("rank"))
    side = serve_sides.Side("stock", served_by_launcher.install(tmp_path / "stand-in"))
    words = serve_sides.server_args("TimedWorker", host.GRAPHS, hopper=True)
    server = serve_sides.Server(side, model, words, tmp_path / "log")
    try:
        figures = serve.Case(3, 64, 8, requests=2).measure(server, 0)
        assert figures["us"] > 0 and figures["tokens_a_step"] == 2.5
        with serving(stream_cut=3) as broken, pytest.raises(GlmpatchError, match="not send 8"):
            server.client.url = broken.url
            server.complete([97, 98], 8)
    finally:
        server.stop()


def compare(gpu_gib, times_us, ops=("moe",)):
    """Sides of 66 GiB each, with known times. Returns the rows, and who was measured in turn."""
    on_gpu, order, rows = set(), [], []

    def side(name):
        patches = list(ops) * (name == "glmpatch")
        found = SimpleNamespace(ops=patches, patches=patches, summary=str, lines=list)
        return SimpleNamespace(
            name=name,
            take_gpu=lambda: on_gpu.add(name),
            stop=lambda: on_gpu.remove(name),
            at_work=lambda: found,
            once=name == "forced",
            call_worker=lambda method: {
                "free_and_total_bytes": [(gpu_gib - 66 * len(on_gpu)) * GIB, gpu_gib * GIB],
                "start_up_costs": {"capture_s": len(name)},
            }[method],
        )

    def measure(server, turn):
        assert server.name in on_gpu and 66 * len(on_gpu) < gpu_gib
        order.append(server.name)
        return {"us": times_us[server.name] + 2 * turn}

    case = SimpleNamespace(warm_up=lambda server: None, measure=measure)
    serve_sides.compare([side(name) for name in times_us], {"a": case}, 2, rows.append)
    return rows, order


@pytest.mark.parametrize(
    ("gpu_gib", "order"),
    [(139, "glmpatch stock stock glmpatch"), (79, "glmpatch glmpatch stock stock")],
)
def test_the_sides_alternate_where_both_fit(gpu_gib, order):
    (row,), measured = compare(gpu_gib, {"glmpatch": 99, "stock": 149})
    assert measured == order.split()
    assert (row["glmpatch_us"], row["stock_us"], row["glmpatch_spread"]) == (100, 150, 0.02)
    assert (row["alternated"], row["patches"]) == (gpu_gib == 139, ["moe"])


@pytest.mark.parametrize(("forced_us", "rival"), [(119, "forced"), (199, "stock")])
def test_the_faster_stock_is_the_rival(forced_us, rival):
    (first, last), _ = compare(139, {"glmpatch": 99, "stock": 149, "forced": forced_us})
    assert (first["rival"], last["rival"]) == ("stock", rival)
    assert last["stock_us"] == min(150, forced_us)
    assert last["start_up"]["forced"] == {"capture_s": 6}
    assert last["alternated"] == (rival == "stock")


def test_stock_is_not_compared_with_itself():
    with pytest.raises(GlmpatchError, match="No kernel of ours"):
        compare(139, {"glmpatch": 99, "stock": 149}, ops=())
