"""Checkpoints with no weight files: a vLLM model loader makes the weights on the GPU."""

from functools import cache
from pathlib import Path

from glmpatch.checkpoint import configs, files, tokenizer

LOAD_FORMAT = "glmpatch_generated"


def write_folder(folder: Path, config: configs.Config) -> None:
    """Write a config and a tokenizer, to be served with `--load-format` set to LOAD_FORMAT."""
    # The special tokens come last, so their ids follow a vocabulary that the caller changed.
    config = config | tokenizer.special_ids(config["vocab_size"])
    with files.new_checkpoint(Path(folder), configs.with_marker(config, generated=True)):
        pass


def is_generated(folder: Path | str) -> bool:
    """Whether this folder needs LOAD_FORMAT."""
    return files.read_marker(folder).get("generated") is True


@cache
def register() -> None:
    """Make LOAD_FORMAT known to vLLM in this process. This imports vLLM and torch."""
    from vllm.model_executor.model_loader import register_model_loader

    from glmpatch.checkpoint.loader import GeneratedLoader

    register_model_loader(LOAD_FORMAT)(GeneratedLoader)
