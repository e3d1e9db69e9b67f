"""Which patches a command switches off, known before vLLM is imported.

The patches decide for themselves, from vLLM's configuration. A test holds these tables to them.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from glmpatch.errors import GlmpatchError, printable
from glmpatch.host.gpus import NODE_GPUS, Gpu
from glmpatch.ops import OPS
from glmpatch.ops.setup import FP8_CACHES, obstacles
from glmpatch.patches.scheduler import FIXED_COUNT, OFFLOADING_CONNECTOR, SCHEDULER_PATCHES
from glmpatch.patches.scheduler.lengths import TABLE, usual_length
from glmpatch.patching.settings import is_asked_for
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.serving.arguments import ServeCommand
from glmpatch.serving.flags import Flag, has, is_on, number, settings_of, value_of
from glmpatch.serving.model import is_modelopt
from glmpatch.serving.speculation import SPECULATIVE, draft_tokens

# Stands in for the widths of a checkpoint that is not downloaded yet.
_GLM_5_2 = GLM_5_2_RANK.unsharded(NODE_GPUS).to_config()
_OF_DRAFTS = ("draft_nvfp4", "draft_rows", "step_graph")
_CONNECTORS = ("--kv-offloading-size", "--kv-transfer-config")
_NOT_REPLAYED = ("--enable-sleep-mode", "--enable-prompt-embeds", "--enable-batch-sharded-sampling")


def switched_off(
    command: ServeCommand,
    patches: Collection[str],
    gpus: Sequence[Gpu],
    environment: Mapping[str, str],
) -> dict[str, str]:
    """For each of `patches` that will leave its work to stock, a cause that names the argument."""
    found = argument_obstacles(command, environment)
    setup = replace(command.setup, config={**_GLM_5_2, **command.setup.config})
    with contextlib.suppress(GlmpatchError):  # The doctor names widths that make no model.
        found = obstacles(setup, gpus[0].generation if gpus else None) | found
    if "moe" in found:
        found.setdefault("draft_nvfp4", found["moe"])
    return {name: found[name] for name in patches if name in found}


def argument_obstacles(command: ServeCommand, environment: Mapping[str, str]) -> dict[str, str]:
    """Those that `ops.setup.obstacles` does not see, with the first cause for each patch."""
    found: dict[str, str] = {}
    for names, causes in _table(command, environment):
        for cause in causes:
            found = dict.fromkeys(names, f"{cause} is not covered") | found
    is_varied = usual_length(settings_of(command.flags, SPECULATIVE).get(TABLE))
    if command.drafts_are_given and not (is_varied or is_asked_for("draft_length", environment)):
        found.setdefault("draft_length", FIXED_COUNT)
    return found


def obstacle_lines(obstacles: Mapping[str, str]) -> list[str]:
    by_cause: dict[str, list[str]] = {}
    for name, cause in obstacles.items():
        by_cause.setdefault(cause, []).append(name)
    return [f"{', '.join(names)} will stay stock: {cause}" for cause, names in by_cause.items()]


def _table(
    command: ServeCommand, environment: Mapping[str, str]
) -> Iterator[tuple[Iterable[str], Iterable[str]]]:
    """Patches, and what switches them off."""
    flags, config = command.flags, command.model.config_under(command.flags)
    yield [*OPS, *_OF_DRAFTS], _of_every_kernel(command, environment)
    yield ["moe"], _switches(flags, "--enable-return-routed-experts")
    if "model_type" in config and not is_modelopt(config):
        yield ["moe"], ["a checkpoint that is not in modelopt's NVFP4"]
    steering = [patch.name for patch in SCHEDULER_PATCHES]
    if "HiSparse" in str(settings_of(flags, "--kv-transfer-config")):
        names = [name for name, op in OPS.items() if op.reads_cache]
        yield [*names, "draft_graph", *steering], ["HiSparse in --kv-transfer-config"]
    graphs = ["prompt_graph", "step_graph"]
    yield graphs, _switches(flags, "--enforce-eager")
    yield graphs, [each for each in _CONNECTORS if has(flags, each)]
    yield ["step_graph"], _switches(flags, *_NOT_REPLAYED)
    if not draft_tokens(flags):
        yield [*_OF_DRAFTS, "draft_length"], ["serving without MTP"]
    else:
        for kind in ("decode", "prefill"):
            yield ["draft_graph"], _above(flags, 1, f"--{kind}-context-parallel-size")
        if (dtype := command.setup.kv_cache_dtype) not in FP8_CACHES:
            yield ["draft_graph"], [f"--kv-cache-dtype {dtype}"]
    yield steering, _of_the_scheduler(flags, environment)
    if any(has(flags, option) for option in _CONNECTORS):
        limits = ("--max-num-inflight-kv-loads", "--max-async-kv-loads-per-step")
        yield ["short_first"], _above(flags, 0, *limits)
    yield ["token_cache"], _of_the_token_cache(flags, environment)
    drafts = settings_of(flags, SPECULATIVE)
    if drafts.get(TABLE) and usual_length(drafts[TABLE]) is None:
        yield ["draft_length"], [f"{TABLE} in {SPECULATIVE}"]
    if drafts.get("enable_adaptive_verification"):
        yield [*graphs, "draft_length"], [f"enable_adaptive_verification in {SPECULATIVE}"]
    if number(flags, "--max-num-seqs") == 1:
        yield ["draft_length"], ["--max-num-seqs 1"]


def _of_every_kernel(command: ServeCommand, environment: Mapping[str, str]) -> Iterator[str]:
    flags = command.flags
    yield from _switches(flags, "--enable-lora", "--enable-expert-parallel", "--enable-dbo")
    for kind in ("data", "pipeline", "decode-context", "prefill-context"):
        yield from _above(flags, 1, f"--{kind}-parallel-size")
    yield from _above(flags, 1, "--ubatch-size")
    yield from _above(flags, 0, "--cpu-offload-gb", "--offload-group-size")
    if (dtype := value_of(flags, "--dtype")) not in (None, "auto", "bfloat16"):
        yield f"--dtype {dtype}"
    if value_of(flags, "--load-format") == "ipc_cache":
        yield "--load-format ipc_cache"
    if environment.get("VLLM_BATCH_INVARIANT", "0") != "0":
        yield "VLLM_BATCH_INVARIANT"
    if environment.get("VLLM_USE_BREAKABLE_CUDAGRAPH") == "0" and _compiles(flags):
        yield "torch.compile, which VLLM_USE_BREAKABLE_CUDAGRAPH=0 brings,"
    if (name := command.model.config_under(flags).get("model_type")) not in (None, "glm_moe_dsa"):
        yield f"a model of type {printable(name)}"


def _compiles(flags: Sequence[Flag]) -> bool:
    mode = settings_of(flags, "--compilation-config").get("mode")
    level = value_of(flags, "--optimization-level")
    asked = level != "0" if mode is None else str(mode).upper() not in ("0", "NONE")
    return asked and not is_on(flags, "--enforce-eager")


def _of_the_scheduler(flags: Sequence[Flag], environment: Mapping[str, str]) -> Iterator[str]:
    yield from _switches(flags, "--enable-lora")
    yield from _above(flags, 1, "--pipeline-parallel-size", "--data-parallel-size")
    if has(flags, "--scheduler-cls"):
        yield "--scheduler-cls"
    connector = settings_of(flags, "--kv-transfer-config").get("kv_connector")
    if not has(flags, "--kv-offloading-size"):
        if connector not in (None, OFFLOADING_CONNECTOR):
            yield f"{printable(connector)} in --kv-transfer-config"
    elif (backend := value_of(flags, "--kv-offloading-backend")) not in (None, "native"):
        yield f"--kv-offloading-backend {backend}"
    elif environment.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0":
        yield "VLLM_USE_SIMPLE_KV_OFFLOAD"
    for option in ("--async-scheduling", "--enable-chunked-prefill"):
        if not is_on(flags, option, default=True):
            yield f"--no-{option[2:]}"


def _of_the_token_cache(flags: Sequence[Flag], environment: Mapping[str, str]) -> Iterator[str]:
    yield from _switches(flags, "--skip-tokenizer-init", "--enable-prompt-embeds")
    if not is_on(flags, "--enable-prefix-caching", default=True):
        yield "--no-enable-prefix-caching"
    if value_of(flags, "--tokenizer-mode") == "slow":
        yield "--tokenizer-mode slow"
    if environment.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        yield "VLLM_USE_RUST_FRONTEND"


def _switches(flags: Sequence[Flag], *options: str) -> Iterator[str]:
    return (option for option in options if is_on(flags, option))


def _above(flags: Sequence[Flag], limit: int, *options: str) -> Iterator[str]:
    for option in options:
        if (number(flags, option) or 0) > limit:
            yield f"{option} {value_of(flags, option)}"
