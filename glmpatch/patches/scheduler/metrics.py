"""Carries the scheduler's decisions from the engine's process to the server's /metrics."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from prometheus_client import Gauge

_PREFIX = "glmpatch:"
_HELP = {
    "chunk_tokens": "The latest step's budget for prefill tokens, of the steps that had a prefill.",
    "passed_prompts": "Running prefills that gave tokens up to other prompts in that step.",
    "draft_length": "Drafts asked of the latest step.",
}


def attach_decisions(stats: Any, decisions: Mapping[str, int]) -> None:
    """`SchedulerStats` has fixed fields. In this dict, vLLM looks up only its own keys."""
    for name, value in decisions.items():
        stats.num_kv_fetch_reqs_by_stage[_PREFIX + name] = value


def export_decisions(original: Callable[..., None]) -> Callable[..., None]:
    def record(manager: Any, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if scheduler_stats is not None:
            carried = scheduler_stats.num_kv_fetch_reqs_by_stage
            for name in _HELP:
                if _PREFIX + name in carried:
                    _gauge(name).set(carried.pop(_PREFIX + name))
        original(manager, scheduler_stats, *args, **kwargs)

    return record


def import_early(original: Callable[..., None]) -> Callable[..., None]:
    """By the first request, a cleaner may have removed the folder that holds this module."""
    return original


@functools.cache
def _gauge(name: str) -> Gauge:
    return Gauge(_PREFIX + name, _HELP[name], multiprocess_mode="mostrecent")
