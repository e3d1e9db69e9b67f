"""Verify glmpatch against tuned stock vLLM, and then measure both, with one start of each."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.benchmark import session as sessions
from glmpatch.evaluation.benchmark.results import FILE, Side
from glmpatch.evaluation.benchmark.session import TUNED, Session
from glmpatch.evaluation.gate import recording
from glmpatch.evaluation.gate.steps import Verification
from glmpatch.evaluation.prompt_file import read_prompts
from glmpatch.evaluation.target import STOCK
from glmpatch.patching.settings import patching_is_on


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser, running=False)
    sessions.add_arguments(parser)
    parser.add_argument(
        "--reference", type=Path, metavar="FILE", help="gate on this recording of verify_serving.py"
    )
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    if not patching_is_on():
        raise GlmpatchError("With GLMPATCH=off this would compare stock vLLM with itself.")
    own = read_prompts(args.prompts) if args.prompts else []
    reference = recording.Recording.load(args.reference) if args.reference else None
    target = targets.from_arguments(args, "optimize").with_defaults(TUNED)
    if (target.out / FILE).exists():
        raise GlmpatchError(
            f"{target.out} holds the figures of an earlier run: give another --out."
        )
    session = Session.open(args, target, own, args.workloads)
    session.withheld = True
    steps = Verification(target.out)
    stock, patched = Side(is_baseline=True), Side(baseline=target.label(STOCK))
    session.results.sides = {target.label(STOCK): stock, target.label(): patched}

    with target.serve("stock", STOCK) as server:
        steps.check(server)
        reference = reference or steps.record(server, own, repeat=True)
        reference.save(target.out / recording.FILE)
        print("Measuring stock vLLM. Its figures follow once the gate has passed.", flush=True)
        session.measure(server, stock)
    with target.serve("patched") as server:
        steps.check(server)
        verdict = steps.gate(server, reference, exact=False)
        steps.finish()
        session.withheld = False
        session.results.gate = f"The gate passed. {verdict.summary}."
        print("Measuring glmpatch", flush=True)
        session.measure(server, patched)
    session.publish()
    return 0
