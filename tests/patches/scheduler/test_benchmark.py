import pytest

from bench.scheduler import agents, agents_served, serving
from bench.scheduler.calls import Call, Outcome
from bench.scheduler.workloads import (
    Trace,
)
from glmpatch.errors import GlmpatchError
from support import openai_server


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
