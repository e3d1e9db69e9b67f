"""glmpatch bench, on local servers."""

import contextlib
import gc
import itertools
import json
import re
from pathlib import Path

import pytest

import glmpatch
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import command, load, report, streams, sweep, tables, workloads
from glmpatch.evaluation.benchmark.results import Results, Run, Side
from glmpatch.evaluation.benchmark.streams import Request, Stream
from glmpatch.evaluation.benchmark.workloads import Workload
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate import recorder, sanity
from glmpatch.evaluation.prompt_layouts import prompts_in
from glmpatch.serving.settings_file import SettingsFile
from support import modelled_load, stand_in_launcher
from support.launching import write_model
from support.openai_server import serving

QUICK = ["--quick", "--repeats", "2", "--out", "out"]
SINGLE = [*QUICK, "--workloads", "single"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, few_plots):
    monkeypatch.chdir(tmp_path)
    write_model(Path("m"))


def stored(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


def prompts_sent(server):
    return [
        body["prompt"] for _, body in server.requests if body.get("stream") and "prompt" in body
    ]


def test_every_workload_runs_and_no_run_repeats_a_prompt():
    Path("mine.jsonl").write_text('{"prompt": "my own words"}\r\n', encoding="utf-8-sig")
    with serving(context=300_000, api_key="k", token_delay_s=0.001) as server:
        words = ["--url", server.url, "--api-key", "k", "--prompts", "mine.jsonl", *QUICK]
        assert command.main([*words, "--repeats", "1", "--price-per-hour", "36"]) == 0
    (side,) = stored()["sides"].values()
    assert list(side["runs"]) == list(workloads.NAMES)
    sent = prompts_sent(server)
    assert len(set(sent)) == len(sent)
    assert max(map(len, sent)) > 256 * 1024
    assert any(
        body["messages"][0]["content"].endswith("my own words")
        for _, body in server.requests
        if "messages" in body
    )
    figures = side["runs"]["c4"][0]["figures"]
    assert (figures["input_tokens"], figures["output_tokens"]) == (4 * 512, 4 * 32)
    assert figures["latency_p99_ms"] >= figures["latency_mean_ms"] > figures["ttft_p50_ms"] + 16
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


def test_an_agents_context_grows_turn_by_turn_in_requests_that_vllm_takes():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    agent = Workload("w", 2, 2, 50, 4, shared_tokens=100, turns=3, tool_tokens=30, pause_s=0.01)
    with serving() as server:
        figures = load.measure(Client(server.url), agent, agent.requests(1, 1.0))
    assert figures["output_tokens"] == 2 * 3 * 4
    chats = [body for _, body in server.requests if "messages" in body]
    assert len({chat["messages"][0]["content"] for chat in chats}) == 1
    for task in {chat["messages"][1]["content"] for chat in chats}:
        turns = [chat["messages"] for chat in chats if chat["messages"][1]["content"] == task]
        assert [turn[-1]["role"] for turn in turns] == ["user", "tool", "tool"]
        assert all(later[:-2] == turn for turn, later in itertools.pairwise(turns))
    parsed = ChatCompletionRequest.model_validate(chats[-1])
    assert parsed.tools and not parsed.model_extra


def test_a_logged_chat_is_replayed_with_its_roles_its_tools_and_its_length():
    call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is here?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "a.txt"},
    ]
    tools = [{"type": "function", "function": {"name": "ls", "description": "List."}}]
    logged = {"messages": messages, "tools": tools, "max_tokens": 900}
    Path("log.jsonl").write_text(json.dumps(logged))
    with serving() as server:
        words = [
            "--url",
            server.url,
            "--prompts",
            "log.jsonl",
            "--workloads",
            "own",
            "--out",
            "out",
        ]
        assert command.main([*words, "--repeats", "2"]) == 0
        Path("log.jsonl").write_text(json.dumps(logged | {"tools": []}))
        assert command.main(words) == 1
    *_, first, second = (body for _, body in server.requests if "messages" in body)
    label = first["messages"][0]["content"].removesuffix("Be brief.")
    assert (first["messages"][1:], first["max_tokens"]) == (messages[1:], 900)
    assert first["tools"][0]["function"] == {"name": "ls", "description": f"{label}List."}
    assert label not in json.dumps(second).replace("\\n", "\n")


def test_long_prefills_report_their_own_ttft_and_the_stalls_that_they_cause():
    answers = [
        Stream(0.0, [0.5, 0.75, 1.0, 3.25, 3.5], output_tokens=7),
        Stream(0.0, [0.1], output_tokens=1),
        Stream(1.0625, [3.0625], output_tokens=1),
    ]
    metrics = load.timed(answers, long_prefills=1)
    assert [metrics[f"{name}_p50_ms"] for name in ("ttft", "itl", "tpot")] == [2000, 2250, 500]


