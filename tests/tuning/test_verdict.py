import pytest

from glmpatch.plan import Row
from glmpatch.tuning.verdict import decide


def taken(times, owns_layout):
    rows = [Row(tokens, {}, "", 100.0, us, 0.001) for tokens, us in times.items()]
    decided = decide(rows, owns_layout=owns_layout)
    assert all((row.config is None) == bool(row.reason) for row in decided)
    return [row.tokens for row in decided if row.config is not None]


def test_each_size_must_win_by_three_percent():
    assert taken({1: 97.0, 2: 97.2, 4: 130.0}, owns_layout=False) == [1]


@pytest.mark.parametrize(
    ("times", "wins"),
    [
        ({1: 80.0, 96: 104.0, 8192: 104.9}, True),
        ({1: 80.0, 96: 80.0, 8192: 105.1}, False),
        ({1: 50.0, 96: 105.1, 8192: 90.0}, False),
        ({1: 98.0, 96: 98.0, 8192: 50.0}, False),
        ({8192: 50.0}, False),
    ],
)
def test_a_layout_is_taken_whole_or_not_at_all(times, wins):
    assert taken(times, owns_layout=True) == (list(times) if wins else [])
