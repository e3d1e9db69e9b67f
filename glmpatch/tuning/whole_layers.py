"""Gives whole decoder layers the last word on the ops that interact."""

from collections.abc import Mapping
from dataclasses import replace

from glmpatch.plan import Config, Entry, Row
from glmpatch.tuning.journal import Journal, Result
from glmpatch.tuning.protocol import WHOLE_LAYERS
from glmpatch.tuning.search import say, timed_in_turn
from glmpatch.tuning.supervisor import Supervisor, TrialError
from glmpatch.tuning.verdict import decide_in_layers


def judged(
    entry: Entry,
    others: Mapping[str, Entry],
    supervisor: Supervisor,
    journal: Journal,
    hang_s: float,
) -> Entry:
    """Times the layers with and without the op, beside `others`, at each size that it won alone."""
    op, rows = entry.key.op, list[Row]()
    failure: Result | None = None
    for row in entry.rows:
        if row.config is None:
            rows.append(row)
            continue
        without = _configs(others, row.tokens)
        result = Result(WHOLE_LAYERS, row.tokens, without | {op: row.config})
        known = journal.get(entry.key, WHOLE_LAYERS, row.tokens, result.config)
        if known and known.failure is None:
            result = known
        elif failure:  # each crash would cost a restart
            result = replace(result, failure=failure.failure)
        else:
            result = _measured(result, without, supervisor, hang_s)
            journal.add(entry.key, result)
            failure = result if result.fatal else None
        if result.failure is None:
            assert result.time_us and result.stock_us
            times = f"{result.time_us:.1f} us with it and {result.stock_us:.1f} without"
            say(f"{op}: {row.tokens} tokens: a whole layer takes {times}")
            row = replace(row, layers_us=result.time_us, layers_without_us=result.stock_us)
            rows.append(decide_in_layers(row))
        else:
            reason = f"the trial of whole layers {result.first_line}"
            rows.append(replace(row, config=None, reason=reason, unsettled=True))
    return replace(entry, rows=tuple(rows))


def _configs(entries: Mapping[str, Entry], tokens: int) -> dict[str, Config]:
    covering = {op: entry for op, entry in entries.items() if tokens <= entry.rows[-1].tokens}
    return {op: config for op, entry in covering.items() if (config := entry.config_for(tokens))}


def _measured(result: Result, without: Config, supervisor: Supervisor, hang_s: float) -> Result:
    def time_us(config: Config | None) -> float:
        return supervisor.call(WHOLE_LAYERS, "time_us", result.tokens, config, timeout_s=hang_s)

    try:
        return timed_in_turn(result, without, time_us)
    except TrialError as error:
        return replace(result, failure=str(error), fatal=error.fatal)
