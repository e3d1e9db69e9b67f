"""Chooses the draft length that yields the most tokens a second."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from glmpatch.patches.scheduler.cost import Step, StepTimes

_PROBE_EVERY = 32  # steps
_FIRST_STEPS = 3  # of each length, in a batch of a new size
_STALE = 0.5  # a timing's weight
_CHOOSE_EVERY = 5  # steps; cost and acceptance are averages over many more
_KEEP = 0.99
_LOAD_MEMORY = 64  # steps
_OPTIMISM = 0.15  # a length with no timing is tried if the fit puts it this close to the best
_MOSTLY_MIXED = 0.9  # from this share of steps with a prompt, the others are too few to go by
_FREE = 0.01  # of a full step's prompt tokens: drafts that displace no more cost next to nothing
_NEARLY = 0.97
_NOISE = 0.1  # of a step's cost: timings that are this unsure count half


class _Acceptance:
    """By draft position: how often all earlier drafts were accepted, and then this one too."""

    def __init__(self, longest: int) -> None:
        self._reached = [0.0] * longest
        self._accepted = [0.0] * longest

    def observe(self, outcomes: Sequence[tuple[int, int]]) -> None:
        keep = _KEEP ** math.sqrt(len(outcomes) or 1)  # a larger batch needs fewer steps
        for position in range(len(self._reached)):
            self._reached[position] *= keep
            self._accepted[position] *= keep
        for (drafted, accepted), count in Counter(outcomes).items():
            for position in range(min(drafted, accepted + 1)):
                self._reached[position] += count
                self._accepted[position] += count * (position < accepted)

    def tokens(self) -> list[float]:
        """By draft length, what a request may expect of a step."""
        tokens, survival, rate = [1.0], 1.0, 0.5
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            # A position that is seldom reached takes after the one before it.
            rate = (accepted + rate) / (reached + 1)
            survival *= rate
            tokens.append(tokens[-1] + survival)
        return tokens


class DraftPolicy:
    """Weighs what each length gains against what it adds to a step of the present load.

    Decode steps and *mixed* steps, which also hold prompt tokens, are timed apart: drafts that
    slow the first may be free in the second, where the host is often the limit.
    """

    def __init__(self, max_requests: Mapping[int, int], default: int | None = None) -> None:
        """For each candidate length, the largest batch that has a full CUDA graph.

        A batch beyond them all gets the `default` length, if there is one.
        """
        self._max_requests = dict(sorted(max_requests.items()))
        self._without_graphs = [default] if default else list(self._max_requests)
        self._default = default or max(max_requests)
        self._acceptance = _Acceptance(max(self._default, *max_requests))
        self._decode, self._mixed = StepTimes(), StepTimes()
        # The recent load: the share of steps that are mixed, and their mean prefill.
        self._mixed_share = self._prefill_tokens = self._prefill_context = 0.0
        self._tried: Counter[tuple[int, int]] = Counter()  # steps, by shape
        self._steps = self._timed = 0
        self._chosen: tuple[object, int] = (None, 0)  # a batch, and the length for it

    def observe_time(self, step: Step, seconds: float) -> None:
        if not step.decodes:
            return
        self._timed += 1
        pace = 1 / min(self._timed, _LOAD_MEMORY)
        self._mixed_share += pace * (bool(step.prefill_tokens) - self._mixed_share)
        if step.prefill_tokens:
            pace /= self._mixed_share
            self._prefill_tokens += pace * (step.prefill_tokens - self._prefill_tokens)
            self._prefill_context += pace * (step.prefill_context - self._prefill_context)
        (self._mixed if step.prefill_tokens else self._decode).observe(step, seconds, self._steps)

    def observe_drafts(self, outcomes: Sequence[tuple[int, int]]) -> None:
        """One step's (drafted, accepted) for each request."""
        self._acceptance.observe(outcomes)

    def choose(self, requests: int, step: Step) -> int:
        """How many drafts this step makes. `requests` counts its prompts too, which get drafts."""
        lengths = [length for length, most in self._max_requests.items() if requests <= most]
        lengths = lengths or self._without_graphs
        step = step._replace(decodes=step.decodes or requests)
        batch = step.shape[1], lengths
        self._steps += 1
        if step.is_full and (length := self._beside_long_prompts(lengths, step)):
            return length
        if self._steps % _CHOOSE_EVERY == 0 or self._chosen[0] != batch:
            for length in reversed(self._worth_timing(lengths)):
                if self._tried[shape := _decode_step(step, length).shape] < _FIRST_STEPS:
                    self._tried[shape] += 1
                    self._chosen = None, length
                    return length
            self._chosen = batch, self._fastest(lengths, step)
        return self._chosen[1] if self._steps % _PROBE_EVERY else self._probe(lengths, step)

    def _beside_long_prompts(self, lengths: list[int], step: Step) -> int | None:
        """Of the free lengths beyond the default, the shortest that gains what there is to gain.

        A few users' drafts are too small a part of such a step to be timed.
        """
        longest = self._default + _FREE * step.prefill_tokens / step.decodes
        free = [length for length in lengths if self._default < length <= longest]
        tokens = self._acceptance.tokens()
        if not free or tokens[self._default] > _NEARLY * tokens[free[-1]]:
            return None
        return next(length for length in free if tokens[length] > _NEARLY * tokens[free[-1]])

    def _worth_timing(self, lengths: list[int]) -> list[int]:
        """One that yields under half of the default's tokens is dear to try, and seldom wins."""
        tokens = self._acceptance.tokens()
        return [length for length in lengths if 2 * tokens[length] > tokens[self._default]]

    def _probe(self, lengths: list[int], step: Step) -> int:
        """In turn, the chosen length's neighbours, and those whose time is hardly known.

        A neighbour costs little, and the longer one shows a change in a later draft's acceptance.
        """
        at = lengths.index(self._chosen[1])
        stale = [
            length
            for length in self._worth_timing(lengths)
            if self._weight(_decode_step(step, length)) < _STALE
        ]
        due = sorted({*lengths[max(at - 1, 0) : at], *lengths[at + 1 : at + 2], *stale}) or lengths
        return due[self._steps // _PROBE_EVERY % len(due)]

    def _fastest(self, lengths: list[int], step: Step) -> int:
        """The longest of those with the least seconds a token."""
        default = _decode_step(step, self._default)
        if not (alone := self._without_prompts(default)):
            return min(lengths, key=lambda length: abs(length - self._default))
        whole = alone + self._mixed_share * max(self._with_prompts(default) - alone, 0)
        tokens = self._acceptance.tokens()

        def cost(length: int) -> float:
            # Prompts that come at a fixed rate take their time whatever the length, and only the
            # rest of a step counts. If they are always waiting, all of it does. The load may be
            # either, so a length must beat the default in the case that suits it less.
            basis = alone if length > self._default else whole
            other = _decode_step(step, length)
            slowdown = 1 + self._added_seconds(default, other, basis) / basis
            # Less than expected where little is known, so that close rivals get timed.
            return slowdown * (1 - _OPTIMISM / (1 + self._weight(other))) / tokens[length]

        return min(reversed(lengths), key=cost)

    def _added_seconds(self, default: Step, other: Step, basis: float) -> float:
        """To the mean step. Long or uneven prompts drown the drafts' part of a mixed step."""
        added = self._without_prompts(other) - self._without_prompts(default)
        timed = min(self._mixed.weight(each, self._steps) for each in (default, other))
        noise = self._mixed.variance * (self._mixed_share / (_NOISE * basis)) ** 2
        trust = timed and timed / (timed + noise)
        mixed = self._with_prompts(other) - self._with_prompts(default)
        return added + self._mixed_share * trust * (mixed - added)

    def _without_prompts(self, step: Step) -> float:
        if self._mixed_share < _MOSTLY_MIXED:
            return self._decode.seconds(step)
        return self._mixed.fit.predict(step.features)

    def _with_prompts(self, step: Step) -> float:
        return self._mixed.seconds(
            step._replace(
                prefill_tokens=self._prefill_tokens, prefill_context=self._prefill_context
            )
        )

    def _weight(self, step: Step) -> float:
        decode, mixed = (each.weight(step, self._steps) for each in (self._decode, self._mixed))
        return decode + self._mixed_share * (mixed - decode)


def _decode_step(step: Step, length: int) -> Step:
    """The same batch with this many drafts, and no prompt."""
    return Step(step.decodes, step.decodes * (length + 1), step.decode_context, 0, 0, length)
