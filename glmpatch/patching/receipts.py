"""What each patch did in this process. Adapters report here; the launcher reads the result."""

from __future__ import annotations

from collections import Counter, defaultdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Activity:
    def __init__(self) -> None:
        self.chosen: list[str] = []
        self.declined: list[str] = []
        self.launches: Counter[str] = Counter()
        self.notes: dict[str, Any] = {}
        self.failed: str | None = None


_activity: defaultdict[str, _Activity] = defaultdict(_Activity)


def chosen(patch: str, detail: str) -> None:
    """The patch will launch kernels in this process: the start fails unless one is seen."""
    if detail not in _activity[patch].chosen:
        _activity[patch].chosen.append(detail)


def declined(patch: str, reason: str) -> None:
    """The patch leaves some or all of its work to stock vLLM."""
    if reason not in _activity[patch].declined:
        _activity[patch].declined.append(reason)


def withdrawn(patch: str, reason: str) -> None:
    """A patch that was chosen leaves everything to stock vLLM after all."""
    _activity[patch].chosen.clear()
    declined(patch, reason)


def failed(patch: str, reason: str) -> None:
    """The patch failed its check on this node and has withdrawn itself. The server goes on."""
    withdrawn(patch, reason)
    _activity[patch].failed = reason


def launched(patch: str, kernel: str) -> None:
    """Count a launch. One inside a CUDA graph counts at capture, not at each replay."""
    _activity[patch].launches[kernel] += 1


def launch_count(patch: str) -> int:
    return sum(_activity[patch].launches.values())


def note(patch: str, key: str, value: Any) -> None:
    """Keep a JSON value in the receipt."""
    _activity[patch].notes[key] = value


def activity(patch: str) -> dict[str, Any]:
    """A copy of the patch's `chosen`, `declined`, `launches`, `notes` and, if it has, `failed`."""
    seen = _activity[patch]
    return {
        "chosen": list(seen.chosen),
        "declined": list(seen.declined),
        "launches": dict(seen.launches),
        "notes": dict(seen.notes),
        **({"failed": seen.failed} if seen.failed else {}),
    }


def clear() -> None:
    _activity.clear()
