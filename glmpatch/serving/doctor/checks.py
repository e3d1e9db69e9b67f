"""Everything that the doctor examines, for the launcher and for the command alike."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from glmpatch.checkpoint import generated
from glmpatch.checkpoint.audit import Audit, audit_checkpoint
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import HOPPER, Gpu
from glmpatch.patching.settings import switch
from glmpatch.serving.doctor import machine, memory
from glmpatch.serving.flags import Flag, flags_of, has, integer, value_of

# The load formats that read the folder's safetensors files.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def check_before_launch(
    model_folder: Path, vllm_argv: Sequence[str], assume: str | None = None
) -> None:
    """Print warnings, and raise GlmpatchError for whatever is sure to ruin this start."""
    if not switch("GLMPATCH_DOCTOR", default=True):
        return
    flags = flags_of(vllm_argv)
    gpus = machine.node_gpus(assume)
    errors = []
    for line in (*examine_machine(gpus), *examine_model(Path(model_folder), gpus, flags)):
        if isinstance(line, Finding) and line.is_error:
            errors.append(str(line))
        else:
            print(f"glmpatch: {line}", file=sys.stderr)
    if errors:
        lines = ["this start would fail.", *errors, "To start anyway, set GLMPATCH_DOCTOR=off."]
        raise GlmpatchError("\n".join(lines))


def examine_machine(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    yield from machine.check_libraries()
    yield from machine.check_gpus(gpus)
    yield from machine.check_flashinfer(gpus[0].generation if gpus else None)


def examine_model(
    folder: Path, gpus: Sequence[Gpu], flags: Sequence[Flag]
) -> Iterator[Finding | str]:
    """The findings for a server with these flags, and a line on its memory if that fits."""
    audit = audit_checkpoint(folder)
    yield from _audit_findings(audit, gpus, flags)
    if audit.config is None:
        return
    if memory.draft_tokens(flags) and not audit.has_mtp:
        yield Finding(True, "MTP is switched on, but the checkpoint has no MTP layer.")
    heads, ranks = audit.config["num_attention_heads"], integer(flags, "--tensor-parallel-size", 1)
    if heads % ranks:
        yield Finding(True, f"--tensor-parallel-size {ranks} does not divide {heads} heads.")
    if not gpus:
        yield Finding(False, "CUDA shows no GPU, so the memory was not checked.")
        return
    # A node fills the visible GPUs from the first, and the tightest one sets the cache's size.
    used = gpus[: max(1, ranks // integer(flags, "--nnodes", 1))]
    tightest = min(used, key=lambda gpu: gpu.free_bytes or gpu.total_bytes)
    try:
        plan = memory.plan_memory(audit.config, tightest, flags)
    except memory.NotCoveredError as cause:
        yield Finding(False, f"The memory was not checked, because of {cause}.")
    else:
        yield memory.check_fit(plan) or f"memory: {plan}"


def _audit_findings(audit: Audit, gpus: Sequence[Gpu], flags: Sequence[Flag]) -> Iterator[Finding]:
    """An error becomes a warning where this server would not meet the fault."""
    uses = set()
    if memory.draft_tokens(flags):
        uses.add(Use.MTP)
    if not gpus or gpus[0].generation != HOPPER:
        uses.add(Use.INPUT_SCALES)
    if not has(flags, "--tokenizer") and not has(flags, "--skip-tokenizer-init"):
        uses.add(Use.TOKENIZER)
    as_stored = (value_of(flags, "--load-format") or "auto") in (
        *_FROM_FILES,
        generated.LOAD_FORMAT,
    )
    applies = as_stored and not audit.is_foreign and not has(flags, "--hf-overrides")
    for finding in audit.findings:
        yield finding if applies and finding.only_with <= uses else replace(finding, is_error=False)
