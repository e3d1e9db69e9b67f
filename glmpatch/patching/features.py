"""What a server uses that some patch cannot work beside. The dry run and the workers ask alike.

A patch's record lists the features that it refuses. What only the built model shows, such as a
weight's type, is checked by the patch's adapter.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from operator import not_

from glmpatch.envs import ENABLE, Env
from glmpatch.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FP8_CACHES = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla")
"""Values of --kv-cache-dtype. The checkpoints ask for FP8, so "auto" means it."""

DRAFT_TABLE = "num_speculative_tokens_per_batch_size"
EVERY_BATCH = 2**30
"""A table of draft lengths whose last row ends here is glmpatch's own."""


@dataclass(frozen=True)
class _When:
    """A feature is in use if one of these values is known, and `holds` for it.

    `names` are those of vLLM's flags and variables, or of what `Features` derives from them.
    """

    names: str
    holds: Callable[[Any], object] = bool
    reason: str = "{argument} is not supported"

    def explain(self, values: Mapping[str, Any]) -> str | None:
        for name in self.names.split():
            if (value := values.get(name)) is not None and self.holds(value):
                return self.reason.format(argument=_argument(name, value), value=printable(value))
        return None


def _argument(name: str, value: object) -> str:
    if name.isupper():
        return name
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option} {printable(value)}"


def _several(count: int) -> bool:
    return count > 1


def _derived(name: str, words: str = "{value}") -> _When:
    return _When(name, reason=f"{words} is not supported")


class Feature(Enum):
    """Of several that a patch refuses, the first is given as the reason."""

    OTHER_MODEL = _When(
        "model_type", lambda name: name != "glm_moe_dsa", "a model of type {value} is not supported"
    )
    POOLING = _When("runner", lambda name: name == "pooling")
    OTHER_DTYPE = _When("dtype", lambda name: name not in ("auto", "bfloat16"))
    LORA = _When("enable_lora")
    EXPERT_PARALLEL = _When("enable_expert_parallel")
    EXPERT_BALANCING = _When("enable_eplb")
    DATA_PARALLEL = _When("data_parallel_size", _several)
    PIPELINE_PARALLEL = _When("pipeline_parallel_size", _several)
    CONTEXT_PARALLEL = _When("decode_context_parallel_size prefill_context_parallel_size", _several)
    ONE_RANK = _When("tensor_parallel_size", lambda ranks: ranks == 1)
    MICRO_BATCHING = _When("enable_dbo ubatch_size", lambda value: value is True or value > 1)
    WEIGHT_OFFLOADING = _When("cpu_offload_gb offload_group_size")
    WEIGHT_CACHE = _When("load_format", lambda name: name == "ipc_cache")
    BATCH_INVARIANCE = _When("VLLM_BATCH_INVARIANT")
    COMPILE = _derived("compiles", "torch.compile, which VLLM_USE_BREAKABLE_CUDAGRAPH=0 brings,")
    EAGER = _When("enforce_eager")
    ROUTED_EXPERTS = _When("enable_return_routed_experts")
    SLEEP_MODE = _When("enable_sleep_mode")
    PROMPT_EMBEDS = _When("enable_prompt_embeds")
    SHARDED_SAMPLING = _When("enable_batch_sharded_sampling")

    OTHER_KV_DTYPE = _When("kv_cache_dtype", lambda name: name not in FP8_CACHES)
    HISPARSE = _derived("hisparse", "HiSparse, in --kv-transfer-config or --attention-config,")
    OTHER_KV_CONNECTOR = _derived("other_connector")  # than vLLM's own `OffloadingConnector`
    KV_LOAD_LIMIT = _derived("load_limit")
    NO_PREFIX_CACHING = _When("enable_prefix_caching", not_)

    OTHER_SCHEDULER = _When("scheduler_cls")
    SYNC_SCHEDULING = _When("async_scheduling", not_)
    UNCHUNKED_PREFILL = _When("enable_chunked_prefill", not_)
    PRIORITY_WITH_THRESHOLD = _derived(
        "priority_threshold", "--scheduling-policy priority with --long-prefill-token-threshold"
    )

    NO_MTP = _When("has_mtp", not_, "MTP is off")
    OTHER_DRAFTS = _derived("other_drafts", "a method other than MTP in --speculative-config")
    OWN_DRAFT_TABLE = _derived("own_table", f"{DRAFT_TABLE} in --speculative-config")
    ADAPTIVE_VERIFICATION = _derived(
        "adaptive", "enable_adaptive_verification in --speculative-config"
    )
    ONE_SEQUENCE = _When("max_num_seqs", lambda count: count == 1)
    FIXED_DRAFT_COUNT = _When(
        "fixed_count", bool, f"the number of drafts is fixed, and {ENABLE} does not name the patch"
    )

    NO_TOKENIZER = _When("skip_tokenizer_init VLLM_USE_RUST_FRONTEND")


