"""Runs the all-reduces of small steps on our kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm

from glmpatch.ops.adoption import Slot, require, require_accuracy
from glmpatch.ops.choices import Choices
from glmpatch.ops.team.adopting import Exchange, Proposal, adopting_together
from glmpatch.ops.team.peers import Room
from glmpatch.patching import receipts
from glmpatch_kernels.exchange import cases, op, reference
from glmpatch_kernels.exchange.config import MOST_TOKENS, AllReduceConfig

_NAME = "all_reduce"
STATE = Slot[Exchange[AllReduceConfig]](_NAME)
Pair = tuple[torch.Tensor, torch.Tensor]


def rooms(hidden: int) -> tuple[Room, ...]:
    return (Room(MOST_TOKENS, 2 * hidden),)


def norms_of(model: Any, hidden: int) -> list[Any]:
    """Those that can follow an all-reduce."""
    norms = (each for each in model.modules() if isinstance(each, RMSNorm))
    return [norm for norm in norms if norm.weight.shape == (hidden,)]


def _check(norm: Any, exchange: Exchange[AllReduceConfig]) -> None:
    (mailbox,), gain, eps = exchange.mailboxes, norm.weight.data, norm.variance_epsilon
    errors = []
    for tokens, config in exchange.choices.to_compile():
        partials, earlier = cases.random_terms(mailbox.ranks, tokens, len(gain), gain.device)
        for residual in (earlier, None, earlier):  # The last finds a slot that has been used.
            found = op.all_reduce_norm(partials[mailbox.rank], residual, gain, eps, mailbox, config)
            expected = reference.all_reduce_norm(partials, residual, gain, eps)
            errors.append((reference.error(found, expected), f"the sum of {tokens} tokens"))
    for error, what in errors:
        require_accuracy(error, what)


def _propose(model: Any) -> Proposal[AllReduceConfig]:
    hidden = get_current_vllm_config().model_config.hf_config.hidden_size
    require(norms := norms_of(model, hidden), "the model has no norm of its hidden size")
    require(all(norm.weight.dtype == torch.bfloat16 for norm in norms), "a norm is not BF16")
    choices = Choices.planned(_NAME, AllReduceConfig, most_tokens=MOST_TOKENS)
    return Proposal(choices, norms, rooms(hidden), partial(_check, norms[0]))


adopt_norms = adopting_together(_NAME, STATE, _propose)


def run_all_reduce(original: Callable[..., Pair]) -> Callable[..., Pair]:
    def fused_allreduce_rms_norm(
        hidden_states: torch.Tensor, residual: torch.Tensor | None, norm: Any
    ) -> Pair:
        # By the token count alone, which all ranks share.
        exchange = STATE.get(norm)
        if not (exchange and (config := exchange.choices[len(hidden_states)])):
            return original(hidden_states, residual, norm)
        receipts.launched(_NAME, "all_reduce_norm")
        terms = hidden_states.contiguous(), None if residual is None else residual.contiguous()
        gain, eps = norm.weight.data, norm.variance_epsilon
        return op.all_reduce_norm(*terms, gain, eps, exchange.mailboxes[0], config)

    return fused_allreduce_rms_norm
