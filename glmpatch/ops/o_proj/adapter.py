"""Runs attention's output projection for small batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from glmpatch.ops.adoption import Slot, random_input, require, require_accuracy
from glmpatch.ops.all_reduce.state import outbox_for
from glmpatch.ops.attention_layers import installing
from glmpatch.ops.choices import Choices
from glmpatch.patching import receipts
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.projection import op
from glmpatch_kernels.projection.config import MOST_TOKENS, GemmConfig

_NAME = "o_proj"
STATE = Slot[Choices[GemmConfig]](_NAME)


def check_support(linear: Any) -> None:
    require(linear.weight.dtype == torch.bfloat16, "o_proj is not BF16")
    require(linear.weight.shape[1] % 2048 == 0, "o_proj's input is not a multiple of 2,048 wide")
    require(linear.bias is None and not linear.reduce_results, "o_proj does more than multiply")


def error(weight: torch.Tensor, tokens: int, run: Callable[[torch.Tensor], torch.Tensor]) -> float:
    x = random_input(tokens, weight)
    return worst_row_error(run(x), x.float() @ weight.float().T)


def _prepare(layers: list[Any]) -> tuple[Choices[GemmConfig], dict[Any, Choices[GemmConfig]]]:
    choices = Choices.planned(_NAME, GemmConfig, max_tokens=MOST_TOKENS)
    every = choices.to_compile()
    for layer in layers:
        check_support(layer.o_proj)
        for tokens, config in every if layer is layers[0] else every[:1]:
            weight = layer.o_proj.weight.data
            found = error(weight, tokens, partial(op.linear, weight=weight, config=config))
            require_accuracy(found, f"o_proj at {tokens} tokens")
    return choices, {layer.o_proj: choices for layer in layers}


install_layers = installing(_NAME, STATE, _prepare)


def run_linear(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(linear: Any, input_: torch.Tensor) -> Any:
        choices = STATE.get(linear)
        if not (choices and (config := choices[len(input_)])):
            return original(linear, input_)
        receipts.launched(_NAME, "linear")
        return op.linear(input_, linear.weight.data, config, outbox_for(linear, len(input_))), None

    return forward
