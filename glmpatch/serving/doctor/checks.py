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
from glmpatch.serving import memory
from glmpatch.serving.arguments import ServeCommand
from glmpatch.serving.doctor import machine
from glmpatch.serving.doctor.flashinfer import check_flashinfer
from glmpatch.serving.doctor.hub import audit_outline
from glmpatch.serving.doctor.libraries import check_libraries
from glmpatch.serving.flags import Flag, has, integer, is_on, value_of
from glmpatch.serving.overrides import reshaping_keys
from glmpatch.serving.ranks import local_ranks
from glmpatch.serving.speculation import draft_tokens

# The load formats that read the folder's safetensors files.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def check_command(
    command: ServeCommand, gpus: Sequence[Gpu], *, assumed: bool = False, outline: bool = False
) -> None:
    """Print warnings, and raise GlmpatchError for whatever is sure to ruin this start.

    With `outline`, the model's folder need only hold its config and its index.
    """
    if not switch("GLMPATCH_DOCTOR", default=True):
        return
    folder, errors = command.model.require_folder(), []
    for line in (
        *examine_machine(gpus, assumed=assumed),
        *examine_model(
            folder, gpus, command.flags, audit=audit_outline(folder) if outline else None
        ),
    ):
        if isinstance(line, Finding) and line.is_error:
            errors.append(str(line))
        else:
            print(f"glmpatch: {line}", file=sys.stderr)
    if errors:
        lines = ["this start would fail.", *errors, "To start anyway, set GLMPATCH_DOCTOR=off."]
        raise GlmpatchError("\n".join(lines))


def check_before_launch(
    model_folder: Path, vllm_argv: Sequence[str], assume: str | None = None
) -> None:
    """`check_command`, for a command that is only known as words."""
    command = ServeCommand.from_words(model_folder, vllm_argv)
    check_command(command, machine.node_gpus(assume), assumed=bool(assume))


def examine_machine(gpus: Sequence[Gpu], *, assumed: bool = False) -> Iterator[Finding]:
    """Assumed GPUs are another machine's, which may have the binaries that this one lacks."""
    yield from check_libraries()
    yield from machine.check_gpus(gpus)
    for finding in check_flashinfer(gpus[0].generation if gpus else None):
        yield replace(finding, is_error=False) if assumed else finding


def examine_model(
    folder: Path,
    gpus: Sequence[Gpu],
    flags: Sequence[Flag],
    *,
    audit: Audit | None = None,
    lengths: Sequence[int] = (),
) -> Iterator[Finding | str]:
    """The findings for a server with these flags, and if it fits, its memory.

    For each of `lengths`, that says how many conversations of so many tokens the cache holds.
    """
    audit = audit or audit_checkpoint(folder)
    yield from _audit_findings(audit, gpus, flags)
    yield from machine.check_shared_memory(flags)
    if audit.config is None:
        return
    if draft_tokens(flags) and not audit.has_mtp:
        yield Finding(True, "MTP is switched on, but the checkpoint has no MTP layer.")
    heads, ranks = audit.config["num_attention_heads"], integer(flags, "--tensor-parallel-size", 1)
    if heads % ranks:
        yield Finding(True, f"--tensor-parallel-size {ranks} does not divide {heads} heads.")
    if not gpus:
        yield Finding(False, "CUDA shows no GPU, so the memory was not checked.")
        return
    # A node fills the visible GPUs from the first.
    tightest = memory.tightest(gpus[: len(local_ranks(flags))])
    try:
        plan = memory.plan_memory(audit.config, tightest, flags)
    except memory.NotCoveredError as cause:
        yield Finding(False, f"The memory was not checked, because of {cause}.")
        return
    misfit = memory.check_fit(plan)
    yield misfit or f"memory: {plan}"
    if lengths and not misfit:
        counts = ", ".join(f"{plan.conversations(each):,} of {each:,} tokens" for each in lengths)
        yield f"conversations that the cache holds at once, if they share no prefix: about {counts}"


def _audit_findings(audit: Audit, gpus: Sequence[Gpu], flags: Sequence[Flag]) -> Iterator[Finding]:
    """An error becomes a warning where this server would not meet the fault."""
    uses = set()
    if draft_tokens(flags):
        uses.add(Use.MTP)
    if not gpus or gpus[0].generation != HOPPER:
        uses.add(Use.INPUT_SCALES)
    if not has(flags, "--tokenizer") and not is_on(flags, "--skip-tokenizer-init"):
        uses.add(Use.TOKENIZER)
    load_format = value_of(flags, "--load-format") or "auto"
    as_stored = load_format in (*_FROM_FILES, generated.LOAD_FORMAT)
    reshaped = has(flags, "--hf-config-path") or (
        audit.config is not None and reshaping_keys(audit.config, flags)
    )
    applies = as_stored and not audit.is_foreign and not reshaped
    for finding in audit.findings:
        yield finding if applies and finding.only_with <= uses else replace(finding, is_error=False)
