"""What `--hf-overrides` does to the model that the checkpoint stores, and what we add to it."""

import json
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.configs import Config
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.model import Model, ignore_list, is_modelopt, is_nvfp4

_CHOOSE_THE_MODEL = ("model_type", "architectures", "tie_word_embeddings")


def reshaping_keys(config: Config, args: ServeArgs) -> list[str]:
    """`config` is the audit's. Any other key leaves the audit and the memory check as they are."""
    return [key for key, value in args.hf_overrides.items() if _reshapes(config, key, value)]


def _reshapes(config: Config, key: str, value: object) -> bool:
    changed = config | {key: value}
    if key == "quantization_config":
        differing = set(ignore_list(changed)) ^ set(ignore_list(config))
        return not is_nvfp4(changed) or bool(differing - {_head_name(config)})
    if key in _CHOOSE_THE_MODEL:
        return value != config.get(key)
    tensors = zip_longest(*(schema.model_tensors(each, mtp=True) for each in (config, changed)))
    try:
        return any(old != new for old, new in tensors)
    except (TypeError, LookupError, ZeroDivisionError):  # The schema computes with this key.
        return True


def with_unquantised_head(args: ServeArgs, model: Model) -> tuple[ServeArgs, list[str]]:
    """Keeps vLLM from building the MTP layer's placeholder head as NVFP4, with a note if need be.

    The draft shares the target's LM head, so no checkpoint stores this one. Unless the ignore list
    names it, vLLM quantises it all the same, and stops for lack of its scales after the load.
    """
    config = model.config_under(args)
    ignore, head = ignore_list(config), _head_name(config)
    if (
        not (args.draft_tokens and is_modelopt(config))
        or schema.is_excluded(head, ignore)
        or model.has_tensors(head.removesuffix("head") + "shared_head.head.weight_scale")
    ):
        return args, []
    settings = config["quantization_config"]
    if "quantization" in settings:  # the layout of hf_quant_config.json
        inner = settings["quantization"] | {"exclude_modules": [*ignore, head]}
        settings = settings | {"quantization": inner}
    else:
        settings = settings | {"ignore": [*ignore, head]}
    overrides = args.hf_overrides | {"quantization_config": settings}
    note = f"--hf-overrides adds {head} to the checkpoint's ignore list, or MTP would not load"
    return args.changed(hf_overrides=json.dumps(overrides, separators=(",", ":"))), [note]


def _head_name(config: Mapping[str, Any]) -> str:
    return f"model.layers.{config.get('num_hidden_layers')}.head"
