"""Find the fastest settings for a workload on this node, prove them, and write them to a file."""

import argparse
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.benchmark import conditions, stock, sweep, tables, variants, workloads
from glmpatch.evaluation.benchmark import session as sessions
from glmpatch.evaluation.benchmark.results import FILE, Results, Side
from glmpatch.evaluation.benchmark.session import Session
from glmpatch.evaluation.benchmark.variants import Variant
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.evaluation.gate.steps import reference_env
from glmpatch.evaluation.optimize import collectives, outcome, search
from glmpatch.evaluation.optimize.budget import Budget, OutOfTime
from glmpatch.evaluation.optimize.confirmation import confirm
from glmpatch.evaluation.prompt_file import read_requests
from glmpatch.evaluation.prompt_layouts import Own
from glmpatch.evaluation.target import Target
from glmpatch.host.files import read_stored, write_json
from glmpatch.host.secrets import hide

PROGRESS_FILE = "search.json"
_MINUTES = 240.0
_WORKLOADS = ("single", "c16", "c64", "agent")
_SEARCH_ROUNDS = 2
_MAX_PROMPTS = 64
_GATED_PROMPTS = 16
# Two stock servers, the gate's calibration, the winner and stock again; one more for recording.
_CONFIRMATION_STARTS = 6
# On a node, those two stock servers may also be tried with the flags that stock gains by.
_NODE_BASELINES = 2


class Progress(BaseModel):
    """All that is needed to resume. `searched` says what the search that ended was given."""

    format: str = "glmpatch-search/1"
    spent_s: float = 0.0
    start_s: float = 0.0
    round_s: float = 0.0
    tried: Results
    searched: str | None = None
    untried: list[str] = []
    winner: str | None = None
    stock_flags: dict[str, str] = {}
    refused: list[str] = []  # Collectives. What failed once may be a race, and pass the next time.
    confirming: str | None = None
    confirmation: Results


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser, running=False)
    sessions.add_arguments(parser)
    group = parser.add_argument_group("search", "The same --out resumes a run that stopped.")
    limit = group.add_mutually_exclusive_group()
    limit.add_argument(
        "--minutes",
        type=sessions.positive(float),
        default=_MINUTES,
        help="the budget, over all attempts (default %(default)g)",
    )
    limit.add_argument("--dollars", type=sessions.positive(float), help="the same, in money")
    group.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="try only these values of a vLLM flag, a patch (on, off) or a GLMPATCH_* variable",
    )
    group.add_argument(
        "--reference", type=Path, metavar="FILE", help="gate on this recording of glmpatch verify"
    )
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    if not Env.read().patching:
        raise GlmpatchError("With GLMPATCH=off this would compare stock vLLM with itself.")
    asked = sweep.axes(args.search)
    own = read_requests(args.prompts) if args.prompts else []
    reference = Recording.load(args.reference) if args.reference else None
    target = targets.from_arguments(args, "optimize")
    if target.args.settings:
        raise GlmpatchError("--settings is this command's result. Give vLLM's arguments instead.")
    axes = search.axes(target, asked)
    whole = Session.new(
        args, target, own, args.workloads or ([workloads.OWN] if own else _WORKLOADS)
    )
    whole.results.settings["workloads"] = list(whole.results.workloads)
    searching, confirming = _split(whole)
    progress = _progress(target.out, searching.results, confirming.results)
    minutes = 60 * args.dollars / args.price_per_hour if args.dollars else args.minutes
    budget = Budget(minutes, args.price_per_hour, progress.spent_s)

    def save() -> None:
        progress.spent_s = budget.spent_s
        write_json(target.out / PROGRESS_FILE, progress.model_dump(), private=True)

    searching.results, searching.on_save, confirming.on_save = progress.tried, save, save
    print(budget)
    print(f"Workloads: {', '.join(whole.results.workloads)}")
    searched = ", ".join(axis.name for axis in axes) or "nothing but the given settings"
    print(f"Searching, while the budget lasts: {searched}", flush=True)
    try:
        if progress.searched != (given := repr((minutes, axes))):
            progress.winner = _search(searching, target, axes, progress, budget, args.repeats)
            progress.searched = given
        with budget.enforced():
            winner = _confirm(confirming, target, progress, reference, own[:_GATED_PROMPTS])
    except OutOfTime:
        raise GlmpatchError(
            "The budget ran out before a winner was confirmed. What was measured is kept: run "
            f"this again with --out {target.out} and a larger --minutes or --dollars."
        ) from None
    finally:
        save()
    results = confirming.results
    results.search = progress.tried.sides
    results.outcome = outcome.write(results, winner.name, target)
    if progress.untried:
        results.outcome.insert(0, f"The budget left no time for: {', '.join(progress.untried)}.")
    if len(own) == 1:
        results.outcome.insert(0, "With one prompt, the search and the confirmation shared it.")
    confirming.withheld = False
    confirming.publish()
    print(f"This took {budget.in_words(budget.spent_s)}.")
    return 0


def _split(whole: Session) -> tuple[Session, Session]:
    """The sessions of the search and of the confirmation, with half of the user's prompts each."""

    def part(second: bool) -> Session:
        chosen = []
        for workload in whole.chosen:
            middle = len(workload.own) // 2
            own = workload.own[middle:] if second or not middle else workload.own[:middle]
            count = min(workload.count, len(own), max(_MAX_PROMPTS, 2 * workload.concurrency))
            chosen.append(replace(workload, own=own, count=count) if own else workload)
        results = whole.results.model_copy(deep=True)
        results.workloads = {workload.name: str(workload) for workload in chosen}
        return replace(whole, chosen=chosen, results=results, withheld=True)

    rounds = min(whole.repeats, _SEARCH_ROUNDS)
    return replace(part(False), repeats=rounds, log_name="search"), part(True)


