"""Finds one op's best config at each token count."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from glmpatch.host import exits
from glmpatch.plan import Config, Entry, Row
from glmpatch.plan.entry import Key
from glmpatch.tuning.combining import combined
from glmpatch.tuning.journal import WRONG, Journal, Result
from glmpatch.tuning.pool import TrialError, TrialPool, UnfinishedError
from glmpatch.tuning.trials import likeliest_first
from glmpatch.tuning.verdict import decide, distrusted

_SEARCH_SHARE = 0.75  # of the op's time; the rest is for timing the winners against stock
# Few, so that on a few cores the time limit cuts the search and not its first compile.
_CASES_PER_PREPARE = 32
_PREPARE_HANG_FACTOR = 3
_CONFIRM_ROUNDS = 3
# Each crash or hang costs a restart of vLLM's layers.
_MAX_FATAL_PER_COUNT = 2
_MAX_FATAL_PER_OP = 4
_PROGRESS_EVERY_S = 5.0


def say(message: str) -> None:
    """Shows progress. Standard output is kept for results."""
    exits.say(message, "glmpatch tune")


def timed_in_turn(
    result: Result, baseline: Config | None, time_us: Callable[[Config | None], float]
) -> Result:
    """Adds the median times of both. In turn, so that a drifting clock meets both."""
    times = [time_us(each) for each in (baseline, result.config) * _CONFIRM_ROUNDS]
    baseline_us, own_us = statistics.median(times[::2]), statistics.median(times[1::2])
    return replace(result, stock_us=baseline_us, time_us=own_us)


class Search:
    def __init__(self, key: Key, counts: Sequence[int], pool: TrialPool, journal: Journal) -> None:
        self.key, self.pool, self.journal = key, pool, journal
        self._results: dict[int, list[Result]] = {tokens: [] for tokens in counts}
        self._tolerance = 0.0
        self._open: set[int] = set()  # counts with a config that has had no verdict
        self.doubt: Result | None = None  # a collective's first failure, which ends its search

    def run(self, seconds: float) -> Entry:
        """Aims to take at most `seconds`, by dropping the last candidates of each token count."""
        search_until = time.monotonic() + seconds * _SEARCH_SHARE
        counts = list(self._results)
        if self.key.op not in self.pool.start():
            reason = "our kernel does not cover this GPU, shape or cache format"
            return Entry(self.key, tuple(Row(tokens, None, reason) for tokens in counts))
        try:
            trial = self.pool.call(self.key.op, "describe", counts)
        except TrialError as error:
            raise UnfinishedError(f"Listing the configs of {self.key.op} {error}") from error
        self._tolerance = trial["tolerance"]
        self._search(likeliest_first(counts, trial["candidates"]), search_until)
        for tokens in counts:
            self._combine(tokens)
        rows = decide(list(map(self._best_row, counts)), owns_layout=trial["owns_layout"])
        if doubt := self.doubt:
            return Entry(self.key, distrusted(rows, doubt.tokens, doubt.first_line))
        marked = (
            replace(row, unsettled=row.config is None and row.tokens in self._open) for row in rows
        )
        return Entry(self.key, tuple(marked))

    def right(self, tokens: int) -> list[Result]:
        """The configs that were right at this count, in the order in which they were tried."""
        return [result for result in self._results[tokens] if result.failure is None]

    def verdict(self, stage: str, tokens: int, config: Config) -> Result:
        """The journal's, or else a new measurement."""
        known = self.journal.get(self.key, stage, tokens, config)
        if known and known.is_verdict:
            return self._noted(known)
        return self._measure(stage, tokens, config)

    def _search(self, cases: list[tuple[int, Config]], until: float) -> None:
        untried: list[tuple[int, Config]] = []
        failed: list[tuple[int, Config]] = []
        for tokens, config in cases:
            result = self.journal.get(self.key, "search", tokens, config)
            if result and result.is_verdict:
                self._results[tokens].append(self._noted(result))
            else:
                (failed if result else untried).append((tokens, config))
        # Earlier failures come last, so that crashes cannot use up the time of every run.
        pending = untried + failed
        resumed = len(cases) - len(pending)
        say(f"{self.key.op}: {len(cases)} cases, {resumed} of them measured earlier")
        prepared = 0
        shown_at = time.monotonic()
        for index, (tokens, config) in enumerate(pending):
            late = time.monotonic() > until
            if self._given_up(tokens) or (late and self.right(tokens)):
                self._open.add(tokens)
                continue
            earlier = self.journal.get(self.key, "search", tokens, config)
            if late and earlier and earlier.fatal:
                self._results[tokens].append(earlier)
                self._open.add(tokens)
                continue
            if index >= prepared and not late:
                prepared = index + _CASES_PER_PREPARE
                self._prepare(pending[index:prepared])
            self._results[tokens].append(self._measure("search", tokens, config))
            if time.monotonic() - shown_at > _PROGRESS_EVERY_S:
                shown_at = time.monotonic()
                say(f"{self.key.op}: case {resumed + index + 1} of {len(cases)}")
        if skipped := len(cases) - sum(map(len, self._results.values())):
            say(f"{self.key.op}: skipped {skipped} cases, for lack of time or after crashes")

    def _combine(self, tokens: int) -> None:
        timed = [(result.config, result.time_us or math.inf) for result in self.right(tokens)]
        if not timed or self._given_up(tokens):
            return
        config = combined(timed)
        if all(result.config != config for result in self._results[tokens]):
            self._results[tokens].append(self.verdict("search", tokens, config))

    def _prepare(self, cases: list[tuple[int, Config]]) -> None:
        say(f"{self.key.op}: compiling {len(cases)} cases")
        try:
            self.pool.call(self.key.op, "prepare", cases, patience=_PREPARE_HANG_FACTOR)
        except TrialError as error:
            say(f"{self.key.op}: compiling ahead {error}; going on without it")

    def _best_row(self, tokens: int) -> Row:
        if (right := self.right(tokens)) and not self.doubt:
            config = min(right, key=lambda result: result.time_us or math.inf).config
            best = self.verdict("confirm", tokens, config)
            if best.failure is None:
                assert best.time_us and best.stock_us
                times = f"{best.time_us:.1f} us against stock's {best.stock_us:.1f}"
                say(f"{self.key.op}: {tokens} tokens: {times}")
                return Row(tokens, config, "", best.stock_us, best.time_us, best.error)
            return Row(tokens, None, f"the final comparison {best.first_line}")
        if self.doubt:
            return Row(tokens, None)
        if tried := self._results[tokens]:
            reason = f"no config works ({len(tried)} tried); the first {tried[0].first_line}"
            return Row(tokens, None, reason)
        if self._given_up(tokens):
            return Row(tokens, None, f"not tried: another size {self._fatal()[0].first_line}")
        return Row(tokens, None, "our kernel has no config for this size")

    def _noted(self, result: Result) -> Result:
        if result.failure and self.key.world_size > 1:
            self.doubt = self.doubt or result
        return result

    def _measure(self, stage: str, tokens: int, config: Config) -> Result:
        result = Result(stage, tokens, config)
        try:
            error = self.pool.call(self.key.op, "error", tokens, config)
            result = replace(result, error=error if math.isfinite(error) else None)
            if not 0 <= error <= self._tolerance:  # NaN fails too
                raise TrialError(f"{WRONG} (error {error:.3g}, limit {self._tolerance:.3g})")
            if stage == "search":
                result = replace(result, time_us=self._time(tokens, config))
            else:
                result = timed_in_turn(result, None, partial(self._time, tokens))
        except TrialError as failure:
            result = replace(result, failure=str(failure), fatal=failure.fatal)
            if result.fatal or not any(other.failure for other in self._results[tokens]):
                say(f"{self.key.op}: {tokens} tokens with {config} {result.first_line}")
        if not result.is_verdict:
            self._open.add(tokens)
        self.journal.add(self.key, result)
        return self._noted(result)

    def _time(self, tokens: int, config: Config | None) -> float:
        time_us: float = self.pool.call(self.key.op, "time_us", tokens, config)
        if not 0 < time_us < math.inf:
            raise TrialError(f"gave a time of {time_us} us")
        return time_us

    def _fatal(self) -> list[Result]:
        return [result for result in itertools.chain(*self._results.values()) if result.fatal]

    def _given_up(self, tokens: int) -> bool:
        if self.doubt:
            return True
        fatal = [result.tokens for result in self._fatal()]
        return len(fatal) >= _MAX_FATAL_PER_OP or fatal.count(tokens) >= _MAX_FATAL_PER_COUNT
