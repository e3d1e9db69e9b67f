import contextlib
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.scheduler import __main__ as command
from bench.scheduler import report, serving, step_costs
from bench.scheduler.workloads import DRAFT_SETTINGS, LARGEST, RIVALS, STEERED, Trace, score
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client
from glmpatch.scheduling.records import SCHEDULER_PATCHES
from glmpatch.serving.process import running_server
from support import gpu_serving, openai_server


def test_a_request_must_meet_both_limits():
    smooth, late, stalled = [0.5, 0.6, 0.7], [1.5, 1.6, 1.7], [0.5, 0.6, 2.0]
    scores = score([Trace(0, 100, 3, times) for times in (smooth, late, stalled)])
    assert (scores["within_limits"], scores["output_tokens_per_s"]) == (1, 4.5)


def test_the_verdict_is_against_the_best_rival_and_needs_them_all(tmp_path):
    def loads(within):
        figures = {"output_tokens_per_s": 50, "itl_p99_ms": 100, "ttft_max_ms": 900}
        return dict.fromkeys(("mixed", "lone"), figures | {"within_limits": within})

    scores = {STEERED.name: loads(110)} | {rival.name: loads(50) for rival in RIVALS[1:]}
    assert ["p99" in line for line in report.verdicts(scores)] == [True]
    scores[LARGEST.name] = {"lone": loads(1)["lone"]}
    scores[RIVALS[0].name] = loads(100)
    assert [line.split()[0] for line in report.verdicts(scores)] == ["MISSED", *["met"] * 3]
    report.plot(scores, "A GPU", tmp_path / "plot.svg")
    assert STEERED.name in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("tokens", "measured_ms"), [(1, 5.30), (6, 7.85), (32, 17.37), (8192, 812.7)]
)
def test_the_modelled_gpu_takes_as_long_as_an_h200_did(tokens, measured_ms):
    seconds = step_costs.seconds(tokens, tokens, tokens * 4096)
    assert 1e3 * seconds == pytest.approx(measured_ms, rel=0.01)


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Runs the command on stand-ins for the launcher, and lists what they were made to do."""
    log = []

    @contextlib.contextmanager
    def stand_in(model, *, args, env, log_path, cancel):
        name, enabled = log_path.stem, set(env["GLMPATCH_ENABLE"].split(","))
        enabled |= {patch.name for patch in SCHEDULER_PATCHES if patch.default_on}
        enabled -= set(env["GLMPATCH_DISABLE"].split(","))
        while not Path(env["BENCH_GPU_IS_FREE"]).exists():
            if cancel.wait(0.01):
                raise GlmpatchError("the start was cancelled")
        patches = {
            patch.name: {"state": "applied" if patch.name in enabled else "off", "declined": []}
            for patch in SCHEDULER_PATCHES
        }
        log.append(("up", name))
        yield SimpleNamespace(url=name, receipts=lambda: [{"patches": patches}])
        log.append(("down", name))

    def send(url, traces):
        for trace in traces:
            trace.times = [trace.arrival + 0.1, trace.arrival + 0.2]

    def client(url):
        return SimpleNamespace(request=lambda _, call: log.append((*call["args"], url)))

    for name, value in {"running_server": stand_in, "send": send, "Client": client}.items():
        monkeypatch.setattr(serving, name, value)
    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: 100 * len(log)))
    monkeypatch.setattr("glmpatch.tuning.case.first_gpu", lambda: SimpleNamespace(name="NVIDIA X"))
    monkeypatch.setattr("glmpatch.checkpoint.synth.write_checkpoint", lambda *_: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return log


def test_a_run_stops_in_time_and_the_next_goes_on_from_there(tmp_path, monkeypatch, capsys, events):
    names = [setting.name for setting in (STEERED, *RIVALS)]
    monkeypatch.setattr("sys.argv", ["", "--only", *names, "--minutes=4", f"--out={tmp_path}"])
    assert (command.main(), len(events)) == (0, 2)
    assert "Run it again" in capsys.readouterr().out
    sys.argv.append("--minutes=60")
    assert command.main() == 0
    assert "within_limits over the best" in capsys.readouterr().out
    # One server has the GPU at a time, and none is measured twice.
    assert events == [(event, name) for name in names for event in ("up", "down")]
    rows = json.loads((tmp_path / "scheduler-x.json").read_text())
    assert [row["setting"] for row in rows if row["case"] == "scheduler/busy"] == names


def test_results_of_older_loads_are_kept_but_not_counted(tmp_path, monkeypatch, events):
    old = {"case": "scheduler/mixed", "setting": STEERED.name, "format": 1, "within_limits": 111}
    (path := tmp_path / "scheduler-x.json").write_text(json.dumps([old]))
    monkeypatch.setattr("sys.argv", ["", "--only", STEERED.name, f"--out={tmp_path}"])
    assert command.main() == 0
    first, *new = json.loads(path.read_text())
    assert first == old
    assert [row["case"] for row in new] == [f"scheduler/{n}" for n in ("mixed", "busy", "lone")]


def test_one_setting_can_be_measured_alone(tmp_path, events):
    assert list(serving.measure(tmp_path, LARGEST, [], tmp_path / "one.log")) == ["lone"]
    assert events == [("up", "one"), ("down", "one")]


def test_paired_servers_start_together_and_acceptance_needs_no_start(tmp_path, monkeypatch, events):
    monkeypatch.setattr("sys.argv", ["", "--only", "*-k5", "--paired", f"--out={tmp_path}"])
    assert command.main() == 0
    kinds = ["up", "up", *["published", "collapsed"] * 2, "down", "down"]
    assert [event for event, _ in events] == kinds


def test_taking_turns_cancels_a_host_that_slows_down(tmp_path, monkeypatch, capsys, events):
    slowdown = (1.01**sent for sent in itertools.count())

    def send(url, traces):
        seconds = next(slowdown) * (1 if url.startswith("glmpatch") else 1.5)
        for trace in traces:
            trace.times = [seconds]

    monkeypatch.setattr(serving, "send", send)
    monkeypatch.setattr("sys.argv", ["", "--only", "*-k2", f"--out={tmp_path}"])
    assert command.main() == 0  # these rows must not pass for turns
    events.clear()
    monkeypatch.setattr("sys.argv", ["", "turns", "--minutes=600", f"--out={tmp_path}"])
    assert command.main() == 0
    verdicts = [line for line in capsys.readouterr().out.splitlines() if line.startswith("met")]
    assert [("turns_b" in line, ": 1.500 (" in line) for line in verdicts] == [(True, True)] * 6
    up = list(itertools.accumulate({"up": 1, "down": -1}.get(event, 0) for event, _ in events))
    assert (max(up), up[-1]) == (2, 0)
    assert events.count(("up", "glmpatch-published-k5")) == 1
    assert ("collapsed", "glmpatch-published-k5") in events
    events.clear()
    assert (command.main(), events) == (0, [])


def test_streams_are_timed_from_their_arrival_and_a_refusal_is_an_error():
    traces = [Trace(0, 20, 5), Trace(0.3, 30, 3)]
    with openai_server.serving() as server:
        serving.send(server.url, traces)
        with pytest.raises(GlmpatchError, match="got 0 of 5 tokens"):
            serving.send(server.url, [Trace(0, 9000, 5)])
    assert [len(trace.times) for trace in traces] == [5, 3]
    assert traces[1].times[0] >= 0.3


@pytest.mark.gpu
def test_a_steered_server_has_graphs_for_every_length_and_shows_its_decisions(tmp_path_factory):
    with running_server(
        str(gpu_serving.checkpoint(tmp_path_factory, "mini-rank")),
        args=[
            *serving.server_args(DRAFT_SETTINGS[-1]),
            "--max-model-len=24576",
        ],
        env={"GLMPATCH_ENABLE": "timed_chunks,short_first,draft_length"},
        log_path=gpu_serving.output_folder(tmp_path_factory, "scheduler") / "server.log",
        timeout_s=gpu_serving.START_TIMEOUT_S,
    ) as server:
        serving.send(server.url, [Trace(0, 100, 500), Trace(0.1, 20_000, 4), Trace(0.2, 50, 200)])
        page = Client(server.url).request("/metrics").decode()
        notes = server.receipts()[-1]["patches"]["draft_length"]["notes"]
    assert notes["full_graphs_up_to_requests"] == dict.fromkeys("01235", 32)
    assert all(f"\nglmpatch:{name} " in page for name in ("chunk_tokens", "draft_length"))
