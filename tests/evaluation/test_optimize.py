"""glmpatch optimize, on test servers. Where a choice is tested, their speed is modelled."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.benchmark.results import Results
from glmpatch.evaluation.gate import command as verify
from glmpatch.evaluation.gate import prompts
from glmpatch.evaluation.gate.prompts import LONG_BEYOND
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.evaluation.optimize import budget, search
from glmpatch.evaluation.optimize import command as optimize
from glmpatch.evaluation.target import STOCK_WITH_SCALES, Target
from glmpatch.serving.settings_file import SettingsFile
from support import modelled_load, stand_in_launcher
from support.launching import write_model

WORDS = ["--model", "m", "--out", "out", "--quick", "--workloads", "single"]
CORRECT = {"context": 700, "error": lambda context, decode, batch: 0.002}
# With these, stock has no published settings to try.
PINNED = [
    "--max-num-batched-tokens=512",
    "--max-num-seqs=8",
    "--spec-tokens=3",
    "--kernel-config={}",
]
DRAFTS = ["--search", "spec-tokens=2"]


@pytest.fixture
def launches(tmp_path, monkeypatch, few_plots):
    monkeypatch.chdir(tmp_path)
    write_model(Path("m"))
    return stand_in_launcher.install(monkeypatch, stock=CORRECT, patched=CORRECT)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The option that spares a test two of the gate's three recordings."""
    folder = tmp_path_factory.mktemp("reference")
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_in_launcher.install(monkeypatch, stock=CORRECT)
        words = ["--model", write_model(folder / "m"), "--out", folder, "--record", folder / "r"]
        assert verify.main(list(map(str, words))) == 0
    return f"--reference={folder / 'r'}"


def is_stock(env):
    return env.get("GLMPATCH") == "off"


