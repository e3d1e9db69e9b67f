"""Requests with no log-probabilities: a right sampler passes, and a wrong one fails."""

import math
import random
from dataclasses import replace

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder, sample_checks
from glmpatch.evaluation.gate.measures import Distance
from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.recording import Recording, Sample
from glmpatch.evaluation.gate.samples import with_samples
from glmpatch.evaluation.gate.verdict import judge, reference_failures
from support import openai_server
from support.openai_server import serving

PROMPTS = PromptSet({"text": [97, 98, 99]}, [Batch("short", [("text", 3)])])
LEAST_NOISE = Distance(drift=0, kl=0, flipped=0.025, lost=0)


def recorded(**options):
    with serving(**options) as server:
        client = Client(server.url)
        return with_samples(client, recorder.record_prompts(client, "a server", PROMPTS))


@pytest.fixture(scope="module")
def reference():
    return recorded()


def test_a_right_server_passes_with_other_draws_and_against_an_old_recording(reference, tmp_path):
    candidate = recorded(seed=1)
    candidate.save(tmp_path / "candidate.json")
    assert Recording.load(tmp_path / "candidate.json") == candidate
    assert candidate.samples != reference.samples
    old = reference.model_copy(update={"samples": []})
    for verdict in (judge(reference, candidate), judge(old, candidate)):
        assert verdict.passed, str(verdict)
        assert [row.tokens for row in verdict.sampling] == [160] * 8
    assert not judge(old, recorded(imposed={"temperature": 0})).passed
    assert "did not say which tokens" in judge(reference, old).failures[0]


def test_the_requests_are_those_that_a_graph_serves():
    with serving() as server:
        with_samples(Client(server.url), recorded())
    *plain, scoring = (body for path, body in server.requests if path.endswith("completions"))
    assert not any("logprobs" in body for body in plain)
    assert {body["temperature"] for body in plain[:8]} == {0, 1}
    assert {body["top_p"] for body in plain[8:]} == {0.8, 1}
    assert (len(plain), len(scoring["prompt"])) == (16, 16)


@pytest.mark.parametrize(
    ("imposed", "kinds"),
    [
        ({"temperature": 0}, {"sampled at temperature 1"}),
        ({"temperature": 1, "top_p": 1}, {"greedy", "chat", "sampled at temperature 0.6"}),
    ],
)
def test_stale_settings_fail_and_are_located(reference, imposed, kinds):
    wrong = recorded(imposed=imposed)
    failed = {
        row.kind.partition(" and")[0] for row in judge(reference, wrong).sampling if not row.passed
    }
    assert failed >= kinds


def test_a_reference_that_samples_wrongly_vouches_for_nothing():
    assert "samples wrongly" in reference_failures(recorded(imposed={"temperature": 9}))[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinks_in": "content"}, "begins in content, and the reference's in reasoning"),
        ({"template": "<{role}> {content}"}, "the prompt became other tokens"),
    ],
)
def test_a_chat_is_compared_with_the_references(reference, options, message):
    (failure,) = judge(reference, recorded(**options)).failures
    assert message in failure


def test_a_chat_that_loses_text_fails(reference, monkeypatch):
    reply = openai_server._reply

    def shortened(*args):
        return {name: text and text[:-1] for name, text in reply(*args).items()}

    monkeypatch.setattr(openai_server, "_reply", shortened)
    failures = judge(reference, recorded()).failures
    assert len(failures) == 4
    assert all("chat: the answer" in failure for failure in failures)


def test_text_is_judged_only_up_to_markup():
    sample = Sample("chat", fields={"reasoning": "a b", "content": "c"}, spelling="a b</think> c")
    assert not list(sample_checks.text_failures([], [sample]))
    assert list(sample_checks.text_failures([], [replace(sample, fields={"content": "c"})]))


def drawn(kind, spread, rng):
    """160 tokens from rounded logits, scored with other noise, as on synthetic weights."""
    logprobs, top = [], []
    for _ in range(160):
        logits = [rng.gauss(0, spread) for _ in range(60)]
        decode, prefill = ([round((z + rng.gauss(0, 0.07)) * 8) / 8 for z in logits] for _ in "ab")
        ranked = dict(sorted(enumerate(decode), key=lambda pair: -pair[1]))
        token = openai_server._draw(ranked, vars(kind), rng)
        total = math.log(sum(map(math.exp, prefill)))
        logprobs.append(prefill[token] - total)
        top.append(sorted(each - total for each in prefill)[-5:])
    return replace(kind, logprobs=logprobs, top=top)


@pytest.mark.parametrize("spread", [0.05, 1, 4, 12])
@pytest.mark.parametrize("kind", [Sample("a"), Sample("b", 1.0), Sample("c", 0.6, 0.8)])
def test_flat_or_peaked_distributions_with_ties_raise_no_alarm(kind, spread):
    rng = random.Random(0)
    runs = [sample_checks.compare([], [drawn(kind, spread, rng)], LEAST_NOISE) for _ in range(8)]
    assert all(row.passed for rows in runs for row in rows)
    for rows in zip(*runs, strict=True):
        excess = [(row.expected[0] - row.measured, row.measured - row.expected[1]) for row in rows]
        assert max(sum(side) / len(rows) for side in zip(*excess, strict=True)) < 0.04