def test_token_ids_arrive_on_time_and_after_the_answers_that_they_wait_for():
    requests = [
        Request([97] * 20, 5),
        Request([98] * 30, 3, delay=0.3),
        Request([99], 2, delay=0.2, after=0),
        Request([100], 2, after=0),
    ]
    with serving(token_delay_s=0.01) as server:
        first, late, paused, eager = streams.send(Client(server.url), requests)
        with pytest.raises(GlmpatchError, match=r"1 of 1 requests failed: .* too long"):
            streams.send(Client(server.url), [Request([97] * 9000, 5)])
    assert [(len(each.chunks), each.input_tokens) for each in (first, late)] == [(5, 20), (3, 30)]
    assert late.sent >= 0.3
    assert first.chunks[-1] <= eager.sent < first.chunks[-1] + 0.2 <= paused.sent


def side(baseline=None, visit=None, **tpots):
    runs = {
        name: [
            Run(seed=0, figures={"tpot_p50_ms": t, "output_tokens_per_s": 1e3 / t}, visit=visit)
            for t in ts
        ]
        for name, ts in tpots.items()
    }
    return Side(runs=runs, baseline=baseline)


def test_with_unknown_drift_a_ratio_has_the_range_of_the_runs():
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


def test_the_report_is_self_contained_and_keeps_foreign_text_as_text(plots):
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
    old = side(None, 1, won=[9, 10, 11], lost=[4, 5, 6], close=[4, 6, 5], once=[9])
    new = side("old", 1, won=[4.5, 5, 5.51], lost=[8, 10, 12.01], close=[4, 5, 4], once=[1])
    sides = {"old": old, "new": new, "bad": Side(error="no start:\nout of memory")}
    results = Results(settings={"quick": True, "price_per_hour": 50.0}, environment={}, sides=sides)
    table, _ = tables.ratio_tables(results)
    assert [row[4].verdict for row in table.rows[:4]] == ["better", "worse", "unclear", "unclear"]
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
    assert "alternated with its baseline" in Path("out/report.html").read_text()
    assert "the drift is unknown" in Path("again/report.html").read_text()


def test_servers_that_are_both_up_take_turns_so_that_drift_is_no_gain(monkeypatch, capsys):
    order = []
    modelled_load.install(monkeypatch, lambda c: order.append(c.url) or 100 * 1.05 ** len(order))
    with serving() as ours, serving() as rival:
        words = ["--url", ours.url, "--baseline", rival.url, *SINGLE, "--repeats", "4"]
        assert command.main(words) == 0
    assert order[2:] == [rival.url, ours.url, ours.url, rival.url] * 2
    assert "shows no clear difference" in capsys.readouterr().out


def test_a_rival_that_fails_costs_no_start(monkeypatch):
    launches = stand_in_launcher.install(monkeypatch)
    with serving(api_key="right") as rival:
        assert command.main(["--model", "m", "--baseline", rival.url, "--sweep", *SINGLE]) == 1
    assert not launches.started
    assert "401" in stored()["sides"][f"{rival.url} (baseline)"]["error"]


def test_results_of_the_first_format_serve_as_a_baseline_but_are_not_added_to(capsys):
    old = Results(settings={"quick": True}, environment={}, sides={"old": side(single=[1, 2])})
    Path("old").mkdir()
    Path("old/results.json").write_text(old.model_dump_json().replace("benchmark/2", "benchmark/1"))
    with serving() as server:
        assert command.main(["--url", server.url, *SINGLE, "--baseline", "old"]) == 0
        assert command.main(["--url", server.url, *SINGLE, "--out", "old"]) == 1
    assert "tpot_p50_ms" in stored()["comparisons"][server.url]["geometric_mean"]
    assert "can only be a --baseline" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"stream_cut": 1},
        {"stream_cut": 2},
        {"finish_reason": None},
        {"finish_reason": "abort"},
        {"finish_reason": "error"},
    ],
)
def test_a_chat_that_ends_early_is_not_measured(options):
    ((prompt, _),) = prompts_in("Name a prime.", "line 1", [])
    (workload,) = workloads.select(["own"], [prompt], quick=False)
    with serving(**options) as server, pytest.raises(GlmpatchError, match="broke off"):
        load.measure(Client(server.url), workload, workload.requests(1, 4.0))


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
    monkeypatch.setattr(streams, "_REQUEST_TIMEOUT_S", 0.2)
    with serving(token_delay_s=0.2) as server:
        assert command.main(["--url", server.url, *SINGLE]) == 1
    gc.collect()
    assert "did not end within 0.2 s" in capsys.readouterr().err
    assert "Unclosed" not in caplog.text


