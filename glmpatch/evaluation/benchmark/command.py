"""Measure a server's latency, throughput and cost, alone or against a baseline."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.benchmark import session as sessions
from glmpatch.evaluation.benchmark import sweep, workloads
from glmpatch.evaluation.benchmark.results import Results, Side
from glmpatch.evaluation.benchmark.session import TUNED, Session
from glmpatch.evaluation.client import base_url
from glmpatch.evaluation.prompt_file import read_prompts
from glmpatch.evaluation.target import STOCK, Target
from glmpatch.serving.flags import check_values, parse_flags

_SWEEP_WORKLOADS = (workloads.LONG_PREFILLS, "c16")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser)
    sessions.add_arguments(parser)
    group = parser.add_argument_group("comparison", "The same --out resumes a run that stopped.")
    group.add_argument(
        "--baseline",
        metavar="stock|URL|FILE",
        help="launch tuned stock vLLM, use another server, or read an earlier results.json",
    )
    group.add_argument("--baseline-api-key", help="the key for that URL")
    group.add_argument(
        "--sweep",
        action="append",
        nargs="?",
        const=sweep.CHUNK_SWEEP,
        default=[],
        metavar="FLAG=A,B",
        help="launch once for each value of a vLLM flag; alone, chunk sizes 2,048 to 32,768",
    )
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    points = sweep.points(args.sweep)
    for point in points:
        check_values(parse_flags(sweep.arguments(point)))  # Now, not after hours of other points.
    own = read_prompts(args.prompts) if args.prompts else []
    target = targets.from_arguments(args, "benchmark")
    against_stock = args.baseline == "stock"
    if target.url and (args.sweep or against_stock):
        raise GlmpatchError("--sweep and --baseline stock launch servers: give --model instead.")
    if against_stock:
        target = target.with_defaults(TUNED)  # On both sides, so that only the patches differ.
    rival = base_url(args.baseline) if "://" in (args.baseline or "") else None
    stored = args.baseline and not (against_stock or rival)
    earlier = _load_baseline(Path(args.baseline)) if stored else None
    names = args.workloads or (_SWEEP_WORKLOADS if args.sweep else None)
    session = Session.open(args, target, own, names)

    baseline = None
    if earlier:
        baseline = _adopt(session, earlier, args.baseline)
    elif rival:
        baseline = f"{rival} (baseline)"
        rival_target = Target(target.out, url=rival, api_key=args.baseline_api_key)
        if not _measure(session, rival_target, baseline, Side(is_baseline=True)):
            points = []  # Spend no GPU time on a comparison that cannot be made.
    for point in points:
        if against_stock:
            baseline = target.label(STOCK, sweep.arguments(point)) + " (baseline)"
            _measure(session, target, baseline, Side(point=point, is_baseline=True), STOCK)
        name = target.label(None, sweep.arguments(point))
        _measure(session, target, name, Side(point=point, baseline=baseline))
    session.publish()
    return int(any(side.error for side in session.results.sides.values()))


def _measure(
    session: Session, target: Target, name: str, new: Side, env: Mapping[str, str] | None = None
) -> bool:
    """Start a server only if runs are missing. One that fails does not end a sweep."""
    side = session.results.sides.setdefault(name, new)
    side.baseline, side.error = new.baseline, None
    if session.remaining(side):
        log = f"server-{list(session.results.sides).index(name) + 1}"
        try:
            with target.serve(log, env, sweep.arguments(side.point)) as server:
                print(f"Measuring {name}", flush=True)
                session.measure(server, side)
        except GlmpatchError as error:
            if targets.is_dry_run():
                raise
            print(f"{name} failed: {error}", file=sys.stderr)
            side.error = str(error)
        session.save()
    return side.error is None


def _load_baseline(path: Path) -> Results:
    results = Results.load(path)
    if sum(not (side.is_baseline or side.error) for side in results.sides.values()) != 1:
        raise GlmpatchError(f"{path} must hold one measured server to serve as a baseline.")
    return results


def _adopt(session: Session, earlier: Results, source: str) -> str:
    """Copy in the one server that `earlier` measured, and return its name."""
    for key in ("quick", "prompts"):
        if earlier.settings.get(key) != session.results.settings[key]:
            raise GlmpatchError(f"{source} was measured with a different --{key}.")
    name, side = next((n, s) for n, s in earlier.sides.items() if not (s.is_baseline or s.error))
    if not any(side.runs.get(workload.name) for workload in session.chosen):
        raise GlmpatchError(f"{source} holds none of the chosen workloads.")
    name = f"{name} (from {source})"
    side.is_baseline, side.baseline, side.point = True, None, {}
    session.results.sides[name] = side
    return name
