"""Finds the checkpoint that MODEL_PATH names. Nothing is downloaded."""

from dataclasses import dataclass
from pathlib import Path

from glmpatch.checkpoint import files, generated
from glmpatch.checkpoint.presets import is_hub_id, pinned_revision
from glmpatch.errors import GlmpatchError

_PUBLISHED_WITHOUT_MTP = ("mapika/glm-5.2-nvfp4",)
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Model:
    """`name` is what vLLM is given. `folder` is None for a hub id that is not in the cache."""

    name: str
    folder: Path | None
    revision: str | None = None

    def require_folder(self) -> Path:
        if self.folder is None:
            revision = f" --revision {self.revision}" if self.revision else ""
            raise GlmpatchError(
                f"MODEL_PATH {self.name} is neither a folder nor in the Hugging Face cache, and "
                f"nothing is downloaded at run time. For a hub id, first run: "
                f"hf download {self.name}{revision}"
            )
        return self.folder

    def is_generated(self) -> bool:
        return self.folder is not None and generated.is_generated(self.folder)

    def has_mtp(self) -> bool:
        """Whether the draft layer's tensors are there: a config may declare it without them."""
        if self.folder is None:
            return self.name.lower() not in _PUBLISHED_WITHOUT_MTP
        config = files.read_json(self.folder / files.CONFIG)
        if not config.get("num_nextn_predict_layers"):
            return False
        if self.is_generated():
            return True
        prefix = f'"model.layers.{config.get("num_hidden_layers")}.'.encode()
        try:
            if (index := self.folder / files.INDEX).exists():
                return prefix in index.read_bytes()
            return any(prefix in _header(path) for path in self.folder.glob("*.safetensors"))
        except OSError as error:
            raise GlmpatchError(f"cannot read {error.filename}: {error.strerror}") from error


def find_model(name: str | None, revision: str | None = None) -> Model:
    if not name:
        raise GlmpatchError("MODEL_PATH is not set. Give a checkpoint's folder or its hub id.")
    try:
        folder = Path(name).expanduser().absolute()
        is_folder = folder.is_dir()
    except (OSError, RuntimeError) as error:
        raise GlmpatchError(f"MODEL_PATH {name!r} cannot be used: {error}") from error
    if is_folder:
        if not (folder / files.CONFIG).is_file():
            raise GlmpatchError(f"MODEL_PATH {folder} has no {files.CONFIG}: it is no checkpoint")
        return Model(str(folder), folder)
    if folder.exists() or not is_hub_id(name):
        raise GlmpatchError(f"MODEL_PATH {name!r} is neither a folder nor a hub id")
    revision = revision or pinned_revision(name)
    return Model(name, _cached_snapshot(name, revision), revision)


def _cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow, and only a hub id needs it

    try:
        config = try_to_load_from_cache(hub_id, files.CONFIG, revision=revision)
    except ValueError as error:
        raise GlmpatchError(f"MODEL_PATH {hub_id!r} is neither a folder nor a hub id") from error
    return Path(config).parent if isinstance(config, str) else None


def _header(path: Path) -> bytes:
    with path.open("rb") as shard:
        return shard.read(min(int.from_bytes(shard.read(8), "little"), _MAX_HEADER_BYTES))
