"""`glmpatch audit`: whether a checkpoint is fit to serve, from its headers and small tensors."""

import argparse
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glmpatch.checkpoint import files, generated, schema
from glmpatch.checkpoint.config_reader import ForeignModelError, read_config
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.checkpoint.shard_reader import Stored, read_header, shard_paths
from glmpatch.checkpoint.tensor_checks import check_tensors
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS

_JSON_VERSION = 1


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


def has_unequal_scales(folder: Path) -> bool:
    """Whether gate and up have global scales of their own, which stock vLLM may misread."""
    findings = audit_checkpoint(folder).findings
    return any("unequal global scales" in finding.message for finding in findings)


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the checkpoint's folder")
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor named")


def run(args: argparse.Namespace) -> int:
    audit = audit_checkpoint(args.folder)
    summary = _summary(audit)
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        verdict = "Fit to serve." if audit.is_fit else "Not fit to serve."
        print(*_describe(summary), *audit.findings, verdict, sep="\n")
    return 0 if audit.is_fit else 1


def _nvfp4_layers(config: Config) -> dict[schema.Part, dict[int, bool]]:
    """For each kind of MLP, the layers that have one, and whether it is NVFP4 there."""
    ignore = config["quantization_config"]["ignore"]
    found: dict[schema.Part, dict[int, bool]] = defaultdict(dict)
    for layer in range(config["num_hidden_layers"] + 1):
        for item in schema.layer_tensors(config, layer):
            if isinstance(item, schema.Mlp):
                quantised = (schema.is_quantised(item, name, ignore) for name in item.shapes)
                found[item.part][layer] = any(quantised)
    return found


def _summary(audit: Audit) -> dict[str, Any]:
    summary: dict[str, Any] = {"version": _JSON_VERSION, "fit": audit.is_fit}
    if config := audit.config:
        layers, parts = config["num_hidden_layers"], _nvfp4_layers(config)
        in_mtp = {part: found[layers] for part, found in parts.items() if layers in found}
        summary |= {
            "layers": layers,
            "tensors": audit.tensor_count,
            "nvfp4_layers": {
                part: [layer for layer in range(layers) if found.get(layer)]
                for part, found in parts.items()
            },
            "mtp": {part: "NVFP4" if nvfp4 else "BF16" for part, nvfp4 in in_mtp.items()}
            if audit.has_mtp
            else None,
            "ranks": NODE_GPUS,
            "bytes_per_rank": schema.weight_bytes(config, NODE_GPUS, mtp=False),
            "bytes_per_rank_with_mtp": schema.weight_bytes(config, NODE_GPUS, mtp=audit.has_mtp),
        }
    for key, is_error in (("errors", True), ("warnings", False)):
        summary[key] = [
            {"message": finding.message, "tensors": finding.tensors}
            for finding in audit.findings
            if finding.is_error == is_error
        ]
    return summary


def _describe(summary: dict[str, Any]) -> Iterator[str]:
    if "layers" not in summary:
        return
    yield f"{summary['layers']} layers, {summary['tensors']:,} stored tensors"
    for part, layers in summary["nvfp4_layers"].items():
        yield f"{part}: {f'NVFP4 in layers {_runs(layers)}' if layers else 'BF16'}"
    mtp = ", ".join(f"{part} {storage}" for part, storage in (summary["mtp"] or {}).items())
    yield f"MTP layer: {mtp or 'absent'}"
    plain, with_mtp = (summary[f"bytes_per_rank{end}"] / 2**30 for end in ("", "_with_mtp"))
    yield f"per rank at TP={NODE_GPUS}: {plain:.2f} GiB" + bool(mtp) * f", {with_mtp:.2f} with MTP"


def _runs(layers: list[int]) -> str:
    """[2, 3, 4, 7] as "2-4, 7"."""
    groups = itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in group] for _, group in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
