"""Keeps vLLM from building the MTP layer's placeholder head as NVFP4.

The draft shares the target's LM head, so no checkpoint stores this one. Unless the ignore list
names it, vLLM quantises it all the same, and stops for lack of its scales once the weights have
loaded. An override of the config cures that, for stock vLLM too.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from glmpatch.checkpoint import schema
from glmpatch.serving.flags import Flag, flag, settings_of
from glmpatch.serving.model import OVERRIDES, Model, ignore_list, is_modelopt
from glmpatch.serving.speculation import draft_tokens


def with_unquantised_head(flags: Sequence[Flag], model: Model) -> tuple[list[Flag], list[str]]:
    """The flags, and a note if they had to change."""
    config = model.config_under(flags)
    ignore, head = ignore_list(config), head_name(config)
    if (
        not (draft_tokens(flags) and is_modelopt(config))
        or schema.is_excluded(head, ignore)
        or model.has_tensors(head.removesuffix("head") + "shared_head.head.weight_scale")
    ):
        return list(flags), []
    settings = config["quantization_config"]
    if "quantization" in settings:  # the layout of hf_quant_config.json
        inner = settings["quantization"] | {"exclude_modules": [*ignore, head]}
        settings = settings | {"quantization": inner}
    else:
        settings = settings | {"ignore": [*ignore, head]}
    overrides = settings_of(flags, OVERRIDES) | {"quantization_config": settings}
    cure = flag(OVERRIDES, json.dumps(overrides, separators=(",", ":")))
    note = f"{OVERRIDES} adds {head} to the checkpoint's ignore list, or MTP would not load"
    return [*(each for each in flags if each.option != OVERRIDES), cure], [note]


def head_name(config: Mapping[str, Any]) -> str:
    return f"model.layers.{config.get('num_hidden_layers')}.head"
