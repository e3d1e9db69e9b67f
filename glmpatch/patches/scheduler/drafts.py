"""Chooses the draft length that yields the most tokens a second."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glmpatch.patches.scheduler.cost import CostModel
from glmpatch.patches.scheduler.step import Step

_PROBE_EVERY = 32  # steps
_FIRST_STEPS = 3  # of each length, in a batch of a new size
_STALE = 0.5  # a timing's weight
_CHOOSE_EVERY = 5  # steps; cost and acceptance are averages over many more
_KEEP = 0.99
_TIMED_STEPS = 32  # the most that a length's mean time stands for
_HALF_LIFE = 512  # steps, of a timing's weight
_OUTLIER = 2  # a step this far from the fit was held up, or seen early after one that was
_OPTIMISM = 0.15  # a length with no timing is tried if the fit puts it this close to the best


def candidate_lengths(longest: int, max_requests: int, usual: int | None = None) -> list[int]:
    """Ascending. Each costs a set of CUDA graphs, and vLLM's table has a row per batch size."""
    lengths = (usual or longest, longest, 1, 3, 0, 2, 5)
    by_worth = dict.fromkeys(length for length in lengths if length <= longest)
    return sorted(list(by_worth)[:max_requests])


@dataclass
class _Timing:
    """The mean step of one length, among batches of about one size."""

    seconds: float = 0.0
    tokens: float = 0.0
    context: float = 0.0
    _weight: float = 0.0
    _updated: int = 0

    def weight(self, now: int) -> float:
        return self._weight * 0.5 ** ((now - self._updated) / _HALF_LIFE)

    def add(self, step: Step, seconds: float, now: int) -> None:
        self._weight, self._updated = min(self.weight(now) + 1, _TIMED_STEPS), now
        self.seconds += (seconds - self.seconds) / self._weight
        self.tokens += (step.decode_tokens - self.tokens) / self._weight
        self.context += (step.decode_context - self.context) / self._weight


class DraftPolicy:
    """Each length is timed at each batch size, since no one curve fits them all.

    The host bounds small batches, and large ones read every expert. A fit over all steps only
    fills the gaps, and carries a timing over to another context.
    """

    def __init__(self, most_requests: Mapping[int, int], usual: int | None = None) -> None:
        """For each candidate length, the largest batch that has a full CUDA graph.

        A batch beyond them all gets the `usual` length, if there is one.
        """
        self._most_requests = dict(sorted(most_requests.items()))
        self._without_graphs = [usual] if usual else list(self._most_requests)
        self._lengths: dict[int, list[int]] = {}  # by batch size
        self._cost = CostModel(size=5, memory=512)
        self._timings: dict[tuple[int, int], _Timing] = defaultdict(_Timing)
        self._tried: Counter[int] = Counter()  # steps, by size of batch
        self._replayed: set[tuple[int, int]] = set()
        # By draft position: how often all earlier drafts were accepted, and then this one too.
        self._reached = [0.0] * max(most_requests)
        self._accepted = [0.0] * max(most_requests)
        self._steps = 0
        self._chosen = (0, 0)  # requests, and the length for them

    def observe_time(self, step: Step, seconds: float) -> None:
        """For a step with no prefill."""
        shape = _batch_class(step.decodes), step.drafted_before
        if shape not in self._replayed:  # A graph's first replay also uploads it.
            self._replayed.add(shape)
            return
        features = _features(step.decode_tokens, step.decode_context, step.drafted_before)
        self._cost.observe(features, seconds)
        fit = self._cost.predict(features)
        if self._cost.trusted and fit / _OUTLIER < seconds < fit * _OUTLIER:
            self._timings[shape].add(step, seconds, self._steps)

    def observe_drafts(self, outcomes: Sequence[tuple[int, int]]) -> None:
        """One step's (drafted, accepted) for each request."""
        keep = _KEEP ** math.sqrt(len(outcomes) or 1)  # a larger batch needs fewer steps
        for position in range(len(self._reached)):
            self._reached[position] *= keep
            self._accepted[position] *= keep
        for (drafted, accepted), count in Counter(outcomes).items():
            for position in range(min(drafted, accepted + 1)):
                self._reached[position] += count
                self._accepted[position] += count * (position < accepted)

    def choose(self, requests: int, context: float) -> int:
        if (lengths := self._lengths.get(requests)) is None:
            lengths = [length for length, most in self._most_requests.items() if requests <= most]
            lengths = self._lengths[requests] = lengths or self._without_graphs
        self._steps += 1
        size = _batch_class(requests)
        if (tried := self._tried[size] // _FIRST_STEPS) < len(lengths):
            self._tried[size] += 1
            return lengths[-1 - tried]
        if self._steps % _CHOOSE_EVERY == 0 or self._chosen[0] != requests:
            self._chosen = requests, self._fastest(lengths, requests, context)
        return self._chosen[1] if self._steps % _PROBE_EVERY else self._probe(lengths, size)

    def _probe(self, lengths: list[int], size: int) -> int:
        """In turn, the chosen length's neighbours, and those whose time is hardly known.

        A neighbour costs little, and the longer one shows a change in a later draft's acceptance.
        """
        at = lengths.index(self._chosen[1])
        due = [
            length
            for index, length in enumerate(lengths)
            if abs(index - at) == 1 or self._timings[size, length].weight(self._steps) < _STALE
        ] or lengths
        return due[self._steps // _PROBE_EVERY % len(due)]

    def _fastest(self, lengths: list[int], requests: int, context: float) -> int:
        """The longest of those with the least seconds a token."""
        best, least = 0, math.inf
        gained, survival, rate, position = 1.0, 1.0, 0.5, 0
        for length in lengths:
            while position < length:
                # A position that is seldom reached takes after the one before it.
                rate = (self._accepted[position] + rate) / (self._reached[position] + 1)
                survival *= rate
                gained += survival
                position += 1
            seconds = self._seconds(requests, context, length)
            if seconds / gained <= least:
                best, least = length, seconds / gained
        return best

    def _seconds(self, requests: int, context: float, length: int) -> float:
        """Less than expected where little is known, so that close rivals get timed."""
        seconds = self._cost.predict(_features(requests * (length + 1), context, length))
        timing = self._timings[_batch_class(requests), length]
        if fit := timing.seconds and self._cost.predict(
            _features(timing.tokens, timing.context, length)
        ):
            seconds *= timing.seconds / fit
        return seconds * (1 - _OPTIMISM / (1 + timing.weight(self._steps)))


def _batch_class(requests: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16..., as a batch is padded to a graph of such a size."""
    stride = 1 << max((requests - 1).bit_length() - 2, 0)
    return -(-requests // stride) * stride


def _features(tokens: float, context: float, drafted: int) -> tuple[float, ...]:
    """The root stands for the experts that a step reads, which more tokens come to share."""
    return (1.0, tokens / 1e2, math.sqrt(tokens) / 10, tokens * context / 1e7, drafted / 5)
