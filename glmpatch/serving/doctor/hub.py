"""Examines a checkpoint on the hub from its config and index, before its weights are fetched."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from glmpatch.checkpoint import files, schema
from glmpatch.checkpoint.audit import Audit
from glmpatch.checkpoint.config_reader import ForeignModelError, read_config
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.errors import GlmpatchError, printable
from glmpatch.serving.model import Model

SMALL_FILES = [files.CONFIG, files.INDEX, "hf_quant_config.json"]


@contextlib.contextmanager
def fetched_index(model: Model) -> Iterator[Path]:
    """A folder with those files alone. In the cache, they would pass for the whole checkpoint."""
    from huggingface_hub import constants, errors, hf_hub_download

    if constants.HF_HUB_OFFLINE:
        raise GlmpatchError(
            f"{model.name} is neither a folder nor in the Hugging Face cache. "
            "To examine it on the hub, unset HF_HUB_OFFLINE."
        )
    with tempfile.TemporaryDirectory() as folder:
        for name in SMALL_FILES:
            try:
                hf_hub_download(model.name, name, revision=model.revision, local_dir=folder)
            except Exception as error:  # The hub's, the HTTP client's or the disk's.
                if name != files.CONFIG and isinstance(error, errors.RemoteEntryNotFoundError):
                    continue
                cause = printable(" ".join(str(error).split()), 400)
                raise GlmpatchError(
                    f"{model.name} is no folder, and its {name} cannot be fetched from the hub. "
                    f"A private or gated one needs HF_TOKEN. The cause: {cause}"
                ) from error
        yield Path(folder)


def audit_index(folder: Path) -> Audit:
    """As much of an audit as the names of the tensors allow."""
    audit = Audit()
    try:
        audit.config = config = read_config(folder)
        if not (folder / files.INDEX).exists():
            audit.findings.append(Finding(False, "There is no index, so no tensor was checked."))
            return audit
        names = files.read_json(folder / files.INDEX).get("weight_map")
        if not isinstance(names, dict):
            raise GlmpatchError(f"Its {files.INDEX} has no weight_map.")
    except GlmpatchError as error:
        audit.is_foreign = isinstance(error, ForeignModelError)
        audit.findings.append(Finding(True, str(error).replace(f"{folder}/", "")))
        return audit
    audit.tensor_count = len(names)
    audit.has_mtp = Model(str(folder), folder).has_mtp()
    missing: dict[frozenset[Use], list[str]] = {}
    for name, uses in _needed(config, mtp=audit.has_mtp):
        if name not in names:
            missing.setdefault(uses, []).append(name)
    for uses, lacking in missing.items():
        message = f"The config calls for tensors that the index lacks ({len(lacking):,}):"
        audit.findings.append(Finding(True, message, lacking, uses))
    return audit


def _needed(config: Config, *, mtp: bool) -> Iterator[tuple[str, frozenset[Use]]]:
    """Each tensor's name, and what a server must use to need it."""
    settings, draft = config["quantization_config"], f"model.layers.{config['num_hidden_layers']}."
    for item in schema.model_tensors(config, mtp=mtp):
        uses = frozenset([Use.MTP] if item.name.startswith(draft) else [])
        if isinstance(item, schema.Plain):
            yield item.name, uses
            continue
        for projection in item.shapes:
            parts = {"weight": uses}
            if schema.is_quantised(item, projection, settings["ignore"]):
                parts |= {"weight_scale": uses, "weight_scale_2": uses}
                if settings["fp4_activations"]:
                    parts["input_scale"] = uses | {Use.INPUT_SCALES}
            for index in range(item.count):
                module = item.module(index, projection)
                yield from ((f"{module}.{part}", needs) for part, needs in parts.items())
