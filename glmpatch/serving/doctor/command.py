"""`glmpatch doctor`: the launcher's checks, with no start."""

import argparse
import os
from collections.abc import Iterator

from glmpatch.checkpoint.findings import Finding
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin, settings
from glmpatch.patching.checks import VLLM_VERSION, IncompatibleVllmError, check_patches
from glmpatch.serving.arguments import preview_command
from glmpatch.serving.doctor.checks import examine_machine, examine_model
from glmpatch.serving.doctor.machine import ASSUMABLE, node_gpus


def _add_assume(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume",
        type=str.lower,
        choices=ASSUMABLE,
        help="check for eight of these, not for this machine's GPUs",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_assume(parser)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or a hub id (default: MODEL_PATH)"
    )
    parser.add_argument(
        "vllm_args", nargs=argparse.REMAINDER, help="after MODEL: the launcher's arguments"
    )


def run(args: argparse.Namespace) -> int:
    # Whatever follows MODEL has been left unread, and --assume may be there too.
    rest = argparse.ArgumentParser(prog="glmpatch doctor", add_help=False, allow_abbrev=False)
    _add_assume(rest)
    args.vllm_args = [word for word in args.vllm_args if word != "--"]
    args.vllm_args = rest.parse_known_args(args.vllm_args, args)[1]
    errors = 0
    for line in _examine(args):
        print(line)
        errors += isinstance(line, Finding) and line.is_error
    print("A start would fail." if errors else "No error found.")
    return 1 if errors else 0


def _examine(args: argparse.Namespace) -> Iterator[Finding | str]:
    patches = settings.selected(PATCHES)
    try:
        check_patches([*patches, builtin.LOADER, builtin.RECEIPTS])
    except IncompatibleVllmError as error:
        first, *rest = str(error).splitlines()
        yield Finding(settings.patching_is_on(), first, [line.strip() for line in rest])
    else:
        yield f"vLLM {VLLM_VERSION}: the targets of {len(patches)} patches are in place"
    gpus = node_gpus(args.assume)
    if gpus:
        yield f"GPUs: {len(gpus)} x {gpus[0].name}{' (assumed)' if args.assume else ''}"
    else:
        yield Finding(True, "CUDA shows no GPU. To check for another machine, use --assume.")
    yield from examine_machine(gpus)
    if not (model := args.model or os.environ.get("MODEL_PATH")):
        yield "checkpoint: none named, so neither it nor the memory was checked"
        return
    command = preview_command(model, args.vllm_args)
    if 0 < len(gpus) < len(command.ranks):
        yield Finding(True, f"This node needs {len(command.ranks)} GPUs and has {len(gpus)}.")
    yield from examine_model(command.model.require_folder(), gpus, command.flags)