def _progress(out: Path, tried: Results, confirmation: Results) -> Progress:
    if not (path := out / PROGRESS_FILE).exists():
        if (out / FILE).exists():
            raise GlmpatchError(f"{out} holds the figures of an earlier run: give another --out.")
        return Progress(tried=tried, confirmation=confirmation)
    earlier = read_stored(Progress, path, "search", PROGRESS_FILE)
    if any(conditions.can_resume(e, tried, path) for e in (earlier.tried, earlier.confirmation)):
        return earlier
    return Progress(spent_s=earlier.spent_s, tried=tried, confirmation=confirmation)


def _confirm(
    session: Session, target: Target, progress: Progress, reference: Recording | None, own: Own
) -> Variant:
    """The search's winner, or if that fails, the same without the collectives that it chose."""
    recorded = reference.model_dump_json() if reference else ""

    def key() -> str:
        return conditions.digest([f"{progress.winner}{progress.stock_flags}{recorded}".encode()])

    if progress.confirming != key():
        progress.confirming, progress.confirmation = key(), session.results
    results = session.results = progress.confirmation
    if not results.gate:  # The candidate of an earlier attempt may be the one that fails now.
        (target.out / outcome.UNPROVEN_FILE).unlink(missing_ok=True)
    tried = progress.tried.sides[progress.winner or ""]
    winner = Variant.at(target, tried.point)
    print(f"Confirming {winner.name}, on fresh prompts. Figures follow if it passes the gate.")
    try:
        confirm(session, winner, progress.stock_flags, reference, own)
    except GlmpatchError:
        failed, suspects = results.sides.get(winner.name), collectives.switched_on(winner.point)
        if not (suspects and failed and failed.error):
            raise
        tried.error, results.gate = results.sides.pop(winner.name).error, None
        point = {name: value for name, value in winner.point.items() if name not in suspects}
        progress.refused += suspects
        progress.winner = Variant.at(target, point).name
        progress.tried.sides.setdefault(progress.winner, Side(point=point))
        progress.confirming = key()  # Stock's runs still hold.
        return _confirm(session, target, progress, reference, own)
    return winner


def _search(
    session: Session,
    target: Target,
    axes: Sequence[search.Axis],
    progress: Progress,
    budget: Budget,
    repeats: int,
) -> str:
    """The name of the best server that there was time to find, with enough left to confirm it.

    Stock has a search of its own, over the flags that may gain more there than with our patches.
    """
    untried: list[str] = []
    progress.stock_flags = {}
    if not axes:  # The confirmation measures the only candidate.
        progress.untried = untried
        (only := Variant.at(target, {})).side(session)
        return only.name

    more_stock = _NODE_BASELINES if any(axis.name in stock.NODE_FLAGS for axis in axes) else 0

    def measure(variant: Variant) -> Side | None:
        began, ready = time.monotonic(), []
        variant = replace(variant, on_start=lambda _: ready.append(time.monotonic()))
        if not variants.measure(session, variant):
            return None
        if ready:
            # The first start also tunes, compiles and reads the weights cold.
            progress.start_s = (ready[0] - began) / (1 if progress.start_s else 2)
            progress.round_s = (time.monotonic() - ready[0]) / session.repeats
        side = variant.side(session)
        mean = tables.rounded(side.overall(list(side.runs)))
        print(f"{variant.name}: about {mean} ms a request", flush=True)
        return side

    def measure_if_there_is_time(change: str, point: sweep.Point) -> Side | None:
        if change in progress.refused:
            return None
        variant = Variant.at(target, point)
        known = session.results.sides.get(variant.name)
        if known and not (known.error or session.remaining([known])):
            return known
        rounds = 2 * repeats + (1 + more_stock) * math.ceil(repeats / 2)
        keep_s = (_CONFIRMATION_STARTS + more_stock) * progress.start_s + rounds * progress.round_s
        if budget.left_s > keep_s + progress.start_s + session.repeats * progress.round_s:
            try:
                with budget.enforced(keep_s):
                    if change in collectives.switched_on(point):
                        collectives.require_trial(variant, change)
                    return measure(variant)
            except GlmpatchError as error:
                variant.side(session).error = hide(str(error), session.secrets)
                print(f"{variant.name}: {variant.side(session).error}", flush=True)
                return None
            except OutOfTime:
                variant.side(session).error = "It took more time than the budget had for it."
        untried.append(change)
        return None

    with budget.enforced():
        best = measure(Variant.at(target, {}))
    if not best:
        raise GlmpatchError(
            "The launcher's defaults could not be measured, so nothing was searched."
        )
    rival = None
    for axis in axes:
        if axis.name in stock.NODE_FLAGS:  # Stock first, so that a short budget never favours us.
            on_stock = partial(measure_if_there_is_time, f"{axis.name} on stock")
            if rival := rival or on_stock(reference_env(target)):
                rival = search.climb(axis, rival, on_stock)
                progress.stock_flags = sweep.flags(rival.point)
        best = search.climb(axis, best, partial(measure_if_there_is_time, axis.name))
    progress.untried = list(dict.fromkeys(untried))
    return Variant.at(target, best.point).name
