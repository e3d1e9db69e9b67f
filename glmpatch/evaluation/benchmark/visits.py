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


@dataclass(frozen=True)
class Entrant:
    """A server to measure. `on_start` is called before its runs, and may raise GlmpatchError."""

    name: str
    target: Target
    point: sweep.Point = field(default_factory=dict)
    is_baseline: bool = False
    on_start: Callable[[Server], None] = lambda server: None

    @classmethod
    def at(cls, target: Target, point: sweep.Point) -> "Entrant":
        return cls(target.label(sweep.environment(point), sweep.arguments(point)), target, point)

    def side(self, session: Session) -> Side:
        new = Side(point=dict(self.point), is_baseline=self.is_baseline)
        return session.results.sides.setdefault(self.name, new)

    def serve(self, log_name: str) -> contextlib.AbstractContextManager[Server]:
        point = self.point
        return self.target.serve(log_name, sweep.environment(point), sweep.arguments(point))


def visit(
    session: Session,
    entrant: Entrant,
    goal: int | None = None,
    since: int = 0,
    beside: Entrant | None = None,
) -> bool:
    """Start a server only if it lacks runs, and return whether all went well.

    `beside` is a baseline that already runs. A failure is kept with the side, and ends no sweep.
    """
    other, side = beside.side(session) if beside else None, entrant.side(session)
    sides = [side, *([other] if other else [])]
    for each in sides:
        each.error = None
    if beside:
        side.baseline = beside.name
    if not session.remaining(side, goal, since, other):
        return True
    log_name = f"{session.log_name}-{session.results.visits + 1}"
    began, blamed = session.results.visits, side
    try:
        with contextlib.ExitStack() as stack:
            partner = None
            if beside and other and not is_dry_run():
                blamed, partner = other, (stack.enter_context(beside.serve(log_name)), other)
                print(f"Taking turns with {partner[0].client.model} at {beside.name}")
            blamed, server = side, stack.enter_context(entrant.serve(log_name))
            entrant.on_start(server)
            print(f"Measuring {entrant.name}", flush=True)
            session.measure(server, side, goal, since, partner)
    except GlmpatchError as error:
        if is_dry_run():
            raise
        blamed = next((each for each in sides if each.error), blamed)
        blamed.error = str(error)
        name = beside.name if beside and blamed is other else entrant.name
        print(f"{name} failed: {error}", file=sys.stderr)
        session.results.visits = began + 1  # The next start must not overwrite this one's log.
    else:
        if side.patches:
            print(f"  It ran {side.patches.summary}")
    session.save()
    return not any(each.error for each in sides)


def bracket(session: Session, ours: Entrant, baselines: Sequence[Entrant]) -> None:
    """For servers that cannot be up together: each baseline, `ours`, and the best baseline again.

    The baseline's runs are split between its two visits.
    """
    before = opening_runs(session)
    after = session.repeats - before
    sound = [each for each in baselines if visit(session, each, before)]
    side, names = ours.side(session), [each.name for each in sound]
    if side.baseline not in names:
        side.baseline = _fastest(session, names) if names else None
    if visit(session, ours) and after and side.baseline:
        visit(session, sound[names.index(side.baseline)], after, since=side.last_visit)


def opening_runs(session: Session) -> int:
    return math.ceil(session.repeats / 2)


def _fastest(session: Session, names: Sequence[str]) -> str:
    """The side with the least mean latency, over the workloads that all of them ran."""
    sides = session.results.sides
    common = [w.name for w in session.chosen if all(w.name in sides[name].runs for name in names)]
    return min(names, key=lambda name: sides[name].overall(common) or math.inf)
