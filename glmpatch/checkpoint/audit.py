"""Decides from headers and small tensors whether a checkpoint is fit to serve."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from glmpatch.checkpoint import files, generated, schema
from glmpatch.checkpoint.config_reader import ForeignModelError, read_config
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.checkpoint.shard_reader import Stored, read_header, shard_paths
from glmpatch.checkpoint.tensor_checks import check_tensors
from glmpatch.errors import GlmpatchError


@dataclass
class Audit:
    """`config` is None if it could not be used; `is_foreign` if it is another model's."""

    findings: list[Finding] = field(default_factory=list)
    config: Config | None = None
    is_foreign: bool = False
    has_mtp: bool = False
    tensor_count: int = 0

    @property
    def is_fit(self) -> bool:
        """Whether there are no errors. Warnings are allowed."""
        return not any(finding.is_error for finding in self.findings)


def audit_checkpoint(folder: Path | str) -> Audit:
    """Audit a folder. Whatever is wrong with it becomes a finding, not an exception."""
    folder, audit = Path(folder), Audit()
    try:
        if not os.path.isdir(folder):
            raise GlmpatchError(f"{folder} is not a folder. Name the one that holds config.json.")
        audit.config = config = read_config(folder)
        audit.has_mtp = bool(config["num_nextn_predict_layers"])
        audit.findings += _check_tokenizer(folder)
        if not generated.is_generated(folder):
            _check_weights(folder, config, audit)
    except GlmpatchError as error:
        audit.is_foreign = isinstance(error, ForeignModelError)
        audit.findings.append(Finding(True, str(error)))
    return audit


def nvfp4_layers(config: Config) -> dict[schema.Part, dict[int, bool]]:
    """For each kind of MLP, the layers that have one, and whether it is NVFP4 there."""
    ignore = config["quantization_config"]["ignore"]
    found: dict[schema.Part, dict[int, bool]] = defaultdict(dict)
    for layer in range(config["num_hidden_layers"] + 1):
        for item in schema.layer_tensors(config, layer):
            if isinstance(item, schema.Mlp):
                quantised = (schema.is_quantised(item, name, ignore) for name in item.shapes)
                found[item.part][layer] = any(quantised)
    return found


def _check_tokenizer(folder: Path) -> Iterator[Finding]:
    only_with = frozenset({Use.TOKENIZER})
    has_template = (folder / "chat_template.jinja").is_file()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        if name == "tokenizer.json" or (folder / name).exists():
            try:
                has_template |= "chat_template" in files.read_json(folder / name)
            except GlmpatchError as error:
                yield Finding(True, str(error), only_with=only_with)
    if not has_template:
        yield Finding(False, "There is no chat template, so chat requests fail.", (), only_with)


def _check_weights(folder: Path, config: Config, audit: Audit) -> None:
    stored: dict[str, Stored] = {}
    repeated: list[str] = []
    damaged = []
    for path in shard_paths(folder):
        try:
            tensors = read_header(path)
        except GlmpatchError as error:
            damaged.append(str(error))
            continue
        repeated += sorted(tensors.keys() & stored.keys())
        stored |= tensors
    audit.tensor_count = len(stored)
    if damaged:
        # Their tensors would only be listed again, as missing.
        message = f"These weight files cannot be used. Fetch them again ({len(damaged):,}):"
        audit.findings.append(Finding(True, message, damaged))
        return
    if repeated:
        message = f"These tensors are in several files, and the last is used ({len(repeated):,}):"
        audit.findings.append(Finding(False, message, repeated))
    prefix = f"model.layers.{config['num_hidden_layers']}."
    audit.has_mtp &= any(name.startswith(prefix) for name in stored)
    audit.findings += check_tensors(config, stored, mtp=audit.has_mtp)
    ignore = config["quantization_config"]["ignore"]
    if audit.has_mtp and not schema.is_excluded(f"{prefix}head", ignore):
        message = (
            f"vLLM would build the MTP layer's head as NVFP4, and stop for lack of its scales. The "
            f"launcher prevents that. With `vllm serve`, add '{prefix}head' to the ignore list."
        )
        audit.findings.append(Finding(False, message, only_with=frozenset({Use.MTP})))
