"""`glmpatch doctor`: the launcher's checks, with no start."""

import argparse
import os
from collections.abc import Iterator

from glmpatch.checkpoint.findings import Finding
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin, settings
from glmpatch.patching.checks import VLLM_VERSION, IncompatibleVllmError, check_patches
from glmpatch.serving.arguments import build_command
from glmpatch.serving.doctor.checks import examine_machine, examine_model
from glmpatch.serving.doctor.machine import BLACKWELL, HOPPER, Gpu, visible_gpus

_NODE_GPUS = 8
# With the memory that CUDA reports, which is less than the name plate says.
_ASSUMABLE = {
    "b200": Gpu("B200", BLACKWELL, int(178.3 * 2**30)),
    "h200": Gpu("H200", HOPPER, int(139.8 * 2**30)),
    "h100": Gpu("H100", HOPPER, int(79.2 * 2**30)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume", choices=_ASSUMABLE, help="check for eight of these, not for this machine's GPUs"
    )
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or a hub id (default: MODEL_PATH)"
    )
    parser.add_argument(
        "vllm_args", nargs=argparse.REMAINDER, help="after MODEL: the launcher's arguments"
    )


def run(args: argparse.Namespace) -> int:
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
    gpus = [_ASSUMABLE[args.assume]] * _NODE_GPUS if args.assume else visible_gpus()
    if gpus:
        yield f"GPUs: {len(gpus)} x {gpus[0].name}{' (assumed)' if args.assume else ''}"
    else:
        yield Finding(True, "CUDA shows no GPU. To check for another machine, use --assume.")
    yield from examine_machine(gpus)
    if not (model := args.model or os.environ.get("MODEL_PATH")):
        yield "checkpoint: none named, so neither it nor the memory was checked"
        return
    # The port plays no part here, but a command needs one.
    command = build_command(args.vllm_args, {"MODEL_PATH": model, "PORT": "8000"})
    if 0 < len(gpus) < len(command.ranks):
        yield Finding(True, f"This node needs {len(command.ranks)} GPUs and has {len(gpus)}.")
    yield from examine_model(command.model.require_folder(), gpus, command.flags)
