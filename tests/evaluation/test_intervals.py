"""Whether a difference is called, on simulated hosts whose speed drifts."""

import math
import random

import pytest

from glmpatch.evaluation.benchmark.results import COMPARED, HEADLINE, Results, Run, Side

WORKLOADS = ("a", "b")
FIGURES = (HEADLINE, "latency_p99_ms")
SEEDS = range(60)


class Host:
    """Each run has 1% of noise. From run to run, speed follows a trend, a wave and a walk."""

    def __init__(self, seed, size):
        self.rng, self.size, self.now, self.walk = random.Random(seed), size, 0, 0.0
        self.trend, self.phase = self.rng.uniform(-size, size), self.rng.uniform(0, math.tau)

    def wait(self, runs):
        self.now += runs
        self.walk += self.rng.gauss(0, self.size * math.sqrt(runs))

    def run(self, side, workload, visit, speed=1.0):
        self.wait(1)
        wave = 5 * self.size * math.sin(self.now / 8 + self.phase)
        ms = 100 / speed * math.exp(self.trend * self.now + wave + self.walk)
        figures = {figure: ms * self.rng.lognormvariate(0, 0.01) for figure in FIGURES}
        side.runs.setdefault(workload, []).append(Run(seed=0, figures=figures, visit=visit))


def compared(old, new):
    results = Results(settings={}, environment={}, sides={"old": old, "new": new})
    return results.comparisons()["new"]


def alternated(host, speed):
    old, new = Side(), Side(baseline="old")
    for number in range(6):
        for place, workload in enumerate(WORKLOADS):
            for side in (old, new)[:: -1 if (number + place) % 2 else 1]:
                host.run(side, workload, 1, speed if side is new else 1)
    return compared(old, new)


def bracketed(host, speed, visits=3):
    old, new = Side(), Side(baseline="old")
    for visit, (side, rounds) in enumerate([(old, 3), (new, 6), (old, 3)][:visits], 1):
        host.wait(6)  # The start.
        for workload in WORKLOADS * rounds:
            host.run(side, workload, visit, speed if side is new else 1)
    return compared(old, new)


def is_called(comparison):
    rows = [comparison.geometric_mean, *comparison.workloads.values()]
    return any(ratio.verdict != "unclear" for row in rows for ratio in row.values())


@pytest.mark.parametrize("order", [alternated, bracketed])
@pytest.mark.parametrize("drift", [0.001, 0.01])
def test_identical_servers_are_called_different_in_at_most_1_of_20_runs(order, drift):
    assert sum(is_called(order(Host(seed, drift), 1.0)) for seed in SEEDS) <= len(SEEDS) / 20


@pytest.mark.parametrize(("order", "drift"), [(alternated, 0.01), (bracketed, 0.0005)])
def test_a_real_tenth_is_found(order, drift):
    ratios = [order(Host(seed, drift), 1.1).geometric_mean[HEADLINE] for seed in SEEDS[:20]]
    assert sum(ratio.verdict == "better" and ratio.low < 1.1 < ratio.high for ratio in ratios) >= 19
    assert order(Host(0, drift), 1 / 1.1).geometric_mean[HEADLINE].verdict == "worse"


def test_nothing_is_called_while_the_drift_is_unknown():
    comparison = bracketed(Host(0, 0), 2.0, visits=2)
    assert comparison.geometric_mean[HEADLINE].median == pytest.approx(2, rel=0.03)
    assert not is_called(comparison)


def test_more_throughput_and_less_latency_are_both_better():
    def side(ms, **fields):
        figures = {name: 1 / ms if more else ms for name, more in COMPARED.items()}
        return Side(runs={"a": [Run(seed=0, figures=figures, visit=1)] * 2}, **fields)

    for ratio in compared(side(4), side(2, baseline="old")).geometric_mean.values():
        assert (ratio.median, ratio.verdict) == (pytest.approx(2), "better")
