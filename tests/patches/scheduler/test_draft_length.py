"""The default draft length against a fixed 3, on vLLM's scheduler, while prompts keep arriving."""

import random

import pytest

from bench.scheduler import workloads
from bench.scheduler.workloads import ACCEPTANCE, Trace
from support.scheduling import engine_with

PUBLISHED, ENDS_EARLY = ACCEPTANCE["published"], (0.9, 0.8, 0.7)
HIGH = tuple(0.88**position for position in range(1, 8))
SECONDS = 20


def tokens_a_second(engine, users, prompt_tokens, rate, chances):
    """Of users who decode beside uneven prompts. Each of `chances` has a part of the time."""
    rng, arrival = random.Random(0), 0.0
    streams = [engine.add(Trace(index * 1e-3, 64, 50_000)) for index in range(users)]
    while engine.now < SECONDS:
        engine.acceptance = chances[int(engine.now / SECONDS * len(chances))]
        while arrival <= engine.now:
            engine.add(Trace(arrival, round(prompt_tokens * rng.uniform(0.7, 1.3)), 1))
            arrival += rng.uniform(0.5, 1.5) / rate
        engine.step()
    return sum(each.num_output_tokens for each in streams) / engine.now


@pytest.mark.parametrize(
    ("users", "prompt_tokens", "rate", "chances", "least"),
    [
        (60, 128, 25, [PUBLISHED], 0.97),  # every step holds a prompt
        (40, 40, 60, [ENDS_EARLY], 0.97),
        (16, 600, 6, [HIGH, ENDS_EARLY[:2]] * 2, 0.97),
        (32, 6000, 0.5, [ENDS_EARLY], 0.97),
        (4, 100, 30, [HIGH], 1.3),  # the host bounds these steps, so drafts are nearly free
        (4, 30_000, 0.5, [HIGH], 1.3),  # prompts fill every step
        (12, 6000, 0.3, [HIGH], 1.05),
    ],
)
def test_it_keeps_up_with_a_fixed_length_and_gains_where_drafts_are_accepted(
    monkeypatch, users, prompt_tokens, rate, chances, least
):
    monkeypatch.setattr(workloads, "REQUEST_GRAPHS", (*workloads.REQUEST_GRAPHS, 48, 64))
    room = {"max_num_seqs": 64, "blocks": 10_000}
    fixed = engine_with(drafts=3, **room)
    default = engine_with("draft_length", drafts=7, usual_drafts=3, **room)
    load = users, prompt_tokens, rate, chances
    assert tokens_a_second(default, *load) > least * tokens_a_second(fixed, *load)
