"""run_dev_bench.py and optimize.py, with vLLM's real benchmark client and local servers."""

import gc
import json
import re
from pathlib import Path

import pytest

import glmpatch
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import command, load, optimize, report, sweep, tables, workloads
from glmpatch.evaluation.benchmark.results import Results, Run, Side
from glmpatch.evaluation.benchmark.workloads import Workload
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder, sanity
from support import stand_in_launcher
from support.openai_server import serving

QUICK = ["--quick", "--repeats", "2", "--out", "out"]
SINGLE = [*QUICK, "--workloads", "single"]
CORRECT = {"context": 700, "error": lambda context, decode, batch: 0.002}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


def prompts_sent(server):
    return [
        body["prompt"] for _, body in server.requests if body.get("stream") and "prompt" in body
    ]


def test_every_workload_runs_and_no_run_repeats_a_prompt():
    Path("mine.jsonl").write_text('{"prompt": "my own words"}\r\n', encoding="utf-8-sig")
    with serving(context=40960, api_key="k", token_delay_s=0.001) as server:
        words = ["--url", server.url, "--api-key", "k", "--prompts", "mine.jsonl", *QUICK]
        assert command.main([*words, "--repeats", "1", "--price-per-hour", "36"]) == 0
    (side,) = stored()["sides"].values()
    assert list(side["runs"]) == list(workloads.NAMES)
    sent = prompts_sent(server)
    assert len(set(sent)) == len(sent)
    assert max(map(len, sent)) > 32768
    assert any(
        body["messages"][0]["content"][0]["text"].endswith("my own words")
        for _, body in server.requests
        if "messages" in body
    )
    figures = side["runs"]["c4"][0]["figures"]
    assert (figures["input_tokens"], figures["output_tokens"]) == (4 * 512, 4 * 32)
    assert figures["acceptance_length"] == 2.5
    assert figures["dollars_per_million_output_tokens"] == pytest.approx(
        1e4 / figures["output_tokens_per_s"]
    )


def test_only_the_shared_prefix_is_shared_and_only_within_a_run():
    workload = Workload("w", 2, 2, input_tokens=50, output_tokens=1, shared_tokens=100)
    (a, b), (c, _) = ([r.prompt for r in workload.requests(seed, 1.0)] for seed in (1, 2))
    assert a[:100] == b[:100]
    assert a[100:116] != b[100:116]
    assert a[:16] != c[:16]


def test_long_prefills_report_their_own_ttft_and_the_stalls_that_they_cause():
    raw = {
        "start_times": [0.0, 0.0, 1.05],
        "ttfts": [0.5, 0.1, 2.0],
        "itls": [[0.25, 0.25, 2.25, 0.25], [], []],
        "latencies": [3.5, 0.1, 2.0],
        "output_lens": [7, 1, 1],
    } | dict.fromkeys(
        [
            "output_throughput",
            "total_token_throughput",
            "total_input_tokens",
            "total_output_tokens",
        ],
        1,
    )
    figures = load.figures_of(raw, Workload("w", 2, 1, 1, 7, long_prefills=1))
    assert (figures["ttft_p50_ms"], figures["itl_p50_ms"], figures["tpot_p50_ms"]) == (
        2000,
        2250,
        500,
    )


def side(baseline=None, **tpots):
    runs = {
        name: [Run(seed=0, figures={"tpot_p50_ms": t, "output_tokens_per_s": 1e3 / t}) for t in ts]
        for name, ts in tpots.items()
    }
    return Side(runs=runs, baseline=baseline)


def test_ratios_their_spread_and_the_geometric_mean():
    sides = {"old": side(a=[9, 10, 12], b=[8]), "new": side("old", a=[4, 5, 6], b=[1], c=[1])}
    results = Results(settings={}, environment={}, sides=sides)
    (comparison,) = results.comparisons().values()
    assert list(comparison.workloads) == ["a", "b"]
    for figure in ("tpot_p50_ms", "output_tokens_per_s"):
        ratio = comparison.workloads["a"][figure]
        assert (ratio.median, ratio.low, ratio.high) == pytest.approx((2, 1.5, 3))
        assert comparison.geometric_mean[figure].median == pytest.approx(4)
    sides["old"].error = "3 requests failed"
    assert not results.comparisons()


