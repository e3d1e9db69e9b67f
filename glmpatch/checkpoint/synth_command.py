"""`glmpatch synth`: write a synthetic checkpoint."""

import argparse
import time
from pathlib import Path

from glmpatch.checkpoint import configs, generated, synth


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--size", choices=configs.SIZES, default="tiny", help="default: %(default)s"
    )
    parser.add_argument(
        "--model",
        choices=configs.MODELS,
        default="5.2",
        help="GLM's version (default: %(default)s)",
    )
    parser.add_argument(
        "--layout",
        choices=configs.LAYOUTS,
        default="nvidia",
        help="the public checkpoint whose quantisation to follow (default: %(default)s)",
    )
    parser.add_argument(
        "--unequal-scales",
        action="store_true",
        help="give each routed expert different global scales for gate and up",
    )
    parser.add_argument(
        "--accepting", action="store_true", help="shape the weights so that most drafts are right"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    start = time.monotonic()
    synth.write_checkpoint(
        args.folder,
        args.size,
        args.seed,
        layout=args.layout,
        model=args.model,
        unequal_scales=args.unequal_scales,
        accepting=args.accepting,
    )
    mib = sum(path.stat().st_size for path in args.folder.glob("model-*.safetensors")) / 2**20
    weights = (
        "its weights are made on the GPU when it is served"
        if generated.is_generated(args.folder)
        else f"{mib:,.0f} MiB in {time.monotonic() - start:.1f} s"
    )
    print(f"Wrote {args.size} ({args.layout} layout) to {args.folder}: {weights}.")
    return 0
