"""The ratio of two servers' metrics, with an interval that allows for a drifting host."""

import itertools
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, PositiveFloat
from scipy import stats

Samples = Mapping[int | None, Sequence[float]]
"""The logarithms of one metric, in the order of the runs, by server run. None is another day's."""

# Two server runs give only one sample of the drift, and the true one may well be larger.
_DRIFT_FACTOR = 2.0
# Two starts may agree by luck, so this much drift is always assumed.
_MIN_DRIFT = 0.01
_WIDEST = math.log(1000)


class Ratio(BaseModel):
    """Above 1 is better than the baseline. `median` is the estimate.

    alternated: the servers alternated, and `low` to `high` is a paired confidence interval.
    bracketed: the baseline ran before and after, and the interval is widened by its `drift`.
    range: drift is unknown, and `low` and `high` only pair the most extreme runs.
    """

    median: PositiveFloat
    low: PositiveFloat
    high: PositiveFloat
    method: Literal["alternated", "bracketed", "range"] = "range"
    drift: float | None = None
    stock_with_itself: bool = False

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        if self.method == "range" or self.stock_with_itself or self.low <= 1 <= self.high:
            return "unclear"
        return "better" if self.low > 1 else "worse"


def interval(ours: Samples, baseline: Samples, risk: float) -> Ratio | None:
    """`ours` over `baseline`, or None if the order of the runs leaves the drift unknown.

    `risk` is the chance that the interval misses the true ratio.
    """
    if None in ours or None in baseline:
        return None
    mine, theirs = (sorted(visit for visit in each if visit) for each in (ours, baseline))
    pairs = [p for v in mine if v in theirs for p in zip(ours[v], baseline[v], strict=False)]
    above, below = (list(itertools.chain(*each.values())) for each in (ours, baseline))
    with warnings.catch_warnings(action="ignore"):  # scipy warns when runs are nearly equal.
        if len(pairs) > 1:
            low, high = stats.ttest_rel(*zip(*pairs, strict=True)).confidence_interval(1 - risk)
            return _ratio(low, high).model_copy(update={"method": "alternated"})
        if len(above) < 2 or not (theirs and theirs[0] < mine[0] and mine[-1] < theirs[-1]):
            return None
        low, high = stats.ttest_ind(above, below, equal_var=False).confidence_interval(1 - risk)
    drift = max(_movement(ours), _movement(baseline))
    margin = _DRIFT_FACTOR * max(drift, _MIN_DRIFT)
    found = {"method": "bracketed", "drift": math.expm1(drift)}
    return _ratio(low - margin, high + margin).model_copy(update=found)


def spread(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The ratio of the medians of plain metrics, for when there can be no interval."""
    return Ratio(
        median=statistics.median(above) / statistics.median(below),
        low=min(above) / max(below),
        high=max(above) / min(below),
    )


def _movement(samples: Samples) -> float:
    means = list(map(statistics.fmean, samples.values()))
    return max(means) - min(means)


def _ratio(low: float, high: float) -> Ratio:
    centre, half = (low + high) / 2, min((high - low) / 2, _WIDEST)
    return Ratio(median=math.exp(centre), low=math.exp(centre - half), high=math.exp(centre + half))
