"""The kinds of sampling that have a graph. vLLM's sampler launches other kernels for each."""

from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams

KINDS = {
    "plain": SamplingParams(temperature=0),  # Greedy, or a temperature of 1 and nothing else.
    "nucleus": SamplingParams(temperature=0.5, top_p=0.5, seed=0),  # Any temperature and top_p.
}
# With more, top_p uses a buffer that vLLM may replace.
MOST_ROWS = 64


def kind_of(sampler: Any, slots: np.ndarray) -> str | None:
    """That which serves the requests in these slots. None leaves them to stock's sampler."""
    if sampler.get_logprobs_dims(slots) is not None:
        return None
    if not sampler.needs_logits_processing[slots].any():
        return "plain"
    (bias, penalties, bad_words), states = sampler.logits_processors, sampler.sampling_states
    thinking = sampler.thinking_budget_state
    others = (
        bias.use_logit_bias[slots],
        penalties.use_penalty[slots],
        bad_words.num_bad_words.np[slots],
        thinking.enabled and thinking.use_thinking_budget[slots],
        states.min_p.np[slots],
        states.top_k.np[slots] != states.vocab_size,
    )
    return None if any(map(np.any, others)) else "nucleus"
