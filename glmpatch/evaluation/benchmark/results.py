"""What a benchmark measured, and results.json, which stores it."""

import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, PositiveFloat

from glmpatch.host import stored

FILE = "results.json"
_FORMAT = "glmpatch-benchmark/1"

# Each figure that gets a ratio, and whether more of it is better.
COMPARED = {
    "output_tokens_per_s": True,
    "tpot_p50_ms": False,
    "ttft_p50_ms": False,
    "itl_p99_ms": False,
}


class Run(BaseModel):
    """One run of one workload. A figure that the server gave no means to measure is absent."""

    seed: int
    figures: dict[str, FiniteFloat]


class Side(BaseModel):
    """One server. `point` holds its swept flags, and `baseline` names the side to compare with."""

    point: dict[str, str] = {}
    is_baseline: bool = False
    baseline: str | None = None
    synthetic: bool = False
    runs: dict[str, list[Run]] = {}
    skipped: dict[str, str] = {}
    error: str | None = None

    def values(self, workload: str, figure: str) -> list[float]:
        return [run.figures[figure] for run in self.runs.get(workload, []) if figure in run.figures]

    def median(self, workload: str, figure: str) -> float | None:
        values = self.values(workload, figure)
        return statistics.median(values) if values else None


class Ratio(BaseModel):
    """Above 1 is better than the baseline. `low` and `high` pair the most extreme runs."""

    median: PositiveFloat
    low: PositiveFloat
    high: PositiveFloat

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        """Unclear if the range includes 1, or if single runs leave it unknown."""
        if self.low == self.high or self.low <= 1 <= self.high:
            return "unclear"
        return "better" if self.low > 1 else "worse"


class Comparison(BaseModel):
    workloads: dict[str, dict[str, Ratio]]
    geometric_mean: dict[str, Ratio]


class Results(BaseModel):
    """Runs may be added only under the same `settings`. `workloads` describes each in words."""

    format: str = _FORMAT
    settings: dict[str, Any]
    environment: dict[str, str]
    workloads: dict[str, str] = {}
    sides: dict[str, Side] = {}
    gate: str | None = None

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
        return stored.load(cls, path, "benchmark result", FILE)


def _compare(side: Side, baseline: Side) -> Comparison:
    workloads: dict[str, dict[str, Ratio]] = {}
    for workload in side.runs:
        for figure, more_is_better in COMPARED.items():
            ours, theirs = side.values(workload, figure), baseline.values(workload, figure)
            if ours and theirs and min(ours + theirs) > 0:
                above, below = (ours, theirs) if more_is_better else (theirs, ours)
                workloads.setdefault(workload, {})[figure] = Ratio(
                    median=statistics.median(above) / statistics.median(below),
                    low=min(above) / max(below),
                    high=max(above) / min(below),
                )
    means = {}
    for figure in COMPARED:
        if ratios := [row[figure].model_dump() for row in workloads.values() if figure in row]:
            means[figure] = Ratio(
                **{key: statistics.geometric_mean(r[key] for r in ratios) for key in ratios[0]}
            )
    return Comparison(workloads=workloads, geometric_mean=means)
