"""`glmpatch audit`: say what a checkpoint holds, and whether it is fit to serve."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.audit import Audit, audit_checkpoint, nvfp4_layers

_JSON_VERSION = 1
_RANKS = 8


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


def _summary(audit: Audit) -> dict[str, Any]:
    summary: dict[str, Any] = {"version": _JSON_VERSION, "fit": audit.is_fit}
    if config := audit.config:
        layers, parts = config["num_hidden_layers"], nvfp4_layers(config)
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
            "ranks": _RANKS,
            "bytes_per_rank": schema.weight_bytes(config, _RANKS, mtp=False),
            "bytes_per_rank_with_mtp": schema.weight_bytes(config, _RANKS, mtp=audit.has_mtp),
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
    yield f"per rank at TP={_RANKS}: {plain:.2f} GiB" + bool(mtp) * f", {with_mtp:.2f} with MTP"


def _runs(layers: list[int]) -> str:
    """[2, 3, 4, 7] as "2-4, 7"."""
    groups = itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in group] for _, group in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
