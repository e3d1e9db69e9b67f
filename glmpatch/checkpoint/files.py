"""A checkpoint's JSON files, and the safe writing of a synthetic checkpoint's folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from glmpatch.checkpoint import tokenizer
from glmpatch.checkpoint.configs import MARKER, Config
from glmpatch.errors import GlmpatchError
from glmpatch.host import files

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_STAGING = ".glmpatch-partial"
_MAX_JSON_BYTES = 40_000_000  # The real index has about 22 MB.


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. As in vLLM, only UTF-8 with no byte order mark will do."""
    return files.read_json(path, "file", utf8_only=True, max_bytes=_MAX_JSON_BYTES)


def read_marker(folder: Path | str) -> dict[str, Any]:
    """What a synthetic checkpoint records about itself; empty for any other path."""
    try:
        marker = read_json(Path(folder, CONFIG)).get(MARKER)
    except GlmpatchError:
        return {}
    return marker if isinstance(marker, dict) else {}


@contextmanager
def new_checkpoint(folder: Path, config: Config) -> Iterator[Path]:
    """Yield a place for the weights, then move them into `folder` with config and tokenizer.

    Only an empty folder or an earlier synthetic checkpoint is written to, and a failure
    leaves it as it was.
    """
    staging = folder / _STAGING
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if set(folder.iterdir()) - {staging} and not read_marker(folder):
            raise GlmpatchError(
                f"{folder} holds files that are not a synthetic checkpoint. Name a new folder."
            )
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        tokenizer.write_tokenizer(staging, config["vocab_size"])
        generation = {key: config[key] for key in ("eos_token_id", "pad_token_id")}
        (staging / "generation_config.json").write_text(json.dumps(generation, indent=2))
        (staging / CONFIG).write_text(json.dumps(config, indent=2))
        for stale in [*folder.glob("model-*-of-*.safetensors"), folder / INDEX]:
            stale.unlink(missing_ok=True)
        for path in staging.iterdir():
            path.replace(folder / path.name)
    except OSError as error:
        raise GlmpatchError(f"Cannot write a checkpoint to {folder}: {error.strerror}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