def test_the_report_is_self_contained_and_keeps_foreign_text_as_text():
    name = "<script>alert(1)</script> $\\x$"
    sides = {"old": side(a=[2]), name: side("old", a=[1]), "bad": Side(error="<img src=x>")}
    page = report.render(Results(settings={"server": name}, environment={}, sides=sides))
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "2.00x (one run)" in page
    assert {source[:19] for source in re.findall(r'<img[^>]* src="?(\S+)', page)} <= {
        "data:image/svg+xml;"
    }


def test_the_report_names_a_loss_and_claims_nothing_within_the_noise():
    old = side(won=[9, 10], lost=[4, 5], close=[4, 6], once=[9])
    new = side("old", won=[4, 5], lost=[8, 10], close=[4, 5], once=[1])
    sides = {"old": old, "new": new, "bad": Side(error="no start:\nout of memory")}
    results = Results(settings={"quick": True, "price_per_hour": 50.0}, environment={}, sides=sides)
    (table,) = tables.ratio_tables(results)
    assert [row[1].verdict for row in table.rows[:4]] == ["better", "worse", "unclear", "unclear"]
    for shown in (tables.as_text(results), page := report.render(results)):
        assert "less throughput than its baseline in: lost (0.50x)." in shown
        assert "a --quick run" in shown
        assert "no start:\nout of memory" in shown
    assert "$50.00 an hour" in page
    assert list(map(tables.rounded, (6.0, 76.0, 99.96, 1102.4))) == ["6.00", "76.0", "100", "1,102"]


