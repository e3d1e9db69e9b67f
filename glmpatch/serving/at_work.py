"""What a server's receipts prove: which patches change something, and why the others do not."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from glmpatch.errors import printable
from glmpatch.ops import OPS
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patching.receipt_reports import Receipt, writer_of

# One patch in one receipt, by the process that wrote it.
_Entries = Sequence[tuple[str, dict[str, Any]]]
_OFF = "it is switched off"


@dataclass(frozen=True)
class Sizes:
    """A range of tokens a step. `last` is None for no limit; `stock` says why it is not ours."""

    first: int
    last: int | None
    stock: str | None

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first} or more"
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}"


@dataclass(frozen=True)
class Outcome:
    """`reasons` say why the patch is not at work, or why a part of its work is left to stock."""

    name: str
    is_op: bool
    at_work: bool
    reasons: tuple[str, ...] = ()
    sizes: tuple[Sizes, ...] = ()

    def __str__(self) -> str:
        if not self.at_work:
            return f"{self.name}: {'stock' if self.is_op else 'idle'}: {'; '.join(self.reasons)}"
        ours = self.ours
        parts = [f"runs at {ours} tokens a step" if ours else "at work"]
        parts += [f"stock at {each} ({printable(each.stock)})" for each in self.sizes if each.stock]
        parts += [f"stock in part ({reason})" for reason in self.reasons]
        return f"{self.name}: {'; '.join(parts)}"

    @property
    def ours(self) -> str:
        return ", ".join(str(each) for each in self.sizes if not each.stock)


@dataclass(frozen=True)
class AtWork:
    """An outcome for each patch. There are none if there was no receipt."""

    outcomes: tuple[Outcome, ...]

    @property
    def ops(self) -> list[str]:
        """The ops whose kernels have launched on every rank."""
        return [each.name for each in self.outcomes if each.at_work and each.is_op]

    @property
    def patches(self) -> list[str]:
        """Every patch that changes something, ops included. With none, the server is stock."""
        return [each.name for each in self.outcomes if each.at_work]

    def summary(self) -> str:
        if not self.outcomes:
            return "no receipts, so no patch is known to be at work"
        if not self.patches:
            return "stock vLLM: no patch is at work"
        kernels = [
            f"{each.name} ({each.ours} tokens)" if each.ours else each.name
            for each in self.outcomes
            if each.at_work and each.is_op
        ]
        others = [name for name in self.patches if name not in self.ops]
        ours = f"kernels: {', '.join(kernels)}" if kernels else "NO kernel of glmpatch is at work"
        return f"{ours}; other patches: {', '.join(others) or 'none'}"

    def lines(self) -> list[str]:
        """A line for each patch that is on, ops first, and one for all that are off."""
        on = [each for each in self.outcomes if each.reasons != (_OFF,)]
        lines = [str(each) for each in sorted(on, key=lambda each: not each.is_op)]
        if off := [each.name for each in self.outcomes if each not in on]:
            lines.append(f"switched off: {', '.join(off)}")
        return lines or [self.summary()]

    def as_json(self) -> dict[str, Any]:
        details = {
            each.name: {
                "is_op": each.is_op,
                "at_work": each.at_work,
                "reasons": list(each.reasons),
                "sizes": [asdict(sizes) for sizes in each.sizes],
            }
            for each in self.outcomes
        }
        return {"ops": self.ops, "patches": self.patches, "details": details}


def at_work(receipts: Sequence[Receipt]) -> AtWork:
    outcomes = []
    for name in _unique(name for receipt in receipts for name in receipt["patches"]):
        entries = [(writer_of(each), each["patches"].get(name, {})) for each in receipts]
        if all(entry.get("state", "off") == "off" for _, entry in entries):
            outcomes.append(Outcome(name, name in OPS, False, (_OFF,)))
        elif failed := _unique(printable(e["failed"]) for _, e in entries if "failed" in e):
            outcomes.append(Outcome(name, name in OPS, False, failed))
        else:
            outcomes.append((_op if name in OPS else _other)(name, entries))
    return AtWork(tuple(outcomes))


def _op(name: str, entries: _Entries) -> Outcome:
    ranks = [(writer, entry) for writer, entry in entries if writer.startswith("rank ")]
    reasons = _declined(ranks)
    # The ranks read one plan and agree on every check, so the first speaks for all.
    noted = ranks[0][1].get("notes", {}).get("sizes", ()) if ranks else ()
    sizes = tuple(Sizes(each["first"], each["last"], each["stock"]) for each in noted)
    idle = [writer for writer, entry in ranks if not entry.get("launches")]
    if ranks and not idle:
        return Outcome(name, True, True, reasons, sizes)
    if not ranks:
        reasons = ("no worker has left a receipt",)
    elif len(idle) < len(ranks):
        reasons += (f"its kernels have not launched on {', '.join(idle)}",)
    elif any(not each.stock for each in sizes):
        reasons += ("it is set up, but no step has reached its kernels yet",)
    elif not reasons:
        reasons = _unique(printable(each.stock) for each in sizes)
    return Outcome(name, True, False, reasons or ("no layer has reached its kernels",), sizes)


def _other(name: str, entries: _Entries) -> Outcome:
    """Being called proves little: such a patch counts launches or leaves a note if it acts."""
    reasons = _declined(entries)
    applied = [entry for _, entry in entries if entry.get("state") == "applied"]
    is_scheduler = any(patch.name == name for patch in SCHEDULER_PATCHES)
    acted = any(
        entry["notes"] or (is_scheduler and "called" in entry["targets"].values())
        for entry in applied
    )
    if any(entry["launches"] for entry in applied) or (acted and not reasons):
        return Outcome(name, False, True, reasons)
    return Outcome(name, False, False, reasons or ("it has found nothing to change",))


def _declined(entries: _Entries) -> tuple[str, ...]:
    return _unique(printable(text) for _, entry in entries for text in entry.get("declined", ()))


def _unique(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
