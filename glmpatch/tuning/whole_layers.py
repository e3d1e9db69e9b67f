"""Gives whole decoder layers the last word on the ops that interact, and the choice of config."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from glmpatch.plan import Config, Entry, Row
from glmpatch.tuning.combining import combined
from glmpatch.tuning.journal import Result
from glmpatch.tuning.pool import TrialError
from glmpatch.tuning.search import Search, say, timed_in_turn
from glmpatch.tuning.trials import WHOLE_LAYERS
from glmpatch.tuning.verdict import decide_in_layers, distrusted

_SEARCH = "search_layers"


def judged(entry: Entry, search: Search, others: Mapping[str, Entry]) -> Entry:
    """Times the layers with and without the op, beside `others`, at each size that it won alone."""
    layers = _Layers(search, others)
    rows = [layers.judged(layers.fastest(row)) if row.config else row for row in entry.rows]
    if entry.key.world_size > 1 and (doubt := search.doubt or layers.crash):
        return replace(entry, rows=distrusted(rows, doubt.tokens, doubt.first_line))
    return replace(entry, rows=tuple(rows))


class _Layers:
    def __init__(self, search: Search, others: Mapping[str, Entry]) -> None:
        self._search, self._others = search, others
        self._key, self._journal = search.key, search.journal
        self.crash: Result | None = None

    def fastest(self, row: Row) -> Row:
        """Alone a kernel follows itself, which favours other configs than its real neighbours."""
        if len(right := self._search.right(row.tokens)) < 2:
            return row
        timed = self._timed(right)
        if timed and (best := combined(timed)) not in [each.config for each in right]:
            right.append(checked := self._search.verdict("search", row.tokens, best))
            timed += self._timed([] if checked.failure else [checked])
        config = min(timed, key=lambda each: each[1])[0] if timed else row.config
        if config == row.config:
            return row
        alone = next(each for each in right if each.config == config)
        return replace(row, config=config, glmpatch_us=alone.time_us, error=alone.error)

    def judged(self, row: Row) -> Row:
        assert row.config is not None
        without = self._other_configs(row.tokens)

        def in_turn(result: Result) -> Result:
            return timed_in_turn(result, without, lambda config: self._time(row.tokens, config))

        result = self._result(WHOLE_LAYERS, row.tokens, row.config, in_turn)
        if result.failure is not None:
            reason = f"the trial of whole layers {result.first_line}"
            return replace(row, config=None, reason=reason, unsettled=True)
        assert result.time_us and result.stock_us
        times = f"{result.time_us:.1f} us with it and {result.stock_us:.1f} without"
        say(f"{self._key.op}: {row.tokens} tokens: a whole layer takes {times}")
        row = replace(row, layers_us=result.time_us, layers_without_us=result.stock_us)
        return decide_in_layers(row)

    def _timed(self, right: list[Result]) -> list[tuple[Config, float]]:
        def once(result: Result) -> Result:
            return replace(result, time_us=self._time(result.tokens, result.config))

        results = [self._result(_SEARCH, each.tokens, each.config, once) for each in right]
        return [(each.config[self._key.op], each.time_us) for each in results if each.time_us]

    def _result(
        self, stage: str, tokens: int, config: Config, measure: Callable[[Result], Result]
    ) -> Result:
        result = Result(stage, tokens, self._other_configs(tokens) | {self._key.op: config})
        known = self._journal.get(self._key, stage, tokens, result.config)
        if known and known.failure is None:
            return known
        if self.crash:  # each would cost a restart
            return replace(result, failure=self.crash.failure)
        try:
            result = measure(result)
        except TrialError as error:
            result = replace(result, failure=str(error), fatal=error.fatal)
            self.crash = result if error.fatal else None
        self._journal.add(self._key, result)
        return result

    def _time(self, tokens: int, configs: Config | None) -> float:
        return self._search.pool.call(WHOLE_LAYERS, "time_us", tokens, configs)

    def _other_configs(self, tokens: int) -> dict[str, Config]:
        covering = {op: each for op, each in self._others.items() if tokens <= each.rows[-1].tokens}
        return {op: config for op, each in covering.items() if (config := each.config_for(tokens))}
