"""What a benchmark measured, and results.json, which stores it."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat

from glmpatch.evaluation.benchmark.intervals import Ratio, Samples, interval, spread
from glmpatch.evaluation.target import SCALES_PATCH
from glmpatch.host.files import read_stored

FILE = "results.json"
HEADLINE = "latency_mean_ms"
# Each metric that gets a ratio, and whether more of it is better.
COMPARED = {
    HEADLINE: False,
    "latency_p50_ms": False,
    "latency_p99_ms": False,
    "output_tokens_per_s": True,
    "tpot_p50_ms": False,
    "ttft_p50_ms": False,
    "itl_p99_ms": False,
}
# The chance of a false call: this for the headline, and as much for all other ratios together.
RISK = 0.01


class Run(BaseModel):
    """One run of one workload. A metric that the server gave no means to measure is absent.

    `visit` numbers the server runs in the order of time. Servers that alternated share one.
    """

    seed: int
    figures: dict[str, FiniteFloat]
    visit: int | None = None


class Patches(BaseModel):
    """What a server's receipts showed after its runs."""

    at_work: list[str]
    summary: str
    lines: list[str]


class Side(BaseModel):
    """One server. `point` holds its swept settings, and `baseline` names the side to compare with.

    `patches` is None if no launcher on this machine ran the server.
    """

    point: dict[str, str] = {}
    is_baseline: bool = False
    baseline: str | None = None
    synthetic: bool = False
    runs: dict[str, list[Run]] = {}
    skipped: dict[str, str] = {}
    error: str | None = None
    patches: Patches | None = None

    @property
    def is_stock(self) -> bool:
        return self.patches is not None and set(self.patches.at_work) <= {SCALES_PATCH}

    @property
    def last_visit(self) -> int:
        return max((run.visit or 0 for runs in self.runs.values() for run in runs), default=0)

    def values(self, workload: str, metric: str) -> list[float]:
        return [run.figures[metric] for run in self.runs.get(workload, []) if metric in run.figures]

    def median(self, workload: str, metric: str) -> float | None:
        values = self.values(workload, metric)
        return statistics.median(values) if values else None

    def overall(self, workloads: Sequence[str], metric: str = HEADLINE) -> float | None:
        """The geometric mean of the workloads' medians, or None if one of them has none."""
        medians = list(filter(None, (self.median(workload, metric) for workload in workloads)))
        return statistics.geometric_mean(medians) if 0 < len(medians) == len(workloads) else None


class Comparison(BaseModel):
    workloads: dict[str, dict[str, Ratio]]
    geometric_mean: dict[str, Ratio]


class Results(BaseModel):
    """Runs may be added only under the same `settings`. `workloads` describes each in words.

    `outcome` is what `glmpatch optimize` chose, and `search` holds the servers that it tried.
    """

    format: Literal["glmpatch-benchmark/2", "glmpatch-benchmark/1"] = "glmpatch-benchmark/2"
    settings: dict[str, Any]
    environment: dict[str, str]
    workloads: dict[str, str] = {}
    sides: dict[str, Side] = {}
    gate: str | None = None
    visits: int = 0
    outcome: list[str] = []
    search: dict[str, Side] = {}

    def comparisons(self) -> dict[str, Comparison]:
        """A side that failed gets no ratio, nor does one whose baseline failed."""
        sound = {name: side for name, side in self.sides.items() if not side.error}
        found = {
            name: _compare(side, sound[side.baseline])
            for name, side in sound.items()
            if side.baseline in sound
        }
        return {name: comparison for name, comparison in found.items() if comparison.workloads}

    def as_json(self) -> dict[str, Any]:
        comparisons = {name: found.model_dump() for name, found in self.comparisons().items()}
        return self.model_dump() | {"comparisons": comparisons}

    @classmethod
    def load(cls, path: Path) -> "Results":
        return read_stored(cls, path, "benchmark result", FILE)


def _compare(side: Side, baseline: Side) -> Comparison:
    def measured(workload: str, metric: str) -> bool:
        return all(min(s.values(workload, metric), default=0) > 0 for s in (side, baseline))

    covered = {metric: [w for w in side.runs if measured(w, metric)] for metric in COMPARED}
    shared_risk = RISK / max(1, sum(len(names) + (len(names) > 1) for names in covered.values()))

    def ratio(names: Sequence[str], metric: str) -> Ratio:
        risk = RISK if (metric, names) == (HEADLINE, covered[HEADLINE]) else shared_risk
        samples = (_samples(each, names, metric) for each in (side, baseline))
        found = interval(next(samples), next(samples), risk)
        found = found or _spread(side, baseline, names, metric)
        found.stock_with_itself = side.is_stock and baseline.is_stock
        return found

    rows = {w: {f: ratio([w], f) for f in COMPARED if w in covered[f]} for w in side.runs}
    return Comparison(
        workloads={workload: row for workload, row in rows.items() if row},
        geometric_mean={metric: ratio(names, metric) for metric, names in covered.items() if names},
    )


def _samples(side: Side, workloads: Sequence[str], metric: str) -> Samples:
    """One value for each round of runs, over the workloads. More is better."""
    sign = 1 if COMPARED[metric] else -1
    samples = {}
    for visit in {run.visit for run in side.runs[workloads[0]]}:
        columns = (
            [r.figures[metric] for r in side.runs[w] if r.visit == visit and metric in r.figures]
            for w in workloads
        )
        if rounds := list(zip(*columns, strict=False)):
            samples[visit] = [sign * math.log(statistics.geometric_mean(each)) for each in rounds]
    return samples


def _spread(side: Side, baseline: Side, workloads: Sequence[str], metric: str) -> Ratio:
    above, below = (side, baseline) if COMPARED[metric] else (baseline, side)
    ratios = [spread(above.values(w, metric), below.values(w, metric)) for w in workloads]
    return Ratio(
        median=statistics.geometric_mean(each.median for each in ratios),
        low=statistics.geometric_mean(each.low for each in ratios),
        high=statistics.geometric_mean(each.high for each in ratios),
    )
