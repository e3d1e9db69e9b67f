"""Seeded checkpoints in the real file format, small enough for one GPU or a CPU."""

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
        from glmpatch.checkpoint.shard_writer import write_shards  # imports torch

        write_shards(staging, config)


def is_synthetic(folder: Path | str) -> bool:
    """Whether glmpatch made this checkpoint, whose answers are therefore noise."""
    return bool(files.read_marker(folder))
