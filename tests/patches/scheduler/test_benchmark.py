import pytest

from bench.scheduler import __main__ as command
from bench.scheduler import agents, agents_served, report, serving
from bench.scheduler.calls import Call, Outcome
from bench.scheduler.workloads import (
    DRAFT_SETTINGS,
    LARGEST,
    RIVALS,
    STEERED,
    VERSION,
    Trace,
    score,
    score_turns,
)
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client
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


def test_results_of_older_loads_are_not_counted():
    old = {"case": "scheduler/mixed", "setting": "a", "within_limits": 111}
    new = {"case": "scheduler/busy", "setting": "a", "loads": VERSION}
    assert command._scores([old, new]) == {"a": {"busy": new}}


def test_settings_that_differ_only_in_acceptance_share_a_server():
    settings = [STEERED, *(each for each in DRAFT_SETTINGS if each.drafts == 5)]
    assert [len(each) for each in command._rounds(settings, paired=False)] == [1, 2, 2]
    assert [len(each) for each in command._rounds(settings, paired=True)] == [1, 4]


def test_taking_turns_cancels_a_host_that_slows_down():
    scores = score_turns(fixed=[100, 50, 20], steered=[150, 75, 30])
    assert (scores["steered_percent"], scores["percent_error"]) == pytest.approx((150, 0))


def test_streams_are_timed_from_their_arrival_and_a_refusal_is_an_error():
    traces = [Trace(0, 20, 5), Trace(0.3, 30, 3)]
    with openai_server.serving() as server:
        serving.send(server.url, traces)
        with pytest.raises(GlmpatchError, match="got 0 of 5 tokens"):
            serving.send(server.url, [Trace(0, 9000, 5)])
    assert [len(trace.times) for trace in traces] == [5, 3]
    assert traces[1].times[0] >= 0.3


def test_a_call_waits_for_the_one_that_it_follows():
    calls = [Call([97] * 20, 5, 0), Call([97] * 30, 3, 0.4, after=0)]
    with openai_server.serving() as server:
        first, second = agents_served.send_calls(server.url, calls, pace=0.5)
    assert second.first_token > second.arrival == pytest.approx(first.end + 0.2)


def test_a_turn_is_late_by_its_new_tokens_and_not_by_its_history():
    calls = [Call([1] * 10, 1, 0), Call([1] * 8010, 11, 0, 0), Call([1] * 8110, 11, 0, 1)]
    outcomes = [Outcome(0, 1, 1, 0), Outcome(0, 2.9, 3.8, 0), Outcome(0, 1.1, 2, 0)]
    scores = [agents.score(calls, outcomes, pace) for pace in (1, 0.5)]
    assert [(each["late"], each["slow"]) for each in scores] == [(1, 0), (2, 2)]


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
