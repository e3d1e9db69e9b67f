"""Everything that the doctor examines, for the launcher and for the command alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from glmpatch.checkpoint import generated
from glmpatch.checkpoint.audit import Audit, audit_checkpoint
from glmpatch.checkpoint.findings import Finding, Use
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import say
from glmpatch.host.gpus import HOPPER, Gpu
from glmpatch.serving import memory
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.doctor import machine
from glmpatch.serving.doctor.flashinfer import check_flashinfer
from glmpatch.serving.overrides import check_overrides, reshaping_keys

# The load formats that read the folder's safetensors files.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def check_config(config: ServeConfig, *, assumed: bool = False, audit: Audit | None = None) -> None:
    """Print warnings, and raise GlmpatchError for whatever is sure to ruin this start."""
    if 0 < len(config.gpus) < len(config.ranks):
        raise GlmpatchError(_too_few_gpus(config))
    if not config.env.doctor:
        return
    errors = []
    for line in (*examine_machine(config.gpus, assumed=assumed), *examine_model(config, audit)):
        if isinstance(line, Finding) and line.is_error:
            errors.append(str(line))
        else:
            say(str(line))
    if errors:
        lines = ["this start would fail.", *errors, "To start anyway, set GLMPATCH_DOCTOR=off."]
        raise GlmpatchError("\n".join(lines))


def examine_machine(gpus: Sequence[Gpu], *, assumed: bool = False) -> Iterator[Finding]:
    """Assumed GPUs are another machine's, which may have the binaries that this one lacks."""
    yield from machine.check_libraries()
    yield from machine.check_gpus(gpus)
    for finding in check_flashinfer(gpus[0].generation if gpus else None):
        yield replace(finding, is_error=False) if assumed else finding


def examine_model(
    config: ServeConfig, audit: Audit | None = None, lengths: Sequence[int] = ()
) -> Iterator[Finding | str]:
    """The findings for this server, and if it fits, its memory.

    For each of `lengths`, that says how many conversations of so many tokens the cache holds.
    """
    args, gpus = config.args, config.gpus
    audit = audit or audit_checkpoint(config.model.require_folder())
    if 0 < len(gpus) < len(config.ranks):
        yield Finding(True, _too_few_gpus(config))
    yield from _audit_findings(audit, config)
    yield from machine.check_shared_memory(args)
    yield from machine.check_tls_files(args)
    if audit.config is None:
        return
    # Where the audit fails, an override may be what mends the config.
    is_stored = args.load_format in _FROM_FILES and audit.is_fit and not args.hf_config_path
    yield from check_overrides(audit.config, args, is_stored=is_stored)
    if is_stored and audit.has_mtp and not config.model_config.get("num_nextn_predict_layers"):
        message = "Without num_nextn_predict_layers, vLLM stops at the MTP layer's tensors."
        yield Finding(True, f"{message} To serve with no drafts, use --no-enable-mtp.")
    if args.draft_tokens and not audit.has_mtp:
        yield Finding(True, "MTP is switched on, but the checkpoint has no MTP layer.")
    heads, ranks = audit.config["num_attention_heads"], args.tensor_parallel_size
    if heads % ranks:
        yield Finding(True, f"--tensor-parallel-size {ranks} does not divide {heads} heads.")
    if not gpus:
        yield Finding(False, "CUDA shows no GPU, so the memory was not checked.")
        return
    try:
        plan = memory.plan_memory(audit.config, memory.tightest(gpus, args), args)
    except memory.UnsupportedError as cause:
        yield Finding(False, f"The memory was not checked, because of {cause}.")
        return
    misfit = memory.check_fit(plan)
    yield misfit or f"memory: {plan}"
    if lengths and not misfit:
        counts = ", ".join(f"{plan.conversations(each):,} of {each:,} tokens" for each in lengths)
        yield f"conversations that the cache holds at once, if they share no prefix: about {counts}"


def _too_few_gpus(config: ServeConfig) -> str:
    return f"The node needs {len(config.ranks)} GPUs and has {len(config.gpus)}."


def _audit_findings(audit: Audit, config: ServeConfig) -> Iterator[Finding]:
    """An error becomes a warning where this server would not meet the fault."""
    args, gpus, uses = config.args, config.gpus, set()
    if args.draft_tokens:
        uses.add(Use.MTP)
    if not gpus or gpus[0].generation != HOPPER:
        uses.add(Use.INPUT_SCALES)
    if not (args.tokenizer or args.skip_tokenizer_init):
        uses.add(Use.TOKENIZER)
    as_stored = args.load_format in (*_FROM_FILES, generated.LOAD_FORMAT)
    reshaped = args.hf_config_path or (
        audit.config is not None and reshaping_keys(audit.config, args)
    )
    # Another model is left to vLLM, but not under the name of one that we have pinned.
    is_foreign = audit.is_foreign and not config.model.missing_pin
    applies = as_stored and not is_foreign and not reshaped
    for finding in audit.findings:
        yield finding if applies and finding.only_with <= uses else replace(finding, is_error=False)