def test_a_sweep_survives_a_bad_point_and_resumes_only_what_is_missing(monkeypatch, capsys, plots):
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
    assert "The knee" in page

    assert command.main([*words, "--", "--seed", "1"]) == 1
    assert "other settings (arguments)" in capsys.readouterr().err


@pytest.mark.parametrize("published_ms", [120, 200])
def test_the_better_of_two_stock_servers_runs_before_and_after(monkeypatch, capsys, published_ms):
    def latency_ms(args, env):
        return (150 if args == mine else published_ms) if env else 100

    launches = stand_in_launcher.install(monkeypatch)
    modelled_load.by_settings(monkeypatch, launches, latency_ms)
    mine = ["--max_num_seqs", "8"]
    words = ["--model", "m", "--baseline", "stock", *SINGLE, "--repeats", "6", "--", *mine]
    assert command.main(words) == 0
    same, published, ours, closing = launches.started
    assert (same, ours) == (("stock", mine), ("patched", mine))
    assert published[1][:4] == [*mine, "--max-num-batched-tokens=16384", "--spec-tokens=5"]
    assert closing == (published if published_ms < 150 else same)
    printed = capsys.readouterr().out
    assert re.search(rf"glmpatch is faster than .*: {min(published_ms, 150) / 100:.2f}x", printed)
    assert "Active in glmpatch: kernels: moe (1 to 64 tokens)" in printed
    assert stored()["environment"]["glmpatch"] == glmpatch.__version__
    assert command.main(words) == 0
    assert len(launches.started) == 4


def test_stock_against_itself_is_called_that_and_claims_no_gain(monkeypatch, capsys):
    launches = stand_in_launcher.install(monkeypatch, kernels=False)
    modelled_load.by_settings(monkeypatch, launches, lambda args, env: 200 if env else 100)
    assert command.main(["--model", "m", "--baseline", "stock", *SINGLE, "--repeats", "6"]) == 0
    for shown in (capsys.readouterr().out, page := Path("out/report.html").read_text()):
        assert "this compares stock vLLM with itself" in shown
        assert "moe: stock: expert parallelism is on" in shown
    assert '<td class="better">' not in page


@pytest.mark.parametrize(
    "change",
    [
        lambda words, setenv: words.append("4"),
        lambda words, setenv: Path("c.yaml").write_text("max-num-seqs: 4"),
        lambda words, setenv: Path("chat.jinja").write_text("other"),
        lambda words, setenv: write_model(Path("m"), hidden_size=64),
        lambda words, setenv: setenv("GLMPATCH_PASSING_SHARE", "0.5"),
        lambda words, setenv: setenv("VLLM_USE_DEEP_GEMM", "0"),
    ],
)
def test_the_same_folder_is_refused_under_any_other_setting(monkeypatch, capsys, change):
    stand_in_launcher.install(monkeypatch)
    Path("c.yaml").write_text("max-num-seqs: 8")
    Path("chat.jinja").write_text("one")
    words = ["--model", "m", *SINGLE, "--", "--config", "c.yaml", "--chat-template", "chat.jinja"]
    words += ["--api-key", "k", "--cudagraph-capture-sizes", "8"]
    assert command.main(words) == 0
    before = stored()
    change(words, monkeypatch.setenv)
    assert command.main(words) == 1
    assert "other settings" in capsys.readouterr().err
    assert stored() == before


