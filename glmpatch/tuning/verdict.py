"""The rules that turn measurements into rows of a plan."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from glmpatch.plan import Row

_MIN_SPEEDUP = 1.03
_MAX_SLOWDOWN = 1.05
_MIN_SPEEDUP_OF_LAYERS = 1.005  # an op is a small part of a layer
_MAX_DECODE_TOKENS = 96  # 16 requests with 5 drafts each


def decide(rows: Sequence[Row], *, owns_layout: bool) -> tuple[Row, ...]:
    """Takes the best right config at each token count, and keeps those that earn their place."""
    if owns_layout:
        objection = _objection_to_layout(rows)
        return tuple(_to_stock(row, objection) if objection else row for row in rows)
    return tuple(
        _to_stock(row, f"{_speedup(row):.3f}x stock's speed, below {_MIN_SPEEDUP}x")
        if row.config is not None and _speedup(row) < _MIN_SPEEDUP
        else row
        for row in rows
    )


def decide_in_layers(row: Row) -> Row:
    """Keeps a config that has won alone only if whole layers gain from it too."""
    assert row.layers_us is not None and row.layers_without_us is not None
    if row.layers_without_us / row.layers_us >= _MIN_SPEEDUP_OF_LAYERS:
        return row
    times = f"{row.layers_us:.1f} us with it and {row.layers_without_us:.1f} without"
    return _to_stock(row, f"it wins alone, but a whole layer takes {times}")


def distrusted(rows: Sequence[Row], tokens: int, failure: str) -> tuple[Row, ...]:
    """One failure of a collective may be a race, which no other size, config or try rules out."""
    reason = f"in the node trial, a step of {tokens} tokens {failure}"
    return tuple(Row(row.tokens, None, reason) for row in rows)


def _objection_to_layout(rows: Sequence[Row]) -> str | None:
    rule = "one layout serves all sizes, and"
    for row in rows:
        if row.config is None:
            return f"{rule} no config works at {row.tokens} tokens"
        if (slowdown := 1 / _speedup(row)) > _MAX_SLOWDOWN:
            return f"{rule} {row.tokens} tokens take {slowdown:.3f}x stock's time"
    decode = [_speedup(row) for row in rows if row.tokens <= _MAX_DECODE_TOKENS]
    if not decode:
        return f"{rule} no decode size was measured"
    if (speedup := statistics.geometric_mean(decode)) < _MIN_SPEEDUP:
        return f"{rule} decode has {speedup:.3f}x stock's speed, below {_MIN_SPEEDUP}x"
    return None


def _speedup(row: Row) -> float:
    assert row.stock_us is not None and row.glmpatch_us is not None
    return row.stock_us / row.glmpatch_us


def _to_stock(row: Row, reason: str) -> Row:
    return replace(row, config=None, reason=row.reason or reason)
