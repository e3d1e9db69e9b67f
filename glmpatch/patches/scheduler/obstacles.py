"""Where the scheduler patches leave vLLM's own scheduler in place, and why."""

from typing import Any

from glmpatch.patches.scheduler import STEERING_REFUSES
from glmpatch.patching.features import Features


def steering_obstacle(config: Any) -> str | None:
    return Features.from_vllm_config(config).refusal(STEERING_REFUSES)


def first_obstacle(obstacles: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in obstacles.items() if holds), None)
