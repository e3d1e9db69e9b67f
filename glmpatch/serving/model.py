"""Finds the checkpoint that MODEL_PATH names, and reads its config. Nothing is downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from glmpatch.checkpoint import files, generated
from glmpatch.checkpoint.presets import is_hub_id, pinned_revision
from glmpatch.errors import GlmpatchError
from glmpatch.serving.arguments import ServeArgs

_PUBLISHED_WITHOUT_MTP = ("mapika/glm-5.2-nvfp4",)
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Model:
    """`name` is what vLLM is given. `folder` is None for a hub id that is not in the cache."""

    name: str
    folder: Path | None
    revision: str | None = None
    missing_pin: str | None = None  # our revision, where the cache has only another

    def require_folder(self) -> Path:
        if self.folder is None:
            revision = f" --revision {self.revision}" if self.revision else ""
            raise GlmpatchError(
                f"MODEL_PATH {self.name} is neither a folder nor in the Hugging Face cache, and "
                f"nothing is downloaded at run time. For a hub id, first run: "
                f"hf download {self.name}{revision}"
            )
        return self.folder

    def is_downloaded(self) -> bool:
        """A cache may hold a hub id's config and nothing else."""
        if self.folder is None:
            return False
        return self.name == str(self.folder) or any(self.folder.glob("*.safetensors"))

    def is_generated(self) -> bool:
        return self.folder is not None and generated.is_generated(self.folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with an older export's hf_quant_config.json in it. Empty with no folder."""
        if self.folder is None:
            return {}
        config = files.read_json(self.folder / files.CONFIG)
        older = self.folder / "hf_quant_config.json"
        if config.get("quantization_config") is None and older.exists():
            config["quantization_config"] = files.read_json(older)
        return config

    def config_under(self, args: ServeArgs) -> dict[str, Any]:
        """The config as vLLM will see it. Empty if it will read another."""
        return {} if args.hf_config_path else self.config | args.hf_overrides

    def has_mtp(self) -> bool:
        """Whether the draft layer's tensors are there: a config may declare it without them."""
        if self.folder is None:
            return self.name.lower() not in _PUBLISHED_WITHOUT_MTP
        if not self.config.get("num_nextn_predict_layers"):
            return False
        prefix = f"model.layers.{self.config.get('num_hidden_layers')}."
        return self.is_generated() or self.has_tensors(prefix)

    def has_tensors(self, prefix: str) -> bool:
        """Whether the name of a stored tensor starts so."""
        folder, start = self.require_folder(), f'"{prefix}'.encode()
        try:
            if (index := folder / files.INDEX).exists():
                return start in index.read_bytes()
            return any(start in _header(path) for path in folder.glob("*.safetensors"))
        except OSError as error:
            raise GlmpatchError(f"cannot read {error.filename}: {error.strerror}") from error


def native_context(config: Mapping[str, Any]) -> int | None:
    """The longest --max-model-len that vLLM takes for this config, if that is plain to see."""
    ropes = (config.get(key) for key in ("rope_parameters", "rope_scaling"))
    # These kinds of scaling are already counted in the config's figure.
    stretched = any(
        isinstance(rope, dict) and "factor" in rope and "yarn" not in str(rope) for rope in ropes
    )
    positions = config.get("max_position_embeddings")
    is_plain = type(positions) is int and not stretched and "model_max_length" not in config
    return positions if is_plain else None


def quantisation_method(config: Mapping[str, Any]) -> str | None:
    """Such as "modelopt" or "compressed-tensors"."""
    settings = _quantisation(config)
    return str(settings.get("quant_method", "modelopt")).lower() if settings else None


def is_modelopt(config: Mapping[str, Any]) -> bool:
    return (quantisation_method(config) or "").startswith("modelopt")


def is_nvfp4(config: Mapping[str, Any]) -> bool:
    return is_modelopt(config) and str(_quantisation(config).get("quant_algo")).upper() == "NVFP4"


def ignore_list(config: Mapping[str, Any]) -> list[str]:
    """The modules that modelopt left unquantised."""
    settings = _quantisation(config)
    names = settings.get("ignore", settings.get("exclude_modules"))
    return list(map(str, names)) if isinstance(names, list) else []


def _quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = config.get("quantization_config")
    if isinstance(settings, dict):
        settings = settings.get("quantization", settings)
    return settings if isinstance(settings, dict) else {}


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
    wanted = revision or pinned_revision(name)
    model = Model(name, _cached_snapshot(name, wanted), wanted)
    if not revision and not model.is_downloaded() and (other := _any_snapshot(name)):
        return Model(name, other, other.name, wanted)
    return model


def _any_snapshot(hub_id: str) -> Path | None:
    """Of those with weights in the cache: the one of `main`, or else the newest."""
    from huggingface_hub import constants

    main = _cached_snapshot(hub_id, None)
    home = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}", "snapshots")
    found = (config.parent for config in home.glob(f"*/{files.CONFIG}"))
    whole = [folder for folder in found if any(folder.glob("*.safetensors"))]
    return max(whole, key=lambda folder: (folder == main, folder.stat().st_mtime), default=None)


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
