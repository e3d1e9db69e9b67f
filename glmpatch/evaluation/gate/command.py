"""Check that a server works, and that it gives the same answers as a reference."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate.prompts import LONG_BEYOND, SHORTEST_LONG
from glmpatch.evaluation.gate.recording import FILE, Recording
from glmpatch.evaluation.gate.steps import Verification, calibrated, reference_env
from glmpatch.evaluation.prompt_file import read_requests
from glmpatch.evaluation.prompt_layouts import Own
from glmpatch.evaluation.target import Server, Target
from glmpatch.host.files import make_writable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser)
    gate = parser.add_argument_group("gate")
    mode = gate.add_mutually_exclusive_group()
    mode.add_argument(
        "--record", type=Path, metavar="FILE", help="store a reference; launches stock vLLM"
    )
    mode.add_argument(
        "--reference", metavar="FILE|URL", help="compare with this, instead of launching stock vLLM"
    )
    gate.add_argument(
        "--calibration",
        metavar="FILE|URL",
        help="a second correct configuration; its distance from the reference sets the tolerance",
    )
    gate.add_argument("--reference-api-key", help="the key for those two URLs")
    gate.add_argument("--bf16", action="store_true", help="the reference is the BF16 model")
    gate.add_argument("--exact", action="store_true", help="demand identical answers")
    gate.add_argument("--prompts", type=Path, metavar="FILE", help="add your own prompts or chats")
    gate.add_argument(
        "--long-context",
        type=int,
        nargs="?",
        const=math.inf,
        metavar="TOKENS",
        help=f"add cached contexts past {LONG_BEYOND:,}, up to this (default: the server's limit)",
    )
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    _check_options(args)
    own = read_requests(args.prompts) if args.prompts else []
    target = targets.from_arguments(args, "verify")
    steps = Verification(target.out)
    if target.url and not (args.reference or args.record):
        with target.serve("server") as server:
            steps.check(server)
            steps.record(server, own, repeat=False, long_context=args.long_context)
        print("Every answer was whole and finite. Nothing was compared: that needs --reference.")
    elif args.record:
        _make_reference(args, target, steps, own, args.record)
        print(f"Wrote {args.record}")
    else:
        reference = _make_reference(args, target, steps, own, target.out / FILE)
        with target.serve("patched") as server:
            steps.check(server)
            steps.gate(server, reference, exact=args.exact)
    steps.finish()
    return 0


def _check_options(args: argparse.Namespace) -> None:
    running = args.url or args.no_server
    if args.long_context is not None and args.long_context < SHORTEST_LONG:
        raise GlmpatchError(f"--long-context takes {SHORTEST_LONG:,} tokens or more.")
    if (args.prompts or args.long_context) and args.reference and not _is_url(args.reference):
        option = "--prompts" if args.prompts else "--long-context"
        raise GlmpatchError(f"A recording holds its own prompts: give {option} with --record.")
    if args.exact and (args.record or (running and not args.reference)):
        raise GlmpatchError("--exact needs something to compare with: give --reference.")
    if args.calibration and running and not (args.reference or args.record):
        raise GlmpatchError("--calibration needs --reference or --record.")
    if args.calibration and (args.exact or args.bf16):
        raise GlmpatchError("--exact and --bf16 fix the tolerance: drop --calibration.")
    if args.bf16 and not (args.reference or args.record):
        raise GlmpatchError("--bf16 describes a reference: give --reference or --record.")
    if args.record:
        make_writable(args.record.parent)
        if args.record.exists() and not args.record.is_file():
            raise GlmpatchError(f"--record takes a file, and {args.record} is a folder or device.")
        if args.record.exists() and args.record.stat().st_size:
            try:
                Recording.load(args.record)
            except GlmpatchError as error:
                raise GlmpatchError(f"--record replaces only a recording. {error}") from error


def _make_reference(
    args: argparse.Namespace, target: Target, steps: Verification, own: Own, path: Path
) -> Recording:
    """Load or record the reference, calibrate it, and keep it at `path`."""
    stored = args.calibration and not _is_url(args.calibration)
    second = Recording.load(Path(args.calibration)) if stored else None
    needs_calibration = not (args.calibration or args.exact or args.bf16)
    can_restart = not (args.reference or target.url)
    record = partial(steps.record, own=own, long_context=args.long_context)
    if args.reference and not _is_url(args.reference):
        reference = Recording.load(Path(args.reference))
    elif args.reference:
        reference = record(_remote(args.reference, args), repeat=needs_calibration)
    else:
        with target.serve("stock", reference_env(target)) as server:
            steps.check(server)
            reference = record(server, repeat=needs_calibration and not can_restart)
    reference.bf16 |= args.bf16
    reference.save(path)  # Now, since what follows can fail and this took GPU time.

    if args.calibration and not second:
        second = steps.record_like(_remote(args.calibration, args), reference)
    if second:
        reference = reference.calibrated_by(second)
    elif needs_calibration and can_restart:
        reference = calibrated(steps, target, reference)
    reference.save(path)
    steps.check_reference(reference)
    return reference


def _is_url(source: str) -> bool:
    return "://" in source


def _remote(url: str, args: argparse.Namespace) -> Server:
    client = Client(url, args.reference_api_key)
    return Server(client, client.url)
