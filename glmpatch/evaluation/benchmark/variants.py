"""The order in which servers are started and measured, so that drift cannot pass for a gain."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.benchmark.results import Side
from glmpatch.evaluation.benchmark.session import Session
from glmpatch.evaluation.target import Server, Target, is_dry_run
from glmpatch.host.secrets import hide


@dataclass(frozen=True)
class Variant:
    """A server to measure. `on_start` is called before its runs, and may raise GlmpatchError."""

    name: str
    target: Target
    point: sweep.Point = field(default_factory=dict)
    is_baseline: bool = False
    on_start: Callable[[Server], None] = lambda server: None

    @classmethod
    def at(cls, target: Target, point: sweep.Point) -> "Variant":
        return cls(target.label(sweep.environment(point), sweep.arguments(point)), target, point)

    def side(self, session: Session) -> Side:
        new = Side(point=dict(self.point), is_baseline=self.is_baseline)
        return session.results.sides.setdefault(self.name, new)

    def serve(self, log_name: str) -> contextlib.AbstractContextManager[Server]:
        point = self.point
        return self.target.serve(log_name, sweep.environment(point), sweep.arguments(point))


def measure(
    session: Session,
    variant: Variant,
    repeats: int | None = None,
    since: int = 0,
    beside: Variant | None = None,
) -> bool:
    """Start a server only if it lacks runs, and return whether all went well.

    `beside` is a baseline that already runs. A failure is kept with the side, and ends no sweep.
    """
    variants = [variant, *([beside] if beside else [])]
    sides = {each.name: each.side(session) for each in reversed(variants)}
    for each in sides.values():
        each.error = None
    side = sides[variant.name]
    if beside:
        side.baseline = beside.name
    if not session.remaining(list(sides.values()), repeats, since):
        return True
    number, starting = session.results.visits + 1, variant.name
    try:
        with contextlib.ExitStack() as stack:
            servers = []
            if beside and not is_dry_run():  # First, so that its failure costs no start.
                starting = beside.name
                server = stack.enter_context(beside.serve("baseline"))
                print(f"Alternating with {server.client.model} at {beside.name}")
                servers.append((server, sides[beside.name]))
            starting = variant.name
            server = stack.enter_context(variant.serve(f"{session.log_name}-{number}"))
            variant.on_start(server)
            print(f"Measuring {variant.name}", flush=True)
            session.measure([(server, side), *servers], repeats, since)
    except GlmpatchError as error:
        if is_dry_run():
            raise
        name = next((name for name, each in sides.items() if each.error), starting)
        sides[name].error = hide(str(error), session.secrets)
        print(f"{name} failed: {sides[name].error}", file=sys.stderr)
        session.results.visits = number  # The next start must not overwrite this one's log.
    else:
        if side.patches:
            print(f"  It ran {side.patches.summary}")
    session.save()
    return not any(each.error for each in sides.values())


def bracket(session: Session, ours: Variant, baselines: Sequence[Variant]) -> None:
    """For servers that cannot be up together: each baseline, `ours`, and the best baseline again.

    The baseline's repeats are split between its two server runs.
    """
    before = opening_repeats(session)
    after = session.repeats - before
    sound = {each.name: each for each in baselines if measure(session, each, before)}
    side = ours.side(session)
    if side.baseline not in sound:
        side.baseline = _fastest(session, list(sound)) if sound else None
    if measure(session, ours) and after and side.baseline:
        measure(session, sound[side.baseline], after, since=side.last_visit)


def opening_repeats(session: Session) -> int:
    return math.ceil(session.repeats / 2)


def _fastest(session: Session, names: Sequence[str]) -> str:
    """The side with the least mean latency, over the workloads that all of them ran."""
    sides = session.results.sides
    common = [w.name for w in session.chosen if all(w.name in sides[name].runs for name in names)]
    return min(names, key=lambda name: sides[name].overall(common) or math.inf)
