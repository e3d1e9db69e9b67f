import itertools
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmpatch.patches.scheduler.cost import CostModel, Step, StepTimer
from glmpatch.patches.scheduler.drafts import DraftPolicy
from glmpatch.patches.scheduler.lengths import max_requests
from glmpatch.patches.scheduler.passing import PassingPolicy, Prompt


def test_the_policies_import_no_vllm():
    modules = ", ".join(f"glmpatch.patches.scheduler.{name}" for name in ("passing", "drafts"))
    script = f"import sys, {modules}; assert not {{'vllm', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_stall_barely_moves_the_fit():
    model = CostModel(size=2, memory=64)
    for size in [1.0, 2.0, 4.0] * 10:
        model.observe((1.0, size), 0.01 + 0.02 * size)
    model.observe((1.0, 2.0), 30.0)
    assert model.predict((1.0, 8.0)) == pytest.approx(0.17, rel=0.01)


@pytest.mark.parametrize("place", [0, 1, 2, 3, 60])
def test_a_step_that_seems_to_take_no_time_barely_moves_the_fit(place):
    model = CostModel(size=2, memory=512)
    for index, size in enumerate([1.0, 2.0, 4.0] * 24):
        model.observe((1.0, size), 0.0003 if index == place else 0.01 + 0.02 * size)
    assert model.predict((1.0, 2.0)) == pytest.approx(0.05, rel=0.05)


def test_only_a_step_that_was_queued_behind_another_is_timed():
    timer = StepTimer()
    timer.submitted("a")
    timer.submitted("b")
    assert timer.completed(10) == ("a", None)
    assert timer.completed(13) == ("b", 3)
    timer.submitted("after a pause")
    assert timer.completed(99) == ("after a pause", None)


def test_an_aged_prompt_gives_way_again_once_it_has_caught_up():
    policy, long = PassingPolicy(), Prompt("long", 0, 60_000)

    def granted(count):
        return [
            policy.reserve(1024, [long, Prompt("short", 0, 1024)])["short"] for _ in range(count)
        ]

    assert granted(10) == [1024] * 8 + [512] * 2
    assert [policy.reserve(1024, [long]) for _ in range(2)] == [{}, {}]
    assert granted(3) == [1024, 1024, 512]


@pytest.mark.parametrize(
    ("longest", "requests", "lengths"),
    [(5, 64, [0, 1, 2, 3, 5]), (1, 64, [0, 1]), (7, 3, [1, 3, 7]), (3, 1, [3])],
)
def test_candidate_lengths(longest, requests, lengths):
    assert max_requests(longest, longest, requests) == dict.fromkeys(lengths, requests)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 9000), st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9000)), min_size=1)
)
def test_those_that_pass_get_no_more_than_the_chunk_or_their_work(chunk, facts):
    prompts = [Prompt(index, *fact) for index, fact in enumerate([(1, 10**6), *facts])]
    policy = PassingPolicy()
    assert sum(policy.reserve(chunk, prompts).values()) == min(chunk, sum(w for _, w in facts))
    for _ in range(5):
        grants = policy.reserve(chunk, prompts)
        assert sum(grants.values()) <= chunk and 0 not in grants
        assert all(0 < tokens <= prompts[index].work for index, tokens in grants.items())


# Milliseconds a step on an H200, by requests and draft length. The host bounds one request's.
STEP_MS = {
    1: {0: 5.3, 1: 7.3, 2: 8.6, 3: 9.6, 5: 11.7},
    4: {0: 7.0, 1: 9.0, 2: 11.1, 3: 12.8, 5: 16.6},
    16: {0: 12.2, 1: 17.6, 2: 22.0, 3: 24.0, 5: 26.5},
}
FULL_STEP_MS = {1: 27.6, 3: 33.2, 7: 48.8}  # of 64 requests
CHANCES = (0.84, 0.66, 0.49, 0.34, 0.28, 0.22, 0.18)


