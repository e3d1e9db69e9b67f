"""`glmpatch synth`: seeded checkpoints in the real file format, for one GPU or a CPU."""

import argparse
import time
from pathlib import Path

from glmpatch.checkpoint import configs, files, generated
from glmpatch.errors import GlmpatchError


def write_checkpoint(
    folder: Path,
    size: str,
    seed: int = 0,
    *,
    layout: str = "nvidia",
    model: str = "5.2",
    unequal_scales: bool = False,
    accepting: bool = False,
) -> None:
    """Write a checkpoint to a new or empty folder, or over an earlier synthetic one.

    `layout` names the public checkpoint whose choice of quantised modules to follow. With
    `unequal_scales`, a routed expert's gate and up have global scales up to 10x apart. With
    `accepting`, most of MTP's drafts are right.
    A seed gives the same weights again on the same kind of device.
    """
    config = configs.model_config(size, layout=layout, model=model)
    config = configs.with_marker(
        config, seed=seed, unequal_scales=unequal_scales, accepting=accepting
    )
    if size in configs.GENERATED_SIZES:
        if unequal_scales or accepting:
            what = "Unequal scales" if unequal_scales else "Accepted drafts"
            raise GlmpatchError(f"{what} need stored weights: choose another size.")
        generated.write_folder(folder, config)
        return
    with files.new_checkpoint(Path(folder), config) as staging:
        from glmpatch.checkpoint.weights import write_shards  # imports torch

        write_shards(staging, config)


def is_synthetic(folder: Path | str) -> bool:
    """Whether glmpatch made this checkpoint, whose answers are therefore noise."""
    return bool(files.read_marker(folder))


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
    write_checkpoint(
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
