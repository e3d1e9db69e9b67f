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
_AHEAD = Slot[torch.Tensor](f"{_NAME}_ahead")
Pair = tuple[torch.Tensor, torch.Tensor]


def rooms(hidden: int) -> tuple[Room, ...]:
    return (Room(MOST_TOKENS, 2 * hidden),)


def norms_of(model: Any, hidden: int) -> list[Any]:
    """Those that can follow an all-reduce."""
    norms = (each for each in model.modules() if isinstance(each, RMSNorm))
    return [norm for norm in norms if norm.weight.shape == (hidden,)]


def note_next_weights(model: Any, row_bytes: int) -> None:
    """Tells each layer's norms which weights are read after them, whatever the routing."""
    for layer in (each for each in model.modules() if hasattr(each, "post_attention_layernorm")):
        dense = getattr(layer.mlp, "shared_experts", layer.mlp)
        router = [layer.mlp.gate] if hasattr(layer.mlp, "gate") else []
        for norm, readers in (
            (layer.input_layernorm, [layer.self_attn.fused_qkv_a_proj]),
            (layer.post_attention_layernorm, [*router, dense.gate_up_proj, dense.down_proj]),
        ):
            _AHEAD.set(norm, op.row_starts([each.weight.data for each in readers], row_bytes))


def _check(norm: Any, exchange: Exchange[AllReduceConfig]) -> None:
    (mailbox,), gain, eps = exchange.mailboxes, norm.weight.data, norm.variance_epsilon
    errors = []
    for tokens, config in exchange.choices.to_compile():
        partials, earlier = cases.random_terms(mailbox.ranks, tokens, len(gain), gain.device)
        # The last finds a slot that has been used.
        for residual, ahead in ((earlier, None), (None, None), (earlier, _AHEAD.get(norm))):
            terms = partials[mailbox.rank], residual
            found = op.all_reduce_norm(*terms, gain, eps, mailbox, config, ahead=ahead)
            expected = reference.all_reduce_norm(partials, residual, gain, eps)
            errors.append((reference.error(found, expected), f"the sum of {tokens} tokens"))
    for error, what in errors:
        require_accuracy(error, what)


def _propose(model: Any) -> Proposal[AllReduceConfig]:
    hidden = get_current_vllm_config().model_config.hf_config.hidden_size
    require(norms := norms_of(model, hidden), "the model has no norm of its hidden size")
    require(all(norm.weight.dtype == torch.bfloat16 for norm in norms), "a norm is not BF16")
    note_next_weights(model, 2 * hidden)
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
        (mailbox,), gain, eps = exchange.mailboxes, norm.weight.data, norm.variance_epsilon
        return op.all_reduce_norm(*terms, gain, eps, mailbox, config, ahead=_AHEAD.get(norm))

    return fused_allreduce_rms_norm