def test_from_search_to_settings_with_real_requests(launches, capsys):
    Path("mine.txt").write_text("one\ntwo\nthree\nfour\n")
    Path("c.yaml").write_text("max-num-seqs: 8\nhf-token: hush-hush\nhost: 127.0.0.1\n")
    words = ["--model", "m", "--out", "out", "--prompts", "mine.txt", "--dollars", "25", *DRAFTS]
    assert optimize.main([*words, "--repeats", "2", "--", "--config", "c.yaml"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Budget: 30.0 minutes ($25.00)")
    assert "moe: runs at 1 to 64 tokens a step; stock at 65 or more (stock is faster)" in printed
    assert "give --hf-token again" in printed
    assert "Hand it in with: glmpatch bundle --settings out/settings.json" in printed
    assert "It had no long contexts" in printed
    sides = ["patched", "patched", "stock", "stock", "stock", "patched", "stock"]
    assert [side for side, _ in launches.started] == sides
    assert SettingsFile.load(Path("out")).arguments[:2] == ["--max-num-seqs", "8"]
    assert "The gate passed" in Path("out/report.html").read_text()
    assert not [path for path in Path("out").iterdir() if "hush" in path.read_text()]


def test_three_drafts_are_tried_when_asked_for_only_if_the_default_varies(launches, monkeypatch):
    target, asked = Target(Path(), "m"), {"spec-tokens": ["3", "2"]}
    assert search.axes(target, asked)[0].paths == [["3"], ["2"]]
    monkeypatch.setenv("GLMPATCH_DISABLE", "draft_length")
    assert search.axes(target, asked)[0].paths == [["2"]]


def test_it_climbs_to_the_best_settings_and_confirms_them_on_other_prompts(
    launches, monkeypatch, reference
):
    def latency_ms(args, env):
        flags = dict(word.split("=", 1) for word in args if "=" in word)
        drafts = {"1": 95, "2": 90, "3": 100}.get(flags.get("--spec-tokens", "3"), 120)
        chunk = 0.9 if flags.get("--max-num-batched-tokens") == "32768" else 1
        chunk *= 0.9 if flags.get("--max-num-batched-tokens") in ("16384", "32768") else 1
        idle = 0.5 if "draft_nvfp4" in env.get("GLMPATCH_ENABLE", "") else 1  # not in the receipts
        return drafts * chunk * idle * (1.5 if is_stock(env) else 1)

    sent = modelled_load.by_settings(monkeypatch, launches, latency_ms)
    monkeypatch.setenv("GLMPATCH_MIRROR", "https://me:hush-hush@127.0.0.1/")
    Path("mine.txt").write_text("one\ntwo\nthree\nfour\n")
    assert optimize.main(["--model", "m", "--out", "out", "--prompts", "mine.txt", reference]) == 0
    written = SettingsFile.load(Path("out"))
    assert written.arguments == ["--spec-tokens=2", "--max-num-batched-tokens=32768"]
    assert written.environment == {"GLMPATCH_ENABLE": "", "GLMPATCH_DISABLE": ""}
    assert not [path for path in Path("out").iterdir() if "hush" in path.read_text()]
    assert Path("out/search.json").stat().st_mode & 0o077 == 0
    assert written.about["outcome"].startswith("The gain is confirmed")
    assert {"GLMPATCH_ENABLE": "", "GLMPATCH_DISABLE": "moe"} in launches.environments
    assert not any("--spec-tokens=0" in args for _, args in launches.started)
    other = SimpleNamespace(is_our_vllm=False)
    searched, confirmed = (
        [request.logged(other)[1]["messages"][0]["content"].split()[-1] for request in run]
        for run in (sent[1], sent[-1])
    )
    assert (searched, confirmed) == (["one", "two"], ["three", "four"])


def test_what_the_user_set_is_not_searched(launches, monkeypatch):
    def names(*args):
        return {axis.name for axis in search.axes(Target(Path(), "m", vllm_args=args), {})}

    everything = names()
    assert {
        "spec-tokens",
        "draft_nvfp4",
        "short_first",
        "GLMPATCH_PASSING_SHARE",
        "moe",
    } < everything
    assert "gate_up_scales" not in everything
    monkeypatch.setenv("GLMPATCH_DISABLE", "moe")
    assert everything - names("--no-enable-mtp") == {"moe", "spec-tokens"}
    drafts = '--speculative-config={"num_speculative_tokens": 2}'
    assert everything - names(drafts, "--max_num_batched_tokens", "4096") == {
        "moe",
        "spec-tokens",
        "max-num-batched-tokens",
    }


@pytest.mark.parametrize(
    ("stock_ms", "kernels", "outcome"),
    [
        (80, True, "Stock vLLM wins"),
        (101, True, "No gain was shown"),
        (150, False, "No patch is active"),
    ],
)
def test_without_a_gain_it_says_so_and_writes_the_better_stock(
    launches, monkeypatch, capsys, reference, stock_ms, kernels, outcome
):
    def latency_ms(args, env):
        published = "--max-num-seqs=256" in args
        return (stock_ms if published else 200) if is_stock(env) else 100

    modelled_load.by_settings(monkeypatch, launches, latency_ms)
    launches.kernels = kernels
    assert optimize.main([*WORDS, "--search", "moe=on", reference]) == 0
    printed = capsys.readouterr().out
    assert outcome in printed
    assert "is faster than" not in printed
    assert ("more --repeats" in printed) == (outcome == "No gain was shown")
    written = SettingsFile.load(Path("out"))
    assert written.environment["GLMPATCH"] == "off"
    assert "--max-num-seqs=256" in written.arguments


def test_long_contexts_are_gated_and_nothing_to_search_costs_no_start(
    launches, monkeypatch, capsys
):
    def wrong_when_long(context, decode, batch):
        return 2.0 if context > LONG_BEYOND else 0.002

    modelled_load.install(monkeypatch, lambda client: 100)
    monkeypatch.setattr(prompts, "_BATCH_SIZES", (3,))  # Each long prompt is 300 kB of JSON.
    launches.stock = CORRECT | {"context": 70_000}
    launches.patched = launches.stock | {"error": wrong_when_long}
    assert optimize.main([*WORDS, "--search", "moe=on", "--", *PINNED]) == 1
    assert "failed the gate" in capsys.readouterr().err
    failures = json.loads(Path("out/verify.json").read_text())["gate"]["failures"]
    assert all(f"over {LONG_BEYOND}" in failure for failure in failures)
    assert [side for side, _ in launches.started] == ["stock", "stock", "patched"]
    assert any(batch.is_long for batch in Recording.load(Path("out")).prompt_set.batches)


def test_stock_that_would_misread_the_scales_is_neither_reference_nor_result(launches, monkeypatch):
    for module in ("gate.steps", "benchmark.stock"):
        name = f"glmpatch.evaluation.{module}.reference_env"
        monkeypatch.setattr(name, lambda target: STOCK_WITH_SCALES)
    modelled_load.install(monkeypatch, lambda client: 100)
    assert optimize.main([*WORDS, "--search", "moe=on"]) == 0
    assert all(env in ({}, STOCK_WITH_SCALES) for env in launches.environments)
    assert SettingsFile.load(Path("out")).environment == STOCK_WITH_SCALES


def test_no_settings_and_no_figures_are_written_when_the_gate_fails(launches, capsys):
    launches.patched = CORRECT | {"error": lambda context, decode, batch: 0.5}
    assert optimize.main([*WORDS, "--repeats", "2", "--search", "moe=on"]) == 1
    assert "failed the gate" in capsys.readouterr().err
    written = {path.name for path in Path("out").iterdir()}
    assert not {"settings.json", "results.json", "report.html"} & written
    assert not launches.running

    # Once it is mended, only the winner and the closing baseline are left to start.
    launches.patched, launches.started = CORRECT, []
    assert optimize.main([*WORDS, "--repeats", "2", "--search", "moe=on"]) == 0
    assert [side for side, _ in launches.started] == ["patched", "stock"]
    assert optimize.main([*WORDS, "--repeats", "2", "--search", "moe=on"]) == 0
    assert len(launches.started) == 2
    assert json.loads(Path("out/verify.json").read_text())["passed"]

    assert optimize.main([*WORDS, "--", "--seed", "1"]) == 1
    assert "other settings (arguments)" in capsys.readouterr().err
    recorded = Path("out/reference.json").read_text()
    launches.started = []
    again = ["--out", "again", "--reference", "out", "--search", "moe=on", "--repeats", "1"]
    assert optimize.main([*WORDS, *again]) == 0
    assert [side for side, _ in launches.started] == ["stock", "stock", "patched"]
    assert Path("again/reference.json").read_text() == recorded


def test_the_search_leaves_time_to_confirm(launches, monkeypatch, capsys):
    def start(args, env):
        now[0] += 600
        return {}

    now = [time.monotonic()]
    for module in (budget, optimize):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    launches.options_for = start
    modelled_load.by_settings(monkeypatch, launches, lambda args, env: 100)
    assert optimize.main([*WORDS, "--minutes", "95"]) == 0
    assert len(Results.load(Path("out")).search) == 3
    assert "The budget left no time for: max-num-batched-tokens, " in capsys.readouterr().out
    assert 600 * len(launches.started) <= 95 * 60


def test_the_budget_stops_a_server_and_counts_earlier_attempts(launches, monkeypatch, capsys):
    modelled_load.install(monkeypatch, lambda client: time.sleep(60))
    for _ in range(2):
        assert optimize.main([*WORDS, "--minutes", "0.01"]) == 1
        printed = capsys.readouterr()
        assert "The budget ran out" in printed.err
    assert "Earlier attempts spent" in printed.out
    assert (len(launches.started), launches.running) == (1, 0)
