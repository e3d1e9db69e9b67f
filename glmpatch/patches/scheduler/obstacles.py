"""Where the scheduler patches leave vLLM's own scheduler in place, and why."""

from typing import Any

from glmpatch.patches.scheduler import OFFLOADING_CONNECTOR, SCHEDULER_PATCHES
from glmpatch.patching import is_applied, receipts


def steering_obstacle(config: Any) -> str | None:
    """Why the scheduler must stay stock under this `VllmConfig`, if it must."""
    scheduler, parallel = config.scheduler_config, config.parallel_config
    model = getattr(config.model_config, "architectures", None) or ()
    connector = _connector(config)
    obstacles = {
        "--scheduler-cls names another scheduler": scheduler.scheduler_cls is not None,
        "the model is not GLM": "GlmMoeDsaForCausalLM" not in model,
        "async scheduling is off": not scheduler.async_scheduling,
        "chunked prefill is off": not scheduler.enable_chunked_prefill,
        "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
        "data parallelism is on": parallel.data_parallel_size > 1,
        f"a KV connector is on: {connector}": connector not in (None, OFFLOADING_CONNECTOR),
        "HiSparse is on": config.attention_config.hisparse_config is not None,
        "LoRA is on": config.lora_config is not None,
    }
    return first_obstacle(obstacles)


def short_first_obstacle(config: Any) -> str | None:
    options = config.scheduler_config
    limits_loads = options.max_num_inflight_kv_loads or options.max_async_kv_loads_per_step
    # There a request that waits for a prefix would lose its turn to later, more urgent ones.
    shares_by_priority = options.policy == "priority" and options.long_prefill_token_threshold
    obstacles = {
        "a limit on KV loads splits the queue": _connector(config) and limits_loads,
        "priority scheduling has a long-prefill threshold": shares_by_priority,
    }
    return steering_obstacle(config) or first_obstacle(obstacles)


def first_obstacle(obstacles: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in obstacles.items() if holds), None)


def decline_all(reason: str) -> None:
    for patch in SCHEDULER_PATCHES:
        if is_applied(patch.name):
            receipts.declined(patch.name, reason)


def _connector(config: Any) -> str | None:
    """vLLM turns --kv-offloading-size into a connector only after it has sized the graphs."""
    from vllm import envs

    cache = config.cache_config
    if cache.kv_offloading_size is None:
        return getattr(config.kv_transfer_config, "kv_connector", None)
    if cache.kv_offloading_backend != "native":
        return str(cache.kv_offloading_backend)
    return "SimpleCPUOffloadConnector" if envs.VLLM_USE_SIMPLE_KV_OFFLOAD else OFFLOADING_CONNECTOR
