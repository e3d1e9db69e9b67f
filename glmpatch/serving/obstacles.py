"""Which patches a command switches off, known before vLLM is imported.

The patches decide for themselves, from vLLM's configuration. A test holds these tables to them.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from glmpatch.errors import GlmpatchError, printable
from glmpatch.host.gpus import NODE_GPUS, Gpu
from glmpatch.ops import OPS
from glmpatch.ops.setup import FP8_CACHES, obstacles
from glmpatch.patches.scheduler import FIXED_COUNT, OFFLOADING_CONNECTOR, SCHEDULER_PATCHES
from glmpatch.patches.scheduler.lengths import TABLE, usual_length
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.model import is_modelopt
from glmpatch.serving.speculation import COUNT, SPECULATIVE

# Stands in for the widths of a checkpoint that is not downloaded yet.
_GLM_5_2 = GLM_5_2_RANK.unsharded(NODE_GPUS).to_config()
_OF_DRAFTS = ("draft_nvfp4", "draft_rows", "step_graph")


def switched_off(
    args: ServeArgs, model_config: Mapping[str, Any], patches: Collection[str], gpus: Sequence[Gpu]
) -> dict[str, str]:
    """For each of `patches` that will leave its work to stock, a cause that names the argument."""
    found: dict[str, str] = {}
    for names, causes in _table(args, model_config):
        for cause in (cause for cause, holds in causes.items() if holds):
            found = dict.fromkeys(names, f"{cause} is not covered") | found
    is_varied = usual_length(args.speculative_config.get(TABLE))
    if COUNT in args.given and not (is_varied or "draft_length" in args.env.enable):
        found.setdefault("draft_length", FIXED_COUNT)
    setup = args.setup({**_GLM_5_2, **model_config})
    with contextlib.suppress(GlmpatchError):  # The doctor names widths that make no model.
        found = obstacles(setup, gpus[0].generation if gpus else None) | found
    if "moe" in found:
        found.setdefault("draft_nvfp4", found["moe"])
    return {name: found[name] for name in patches if name in found}


def obstacle_lines(obstacles: Mapping[str, str]) -> list[str]:
    by_cause: dict[str, list[str]] = {}
    for name, cause in obstacles.items():
        by_cause.setdefault(cause, []).append(name)
    return [f"{', '.join(names)} will stay stock: {cause}" for cause, names in by_cause.items()]


def _table(
    args: ServeArgs, config: Mapping[str, Any]
) -> Iterator[tuple[Iterable[str], Mapping[str, object]]]:
    """Patches, and what switches them off if it holds."""
    yield [*OPS, *_OF_DRAFTS], _of_every_kernel(args, config)
    yield ["moe"], {"--enable-return-routed-experts": args.enable_return_routed_experts}
    is_foreign = "model_type" in config and not is_modelopt(config)
    yield ["moe"], {"a checkpoint that is not in modelopt's NVFP4": is_foreign}
    steering = [patch.name for patch in SCHEDULER_PATCHES]
    names = [*(name for name, op in OPS.items() if op.reads_cache), "draft_graph", *steering]
    yield names, {"HiSparse in --kv-transfer-config": "HiSparse" in str(args.kv_transfer_config)}
    graphs = ["prompt_graph", "step_graph"]
    yield graphs, {"--enforce-eager": args.enforce_eager}
    yield graphs, {"--kv-offloading-size": args.kv_offloading_size}
    yield graphs, {"--kv-transfer-config": args.kv_transfer_config}
    yield ["step_graph"], {"--enable-sleep-mode": args.enable_sleep_mode}
    yield ["step_graph"], {"--enable-prompt-embeds": args.enable_prompt_embeds}
    yield ["step_graph"], {"--enable-batch-sharded-sampling": args.enable_batch_sharded_sampling}
    yield [*_OF_DRAFTS, "draft_length"], {"serving without MTP": not args.draft_tokens}
    if args.draft_tokens:
        yield ["draft_graph"], _context_parallel(args)
        dtype = args.kv_cache_dtype
        yield ["draft_graph"], {f"--kv-cache-dtype {dtype}": dtype not in FP8_CACHES}
    yield steering, _of_the_scheduler(args)
    if args.kv_offloading_size or args.kv_transfer_config:
        yield ["short_first"], {"--max-num-inflight-kv-loads": args.max_num_inflight_kv_loads}
        yield ["short_first"], {"--max-async-kv-loads-per-step": args.max_async_kv_loads_per_step}
    yield ["token_cache"], _of_the_token_cache(args)
    drafts = args.speculative_config
    if drafts.get(TABLE):
        yield ["draft_length"], {f"{TABLE} in {SPECULATIVE}": usual_length(drafts[TABLE]) is None}
    if drafts.get("enable_adaptive_verification"):
        yield [*graphs, "draft_length"], {f"enable_adaptive_verification in {SPECULATIVE}": True}
    yield ["draft_length"], {"--max-num-seqs 1": args.max_num_seqs == 1}


def _of_every_kernel(args: ServeArgs, config: Mapping[str, Any]) -> dict[str, object]:
    variables, kind = args.env.variables, config.get("model_type")
    mode = args.compilation_config.get("mode")
    asked = (
        args.optimization_level != "0" if mode is None else str(mode).upper() not in ("0", "NONE")
    )
    compiles = asked and not args.enforce_eager
    return {
        "--enable-lora": args.enable_lora,
        "--enable-expert-parallel": args.enable_expert_parallel,
        "--enable-dbo": args.enable_dbo,
        "--data-parallel-size": args.data_parallel_size > 1,
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        **_context_parallel(args),
        "--ubatch-size": (args.ubatch_size or 0) > 1,
        "--cpu-offload-gb": args.cpu_offload_gb,
        "--offload-group-size": args.offload_group_size,
        f"--dtype {args.dtype}": args.dtype not in ("auto", "bfloat16"),
        "--load-format ipc_cache": args.load_format == "ipc_cache",
        "VLLM_BATCH_INVARIANT": variables.get("VLLM_BATCH_INVARIANT", "0") != "0",
        "torch.compile, which VLLM_USE_BREAKABLE_CUDAGRAPH=0 brings,": (
            variables.get("VLLM_USE_BREAKABLE_CUDAGRAPH") == "0" and compiles
        ),
        f"a model of type {printable(kind)}": kind not in (None, "glm_moe_dsa"),
    }


def _context_parallel(args: ServeArgs) -> dict[str, object]:
    return {
        "--decode-context-parallel-size": args.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": args.prefill_context_parallel_size > 1,
    }


def _of_the_scheduler(args: ServeArgs) -> dict[str, object]:
    connector, offloads = args.kv_transfer_config.get("kv_connector"), args.kv_offloading_size
    backend = args.kv_offloading_backend
    return {
        "--enable-lora": args.enable_lora,
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        "--data-parallel-size": args.data_parallel_size > 1,
        "--scheduler-cls": args.scheduler_cls,
        f"{printable(connector)} in --kv-transfer-config": (
            not offloads and connector not in (None, OFFLOADING_CONNECTOR)
        ),
        f"--kv-offloading-backend {backend}": offloads and backend != "native",
        "VLLM_USE_SIMPLE_KV_OFFLOAD": (
            offloads and args.env.variables.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
        ),
        "--no-async-scheduling": not args.async_scheduling,
        "--no-enable-chunked-prefill": not args.enable_chunked_prefill,
    }


def _of_the_token_cache(args: ServeArgs) -> dict[str, object]:
    return {
        "--skip-tokenizer-init": args.skip_tokenizer_init,
        "--enable-prompt-embeds": args.enable_prompt_embeds,
        "--no-enable-prefix-caching": not args.enable_prefix_caching,
        "--tokenizer-mode slow": args.tokenizer_mode == "slow",
        "VLLM_USE_RUST_FRONTEND": args.env.variables.get("VLLM_USE_RUST_FRONTEND", "0") != "0",
    }
