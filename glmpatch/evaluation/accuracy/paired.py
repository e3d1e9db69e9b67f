"""The difference between two servers' scores on the same questions."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

Scores = dict[tuple[str, str], list[float]]
"""Each question's score, in the questions' order, by task and metric."""

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Paired:
    """`higher` and `lower` count the questions on which the candidate's score is that."""

    questions: int
    baseline: float
    candidate: float
    difference: float
    low: float
    high: float
    higher: int
    lower: int


def compare(baseline: Sequence[float], candidate: Sequence[float]) -> Paired:
    differences = np.subtract(candidate, baseline)
    # One made-up question each way, after Bonett and Price. Without them, two servers that
    # happened to agree on every question would get an interval of no width.
    low, high = stats.ttest_1samp([*differences, 1, -1], 0).confidence_interval(CONFIDENCE)
    return Paired(
        questions=len(differences),
        baseline=statistics.fmean(baseline),
        candidate=statistics.fmean(candidate),
        difference=statistics.fmean(differences),
        low=float(low),
        high=float(high),
        higher=int((differences > 0).sum()),
        lower=int((differences < 0).sum()),
    )
