"""`glmpatch doctor`: the launcher's checks, with no start."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence

from glmpatch.checkpoint.audit import audit_checkpoint
from glmpatch.checkpoint.findings import Finding
from glmpatch.checkpoint.schema import weight_bytes
from glmpatch.host.gpus import ASSUMABLE, BLACKWELL, HOPPER, Gpu
from glmpatch.ops import OPS
from glmpatch.patches import PATCHES
from glmpatch.patching import settings
from glmpatch.patching.checks import VLLM_VERSION, IncompatibleVllmError, check_patches
from glmpatch.serving import bundle
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.budget import estimate_line
from glmpatch.serving.config import HOOKS, resolve
from glmpatch.serving.doctor import hub
from glmpatch.serving.doctor.checks import examine_machine, examine_model
from glmpatch.serving.doctor.machine import node_gpus
from glmpatch.serving.flags import parse_number
from glmpatch.serving.model import find_model
from glmpatch.serving.unsupported import unsupported_lines


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume",
        type=str.lower,
        choices=ASSUMABLE,
        help="check for eight of these, not for this machine's GPUs",
    )
    parser.add_argument(
        "--conversation",
        type=_lengths,
        default=[32_000, 128_000],
        metavar="TOKENS",
        help="say how many conversations of these lengths the cache holds (default: 32k,128k)",
    )
    parser.add_argument("--no-compile", action="store_true", help="compile no kernel, to be quick")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_options(parser)
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, or a hub id, which need not be downloaded (default: MODEL_PATH)",
    )
    parser.add_argument(
        "vllm_args", nargs=argparse.REMAINDER, help="after MODEL: the launcher's arguments"
    )


def run(args: argparse.Namespace) -> int:
    # Whatever follows MODEL has been left unread, and our options may be there too.
    rest = argparse.ArgumentParser(prog="glmpatch doctor", add_help=False, allow_abbrev=False)
    _add_options(rest)
    words = rest.parse_known_args([word for word in args.vllm_args if word != "--"], args)[1]
    errors = 0
    for line in _examine(args, ServeArgs.parse(words, model=args.model)):
        print(line)
        errors += isinstance(line, Finding) and line.is_error
    print("A start would fail, or lack its kernels." if errors else "No error found.")
    return 1 if errors else 0


def _examine(args: argparse.Namespace, asked: ServeArgs) -> Iterator[Finding | str]:
    patches = settings.selected(PATCHES, asked.env)
    try:
        check_patches([*patches, *HOOKS])
    except IncompatibleVllmError as error:
        first, *rest = str(error).splitlines()
        yield Finding(asked.env.patching, first, [line.strip() for line in rest])
    else:
        yield f"vLLM {VLLM_VERSION}: the targets of {len(patches)} patches are in place"
    gpus = node_gpus(args.assume)
    if gpus:
        yield f"GPUs: {len(gpus)} x {gpus[0].name}{' (assumed)' if args.assume else ''}"
    else:
        yield Finding(True, "CUDA shows no GPU. To check for another machine, use --assume.")
    yield from examine_machine(gpus, assumed=bool(args.assume))
    yield from (Finding(False, line) for line in bundle.warnings(asked))
    if asked.model:
        yield from _examine_start(asked, gpus, args.conversation)
    else:
        yield "checkpoint: none named, so neither it nor the memory was checked"
    if not args.no_compile and any(patch.name in OPS for patch in patches):
        yield _compile(gpus[0] if gpus else ASSUMABLE["b200"])


def _compile(gpu: Gpu) -> Finding | str:
    """A start would survive a kernel that does not compile, but that op would be stock."""
    from glmpatch.serving.rehearse import compile_failures  # The launcher's check needs no tuner.

    if gpu.generation not in (HOPPER, BLACKWELL):
        return f"kernels: none is written for sm_{gpu.arch}"
    if failures := compile_failures(gpu.arch, sample=1):
        return Finding(True, f"These kernels do not compile for sm_{gpu.arch}:", failures)
    return f"kernels: one of each op compiles for sm_{gpu.arch}"


def _examine_start(
    asked: ServeArgs, gpus: Sequence[Gpu], lengths: Sequence[int]
) -> Iterator[Finding | str]:
    model = find_model(asked.model, asked.revision)
    with contextlib.ExitStack() as stack:
        audit = None
        if not model.is_downloaded():
            folder = stack.enter_context(hub.fetched_index(model))
            asked, audit = asked.changed(model=folder), hub.audit_index(folder)
            yield (
                f"checkpoint: {model.name} at {model.revision or 'main'}, from its config and "
                f"index alone. Its tokenizer, shapes and scales can be checked once it is fetched."
            )
        config = resolve(asked, gpus)
        yield from config.notes
        yield from (Finding(False, line) for line in unsupported_lines(config.unsupported))
        audit = audit or audit_checkpoint(config.model.require_folder())
        yield from examine_model(config, audit, lengths)
        if audit.config:
            yield estimate_line(weight_bytes(audit.config, 1, mtp=audit.has_mtp), config)


def _lengths(text: str) -> list[int]:
    lengths = [int(parse_number(part) or 0) for part in text.split(",")]
    if min(lengths) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no list of token counts, such as 32k,128k")
    return lengths