def test_a_rival_or_an_earlier_result_can_be_the_baseline(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    with serving(api_key="ours") as ours, serving(extensions=False, api_key="theirs") as rival:
        words = ["--url", ours.url, *SINGLE]
        assert command.main([*words, "--baseline", rival.url, "--baseline-api-key", "theirs"]) == 0
        assert command.main([*words, "--baseline", "out/results.json", "--out", "again"]) == 0
    assert not set(prompts_sent(ours)) & set(prompts_sent(rival))
    for folder in ("out", "again"):
        assert list(stored(folder)["comparisons"][ours.url]["workloads"]) == ["single"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stream_status": 500}, "2 of 2 requests failed"), ({"stream_cut": 3}, "broke off")],
)
def test_failed_requests_fail_the_run(capsys, options, message):
    with serving(**options) as server:
        assert command.main(["--url", server.url, *SINGLE]) == 1
    assert message in capsys.readouterr().err
    assert stored()["sides"][server.url]["runs"] == {}


def test_a_run_that_is_cut_short_says_only_that(monkeypatch, capsys, caplog):
    monkeypatch.setattr(load, "_RUN_TIMEOUT_S", 0.2)
    with serving(token_delay_s=0.2) as server:
        assert command.main(["--url", server.url, *SINGLE]) == 1
    gc.collect()
    assert "did not end within 0.2 s" in capsys.readouterr().err
    assert "Unclosed" not in caplog.text


def test_a_sweep_survives_a_bad_point_and_resumes_only_what_is_missing(monkeypatch, capsys):
    launches = stand_in_launcher.install(
        monkeypatch, patched={"context": 40960, "token_delay_s": 0.001}
    )
    launches.refused = "--max-num-batched-tokens=8192"
    words = ["--model", "m", "--sweep", *QUICK, "--repeats", "1", "--workloads", "long-prefills"]
    assert command.main(words) == 1
    assert [args[-1].partition("=")[2] for _, args in launches.started] == [
        "2048",
        "4096",
        "8192",
        "16384",
        "32768",
    ]
    first = stored()["sides"]

    launches.refused, launches.started = None, []
    assert command.main(words) == 0
    assert launches.started == [("patched", ["--max-num-batched-tokens=8192"])]
    kept = "glmpatch --max-num-batched-tokens=2048"
    assert stored()["sides"][kept] == first[kept]
    page = Path("out/report.html").read_text()
    assert "The knee" in page or "matplotlib is not installed" in page

    assert command.main([*words, "--", "--seed", "1"]) == 1
    assert "other settings (arguments)" in capsys.readouterr().err


def test_stock_is_tuned_and_gets_the_same_arguments_and_no_secret_is_stored(monkeypatch):
    launches = stand_in_launcher.install(monkeypatch)
    mine = ["--max_num_seqs", "8", "--spec-tokens", "5", "--hf-token", "hush"]
    assert command.main(["--model", "m", "--baseline", "stock", *SINGLE, "--", *mine]) == 0
    expected = ["--max-num-batched-tokens", "16384", *mine]
    assert launches.started == [("stock", expected), ("patched", expected)]
    assert stored()["environment"]["glmpatch"] == glmpatch.__version__
    assert "hush" not in Path("out/results.json").read_text()


def test_sweeps_combine_and_take_json_and_switches():
    points = sweep.points(['kernel_config=[{"a": 1, "b": 2}]', "async-scheduling=true, false"])
    assert list(map(sweep.arguments, points)) == [
        ['--kernel-config={"a": 1, "b": 2}', "--async-scheduling"],
        ['--kernel-config={"a": 1, "b": 2}', "--no-async-scheduling"],
    ]
    for bad in ("seed", "seed=1,,2", "seed=[1", "max-num-batched-tokens=2,048"):
        with pytest.raises(GlmpatchError):
            sweep.points([bad])


def test_a_bad_value_late_in_a_sweep_is_refused_before_any_start(monkeypatch, capsys):
    launches = stand_in_launcher.install(monkeypatch)
    assert command.main(["--model", "m", "--sweep", "max-num-seqs=8,l6"]) == 1
    assert "takes a number, not 'l6'" in capsys.readouterr().err
    assert not launches.started


def test_optimize_starts_each_side_once_and_reports(monkeypatch, capsys):
    launches = stand_in_launcher.install(monkeypatch, stock=CORRECT, patched=CORRECT)
    assert optimize.main(["--model", "m", *SINGLE]) == 0
    assert [side for side, _ in launches.started] == ["stock", "patched"]
    assert "geometric mean" in capsys.readouterr().out
    assert "The gate passed" in Path("out/report.html").read_text()
    assert optimize.main(["--model", "m", *SINGLE]) == 1
    assert stored()["comparisons"]
    launches.stock = CORRECT | {"error": lambda context, decode, batch: 0.5}
    again = ["--model", "m", *SINGLE, "--out", "again", "--reference", "out/reference.json"]
    assert optimize.main(again) == 0
    assert Path("again/reference.json").read_text() == Path("out/reference.json").read_text()


def test_optimize_gives_no_speed_figure_when_the_gate_fails(monkeypatch, capsys):
    wrong = CORRECT | {"error": lambda context, decode, batch: 0.5}
    launches = stand_in_launcher.install(monkeypatch, stock=CORRECT, patched=wrong)
    assert optimize.main(["--model", "m", *SINGLE]) == 1
    printed = capsys.readouterr()
    assert "failed the gate" in printed.err
    assert not re.search("tokens/s|tok/s|TPOT", printed.out)
    assert not {"results.json", "report.html"} & {path.name for path in Path("out").iterdir()}
    assert not launches.running


def test_vllm_takes_every_request_of_the_gate_and_the_gate_reads_vllms_answers():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import (
        CompletionRequest,
        CompletionResponseChoice,
    )
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeCompletionRequest

    def as_vllm_sends_it(choice):
        parsed = CompletionResponseChoice.model_validate(choice)
        assert not parsed.model_extra and not parsed.logprobs.model_extra
        choice.update(parsed.model_dump())

    with serving(context=400, tamper=as_vllm_sends_it) as server:
        recorder.record(Client(server.url), "server")
        checks = sanity.run_checks(Client(server.url), synthetic=False)
        assert "failed" not in [check.outcome for check in checks]
    classes = {
        "/v1/completions": CompletionRequest,
        "/v1/chat/completions": ChatCompletionRequest,
        "/tokenize": TokenizeCompletionRequest,
    }
    assert {path for path, body in server.requests if body} == set(classes)
    for path, body in server.requests:
        if body:
            assert not classes[path].model_validate(body).model_extra