def share_of_best_speed(policy, requests, steps, rng, late_ms=(), chances=CHANCES):
    """Serves a batch with two steps in flight. Compares with the best fixed length.

    `late_ms` has pairs of a step and what is added to its time.
    """
    costs, in_flight, lengths = {**STEP_MS, 64: FULL_STEP_MS}[requests], [], []
    late_ms = dict(late_ms)
    for index in range(steps):
        in_flight.append(policy.choose(requests, Step(requests, requests, 1000, 0, 0, 0)))
        if len(in_flight) > 2:
            lengths.append(length := in_flight.pop(0))
            seconds = costs[length] / 1e3 * rng.gauss(1, 0.1 if requests == 1 else 0.02)
            step = Step(requests, requests * (length + 1), 1000, 0, 0, length)
            policy.observe_time(step, max(seconds + late_ms.get(index, 0) / 1e3, 3e-4))
            draws = [rng.random() for _ in range(requests)]
            policy.observe_drafts([(length, sum(d < c for c in chances[:length])) for d in draws])

    def speed(lengths):
        return sum(1 + sum(chances[:each]) for each in lengths) / sum(map(costs.get, lengths))

    return speed(lengths) / max(speed([length]) for length in costs)


@pytest.mark.parametrize("stalls", [(), (2, 3, 12, 13)])
@pytest.mark.parametrize("batches", list(itertools.permutations(STEP_MS)))
def test_each_batch_finds_its_best_length_whatever_ran_before(batches, stalls):
    policy, rng = DraftPolicy(dict.fromkeys(STEP_MS[1], 32)), random.Random(0)
    for requests in batches:
        assert share_of_best_speed(policy, requests, 600, rng, dict.fromkeys(stalls, 2000)) > 0.97


@pytest.mark.parametrize("late_ms", [(25,), (25, 25), (100, -100)], ids=["one", "two", "pause"])
@pytest.mark.parametrize("first", [*range(2, 16), 40])
def test_steps_that_were_seen_late_do_not_settle_the_length(first, late_ms):
    policy, rng = DraftPolicy(dict.fromkeys(FULL_STEP_MS, 64), default=3), random.Random(0)
    share_of_best_speed(policy, 64, 80, rng, enumerate(late_ms, first))
    assert share_of_best_speed(policy, 64, 128, rng) > 0.97


@pytest.mark.parametrize("requests", [4, 16])
def test_probes_cost_little_while_no_draft_is_accepted_and_notice_a_recovery(requests):
    policy, rng = DraftPolicy(dict.fromkeys(STEP_MS[1], 32)), random.Random(0)
    for chances in ((0,) * 5, CHANCES):
        share_of_best_speed(policy, requests, 200, rng, chances=chances)
        assert share_of_best_speed(policy, requests, 1000, rng, chances=chances) > 0.975


def test_with_no_step_timed_it_keeps_to_the_default_and_probes_every_length():
    policy = DraftPolicy(dict.fromkeys(STEP_MS[1], 32), default=3)
    chosen = [policy.choose(4, Step(4, 16, 1000, 0, 0, 3)) for _ in range(400)][200:]
    assert set(chosen) == set(STEP_MS[1]) and chosen.count(3) > 190


@pytest.mark.parametrize("table", [{3: 64}, {1: 4, 3: 8, 7: 2}, {0: 2, 7: 16}, {3: 64, 5: 0}])
def test_a_length_is_chosen_only_for_a_batch_that_its_graphs_hold(table):
    policy, rng, length = DraftPolicy(table, default=3), random.Random(0), 3
    for _ in range(1000):
        decodes, prompts = rng.randrange(20), rng.randrange(1, 3) * rng.randrange(2)
        step = Step(decodes, decodes * (length + 1), 1000, 100 * prompts, 0, length)
        policy.observe_time(step, 0.01 + 1e-5 * (step.decode_tokens + step.prefill_tokens))
        policy.observe_drafts([(length, length)] * decodes)
        length = policy.choose(requests := max(decodes + prompts, 1), step)
        assert length in ([each for each in table if requests <= table[each]] or [3])