@dataclass(frozen=True)
class Features:
    """Those in use, each with a reason that names the user's argument."""

    reasons: Mapping[Feature, str]

    def refusal(self, unsupported: Collection[Feature]) -> str | None:
        """Why a patch that refuses these stays stock, if it does."""
        return next((text for each, text in self.reasons.items() if each in unsupported), None)

    @classmethod
    def from_args(cls, args: Any, model_config: Mapping[str, Any]) -> Features:
        """From the launcher's `ServeArgs`, and config.json as far as it is known."""
        mode = args.compilation_config.get("mode")
        is_off = str(args.optimization_level if mode is None else mode) in ("0", "NONE", "none")
        may_compile = args.env.variables.get("VLLM_USE_BREAKABLE_CUDAGRAPH") == "0"
        others = {
            "model_type": model_config.get("model_type"),
            "compiles": may_compile and not (is_off or args.enforce_eager),
            "hisparse": "HiSparse" in str(args.kv_transfer_config)
            or args.attention_config.get("hisparse_config") is not None,
            "has_mtp": bool(args.draft_tokens),
            "has_count": "num_speculative_tokens" in args.given,
        }
        return cls.from_values(vars(args) | others, args.env.variables)

    @classmethod
    def from_vllm_config(cls, config: Any) -> Features:
        model, drafts, cache = config.model_config, config.speculative_config, config.cache_config
        parts = (model, cache, config.parallel_config, config.scheduler_config, config.load_config)
        offload = config.offload_config
        values: dict[str, Any] = {}
        for part in filter(None, (*parts, config.aux_output_config, offload.uva, offload.prefetch)):
            values |= vars(part)
        others = {
            "model_type": model.hf_config.model_type if model else "none",
            "compiles": config.compilation_config.mode,
            "hisparse": config.attention_config.hisparse_config is not None,
            "has_mtp": drafts is not None and drafts.method == "mtp",
            "has_count": drafts is not None,
            "dtype": model and str(model.dtype).removeprefix("torch."),
            "runner": model and model.runner_type,
            "enable_lora": config.lora_config is not None,
            "kv_cache_dtype": cache.cache_dtype,
            "scheduling_policy": config.scheduler_config.policy,
            "speculative_config": drafts and vars(drafts),
            "kv_transfer_config": config.kv_transfer_config and vars(config.kv_transfer_config),
        }
        return cls.from_values(values | others)

    @classmethod
    def from_values(
        cls, values: Mapping[str, Any], variables: Mapping[str, str] = os.environ
    ) -> Features:
        """`values` are named as vLLM's flags are. What they leave out is not in use."""
        known = {name: text != "0" for name, text in variables.items() if name.startswith("VLLM_")}
        flags = {**known, **values}
        drafts = flags.get("speculative_config") or {}
        table, is_asked_for = drafts.get(DRAFT_TABLE), "draft_length" in Env.read(variables).enable
        flags |= _connector(flags) | {
            "priority_threshold": flags.get("scheduling_policy") == "priority"
            and flags.get("long_prefill_token_threshold"),
            "other_drafts": drafts and not flags["has_mtp"],
            "own_table": table and default_draft_length(table) is None,
            "adaptive": drafts.get("enable_adaptive_verification"),
            "fixed_count": flags.get("has_count") and not (table or is_asked_for),
        }
        return cls({each: text for each in Feature if (text := each.value.explain(flags))})


def _connector(flags: Mapping[str, Any]) -> dict[str, str | None]:
    """vLLM makes a connector of --kv-offloading-size only after it has sized the graphs."""
    transfer, other = flags.get("kv_transfer_config") or {}, None
    if flags.get("kv_offloading_size") is not None:
        if (backend := flags["kv_offloading_backend"]) != "native":
            other = f"--kv-offloading-backend {backend}"
        elif flags.get("VLLM_USE_SIMPLE_KV_OFFLOAD"):
            other = "VLLM_USE_SIMPLE_KV_OFFLOAD"
    elif not transfer:
        return {}
    elif (name := transfer.get("kv_connector")) not in (None, "OffloadingConnector"):
        other = f"{name} in --kv-transfer-config"
    if transfer.get("kv_connector_module_path"):  # That module's class may have any name.
        other = other or "kv_connector_module_path in --kv-transfer-config"
    limits = ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step")
    return {
        "other_connector": other,
        "load_limit": next((_argument(n, flags[n]) for n in limits if flags.get(n)), None),
    }


def default_draft_length(table: Any) -> int | None:
    """The length in the last row of a table that is ours; None for any other."""
    match table:
        case [*_, [_, end, int(length)]] if end == EVERY_BATCH:
            return length
    return None
