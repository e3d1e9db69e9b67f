"""One side of `bench.ranks`'s step: one rank, with a modelled all-reduce at every boundary."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from bench import step_engine
from bench.ranks import LATENCY_NS, SIDE_VARIABLE
from glmpatch.checkpoint import configs
from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops.all_reduce import adapter
from glmpatch.ops.all_reduce.state import STATE
from glmpatch.ops.choices import Choices
from glmpatch.ops.collectives.adopting import Exchange
from glmpatch.plan import Row
from glmpatch_kernels.exchange.cases import mirror
from glmpatch_kernels.exchange.config import MOST_TOKENS, AllReduceConfig

_RANK = configs.model_config("rank")
_HIDDEN, _LAYERS = _RANK["hidden_size"], _RANK["num_hidden_layers"]
_SUMMED = re.compile(r"(o_proj\.|down_proj\.|w2_)weight(_scale_2)?$")


def share_out(model: Any) -> None:
    """Each peer echoes this rank's sum. With an eighth of it, a step routes as it does alone."""
    for name, weight in model.named_parameters():
        if _SUMMED.search(name) and weight.is_floating_point():
            weight.data.div_(NODE_GPUS)


@functools.cache
def _exchange() -> Exchange[AllReduceConfig]:
    is_ours = os.environ[SIDE_VARIABLE] == "glmpatch"
    config = AllReduceConfig(release_early=is_ours, push=is_ours)
    choices = Choices("all_reduce", AllReduceConfig, [Row(1, asdict(config))], MOST_TOKENS)
    (room,) = adapter.rooms(_HIDDEN)
    return Exchange(choices, [mirror(NODE_GPUS, *room, "cuda", LATENCY_NS)])


def _adopt_norms(original: Callable[..., None]) -> Callable[..., None]:
    def process_weights_after_loading(model: Any, model_config: Any, target_device: Any) -> None:
        share_out(model)
        original(model, model_config, target_device)
        for module in adapter.norms_of(model, _HIDDEN) + adapter.producers_of(model, _LAYERS):
            STATE.set(module, _exchange())

    return process_weights_after_loading


if __name__ == "__main__":
    vars(adapter)["adopt_norms"] = _adopt_norms
    step_engine.main()
