"""Measure a server's latency, throughput and cost, alone or against a baseline."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.benchmark import session as sessions
from glmpatch.evaluation.benchmark import stock, sweep, variants, workloads
from glmpatch.evaluation.benchmark.results import Results
from glmpatch.evaluation.benchmark.session import Session
from glmpatch.evaluation.benchmark.variants import Variant
from glmpatch.evaluation.client import base_url
from glmpatch.evaluation.prompt_file import read_requests
from glmpatch.evaluation.target import Target

_SWEEP_WORKLOADS = (workloads.LONG_PREFILLS, "c16")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser)
    sessions.add_arguments(parser)
    group = parser.add_argument_group("comparison", "The same --out resumes a run that stopped.")
    group.add_argument(
        "--baseline",
        metavar="stock|URL|FILE",
        help="launch stock vLLM at its best, use another server, or read an earlier results.json",
    )
    group.add_argument("--baseline-api-key", help="the key for that URL")
    group.add_argument(
        "--sweep",
        action="append",
        nargs="?",
        const=sweep.CHUNK_SWEEP,
        default=[],
        metavar="NAME=A,B",
        help="launch once for each value of a vLLM flag, a patch (on, off) or a GLMPATCH_* "
        "variable; alone, chunk sizes 2,048 to 32,768",
    )
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    points = sweep.points(args.sweep)
    own = read_requests(args.prompts) if args.prompts else []
    target = targets.from_arguments(args, "benchmark")
    against_stock = args.baseline == "stock"
    if target.url and (args.sweep or against_stock):
        raise GlmpatchError("--sweep and --baseline stock launch servers: give --model instead.")
    url = base_url(args.baseline) if "://" in (args.baseline or "") else None
    remote = Target(target.out, url=url, api_key=args.baseline_api_key) if url else None
    names = args.workloads or (_SWEEP_WORKLOADS if args.sweep else None)
    session = Session.new(args, target, own, names, remote)
    session.resume()

    stored = args.baseline and not (against_stock or remote)
    earlier = _stored_baseline(session, args.baseline) if stored else None
    for point in points:
        ours = Variant.at(target, point)
        if against_stock:
            variants.bracket(session, ours, stock.baselines(target, point))
        elif remote:
            theirs = Variant(f"{url} (baseline)", remote, is_baseline=True)
            variants.measure(session, ours, beside=theirs)
            if session.results.sides[theirs.name].error:
                break  # Spend no GPU time on comparisons that cannot be made.
        else:
            ours.side(session).baseline = earlier
            variants.measure(session, ours)
    session.publish()
    return int(any(side.error for side in session.results.sides.values()))


def _stored_baseline(session: Session, source: str) -> str:
    """Copy in the one server that the results in `source` measured, and return its name."""
    earlier = Results.load(Path(source))
    measured = [(n, s) for n, s in earlier.sides.items() if not (s.is_baseline or s.error)]
    if len(measured) != 1:
        raise GlmpatchError(f"{source} must hold one measured server to serve as a baseline.")
    for key in ("quick", "prompts"):
        if earlier.settings.get(key) != session.results.settings[key]:
            also = ", or by a release that sent them differently" * (key == "prompts")
            raise GlmpatchError(f"{source} was measured with a different --{key}{also}.")
    for workload in session.chosen:
        if earlier.workloads.get(workload.name, str(workload)) != str(workload):
            raise GlmpatchError(f"In {source}, the workload {workload.name} was another.")
    ((name, side),) = measured
    if not any(side.runs.get(workload.name) for workload in session.chosen):
        raise GlmpatchError(f"{source} holds none of the chosen workloads.")
    name = f"{name} (from {source})"
    side.is_baseline, side.baseline, side.point = True, None, {}
    for runs in side.runs.values():
        for run in runs:
            run.visit = None  # What the host did between then and now is unknown.
    session.results.sides[name] = side
    return name
