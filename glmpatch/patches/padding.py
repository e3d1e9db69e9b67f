"""Gives all the rows that pad a step to its graph's size the same token.

vLLM leaves there whatever an earlier step had, and each such row makes the MoE read eight more
experts. Equal rows attend to nothing and stay equal, so together they choose only eight.
"""

from collections.abc import Callable
from typing import Any

from glmpatch.patching import receipts


def equal_rows(original: Callable[..., Any]) -> Callable[..., Any]:
    def prepare_inputs(*args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        if batch.num_tokens < batch.num_tokens_after_padding:
            receipts.launched("padding", "fill")
            batch.input_ids[batch.num_tokens :].zero_()
        return batch

    return prepare_inputs