def test_a_running_server_is_resumed_only_if_it_has_not_restarted(capsys):
    with serving() as server:
        words = ["--url", server.url, *SINGLE]
        assert [command.main(words), command.main([*words, "--repeats", "3"])] == [0, 0]
        assert len(stored()["sides"][server.url]["runs"]["single"]) == 3
        server.started = 2.0
        assert command.main(words) == 1
        server.started = None
        assert [command.main([*words, "--out", "silent"]) for _ in range(2)] == [0, 1]
    assert "does not say whether it has been restarted" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        ["--", "--api-key", "one", "SECRET"],
        ["--", "--api-k=SECRET"],
        ["--", "--hf_tok", "SECRET"],
        ["--", "--config", "c.yaml"],
        ["--", "--settings", "s.json"],
        ["--", "--model-loader-extra-config", '{"s3_secret_access_key": "SECRET"}'],
        ["--", "--model-loader-extra-config.password", "SECRET"],
        ["--", "--otlp-traces-endpoint", "https://me:SECRET@127.0.0.1/?sig=SECRET"],
        ["--sweep", "hf-token=SECRET,b"],
        ["--baseline", "htp://me:SECRET@127.0.0.1"],
        ["--hf-token", "SECRET"],
    ],
)
def test_no_key_reaches_a_file_or_a_message(monkeypatch, capsys, words):
    launches = stand_in_launcher.install(monkeypatch)
    monkeypatch.setenv("VLLM_API_KEY", "SECRET" if words[0] != "--" else "another")
    Path("c.yaml").write_text("api-key: SECRET")
    stored_variables = {"GLMPATCH_MIRROR": "https://me:SECRET@127.0.0.1/", "GLMPATCH_KEY": "SECRET"}
    SettingsFile(environment=stored_variables).save(Path("s.json"))
    for folder in ("out", "failed"):
        with contextlib.suppress(SystemExit):
            command.main(["--model", "m", *SINGLE, "--out", folder, *words])
        launches.options_for = quoting_the_arguments
    written = [path.read_text() for path in Path().glob("*/*") if path.parent.name != "m"]
    assert "SECRET" not in "".join([*written, *capsys.readouterr()])


def quoting_the_arguments(args, env):
    raise GlmpatchError(f"From its log: {args}")


def test_a_key_that_a_server_repeats_is_hidden(capsys):
    with serving(api_key="right") as server:
        assert command.main(["--url", server.url, "--api-key", "SECRET", *SINGLE]) == 1
    assert "Unauthorized: Bearer ***" in stored()["sides"][server.url]["error"]
    assert "SECRET" not in "".join(capsys.readouterr())


def test_an_error_is_stored_without_secrets_and_privately_if_it_may_quote_a_prompt(monkeypatch):
    def refuse(client):
        raise ServerError("it repeats hush-hush-1 and my own words")

    stand_in_launcher.install(monkeypatch)
    modelled_load.install(monkeypatch, refuse)
    Path("mine.txt").write_text("my own words")
    words = ["--model", "m", "--prompts", "mine.txt", *SINGLE, "--", "--hf-token=hush-hush-1"]
    assert command.main(words) == 1
    for path in (Path("out/results.json"), Path("out/report.html")):
        assert "it repeats *** and my own words" in path.read_text()
        assert path.stat().st_mode & 0o077 == 0


def test_a_sweep_takes_patches_and_our_variables(monkeypatch):
    launches = stand_in_launcher.install(monkeypatch)
    monkeypatch.setenv("GLMPATCH_DISABLE", "moe,indexer")
    sweeps = ["--sweep", "moe=on,off", "--sweep", "GLMPATCH_PASSING_SHARE=0.5"]
    assert command.main(["--model", "m", *sweeps, *SINGLE]) == 0
    assert launches.started == [("patched", [])] * 2
    assert launches.environments == [
        {"GLMPATCH_PASSING_SHARE": "0.5", "GLMPATCH_ENABLE": "moe", "GLMPATCH_DISABLE": "indexer"},
        {"GLMPATCH_PASSING_SHARE": "0.5", "GLMPATCH_ENABLE": "", "GLMPATCH_DISABLE": "indexer,moe"},
    ]


def test_sweeps_combine_and_take_json_and_switches():
    points = sweep.points(['kernel_config=[{"a": 1, "b": 2}]', "async-scheduling=true, false"])
    assert list(map(sweep.arguments, points)) == [
        ['--kernel-config={"a": 1, "b": 2}', "--async-scheduling"],
        ['--kernel-config={"a": 1, "b": 2}', "--no-async-scheduling"],
    ]
    for bad in (
        "seed",
        "seed=1,,2",
        "seed=[1",
        "moe=maybe",
        "GLMPATCH_ENABLE=mo",
        "api-key=a,b",
        "GLMPATCH_FALLBACK=1",
        "GLMPATCH_NO_SUCH=1",
        "GLMPATCH_PASSING_SHARE=2",
        "max-num-batched-tokens=2,048",
    ):
        with pytest.raises(GlmpatchError):
            sweep.points([bad])


def test_a_bad_value_late_in_a_sweep_is_refused_before_any_start(monkeypatch, capsys):
    launches = stand_in_launcher.install(monkeypatch)
    assert command.main(["--model", "m", "--sweep", "max-num-seqs=8,l6"]) == 1
    assert "takes a number, not 'l6'" in capsys.readouterr().err
    assert not launches.started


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
    others = {"/v1/messages", "/v1/responses"}  # test_clients.py sends these to vLLM's own app.
    assert {path for path, body in server.requests if body} == set(classes) | others
    for path, body in server.requests:
        if path in classes:
            assert not classes[path].model_validate(body).model_extra
