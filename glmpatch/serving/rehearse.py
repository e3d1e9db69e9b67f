"""`glmpatch rehearse`: compiles the kernels as a start would, with no GPU."""

import argparse

from glmpatch.errors import GlmpatchError
from glmpatch.serving.environment import offline_environment, use_own_venv
from glmpatch.tuning.rehearsal import rehearse

_ARCHS = (90, 100, 103)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", type=int, choices=_ARCHS, default=100, help="H200 is 90, B200 100 (the default)"
    )
    parser.add_argument(
        "--sample", type=int, metavar="N", help="only N of each op's candidates (default: all)"
    )


def run(args: argparse.Namespace) -> int:
    if args.sample is not None and args.sample < 1:
        raise GlmpatchError(f"--sample must be 1 or more, not {args.sample}")
    failures = compile_failures(args.arch, args.sample)
    verdict = "These would stay stock on" if failures else "Every kernel tried compiles for"
    print(f"{verdict} sm_{args.arch}{':' if failures else '.'}", *failures, sep="\n")
    return 1 if failures else 0


def compile_failures(arch: int, sample: int | None) -> list[str]:
    """In the launcher's environment, since PATH and the like decide which compilers are used."""
    use_own_venv()
    return rehearse(arch, sample, offline_environment())
