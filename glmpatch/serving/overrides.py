"""What `--hf-overrides` does to the model that the checkpoint stores, and what we add to it."""

import json
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.configs import Config
from glmpatch.checkpoint.findings import Finding
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.model import Model, ignore_list, is_modelopt, is_nvfp4

_CHOOSE_THE_MODEL = ("model_type", "architectures", "tie_word_embeddings")
_SHARING = ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")


def reshaping_keys(config: Config, args: ServeArgs) -> list[str]:
    """`config` is the audit's. Any other key leaves the audit and the memory check as they are."""
    overrides = args.hf_overrides
    keys = [key for key in overrides if _is_another_model(config, key, overrides[key])]
    if _differ(config, overrides):
        # Only together may they differ, as when one key clears what hides another.
        alone = [key for key in overrides if _differ(config, {key: overrides[key]})]
        keys += alone or [key for key in overrides if key in _SHARING]
    return keys


def check_overrides(config: Config, args: ServeArgs, *, is_stored: bool) -> Iterator[Finding]:
    """Those that cannot load, if `config` describes tensors that are stored, or have no effect."""
    overrides = args.hf_overrides
    if is_stored and _differ(config, overrides):
        keys = ", ".join(reshaping_keys(config, args))
        message = f"With {keys} in --hf-overrides, the model has other tensors than the checkpoint."
        yield Finding(True, f"{message} vLLM would stop in its load, or leave some unset.")
    elif asked := [key for key in _SHARING if overrides.get(key) is not None]:
        stronger = dict.fromkeys(["indexer_types", *_SHARING[: _SHARING.index(asked[0])][:1]])
        loaded = _as_loaded(config) | overrides
        if _differ(loaded, stronger):
            cause = " and ".join(key for key in stronger if loaded.get(key))
            yield Finding(True, f"{asked[0]} in --hf-overrides has no effect beside {cause}.")


def _is_another_model(config: Config, key: str, value: object) -> bool:
    changed = config | {key: value}
    if key == "quantization_config":
        differing = set(ignore_list(changed)) ^ set(ignore_list(config))
        return not is_nvfp4(changed) or bool(differing - {_head_name(config)})
    return key in _CHOOSE_THE_MODEL and value != config.get(key)


def _differ(config: Config, overrides: Mapping[str, Any]) -> bool:
    """Whether the overrides change a tensor's name or shape."""
    try:
        models = (config, {**_as_loaded(config), **overrides})
        tensors = zip_longest(*(schema.model_tensors(each, mtp=True) for each in models))
        return any(old != new for old, new in tensors)
    except (TypeError, LookupError, ZeroDivisionError):  # The schema computes with such a key.
        return True


def _as_loaded(config: Config) -> Config:
    """transformers derives `indexer_types` before vLLM applies any override."""
    layers = range(config["num_hidden_layers"])
    types = ["full" if schema.has_indexer(config, layer) else "shared" for layer in layers]
    return config | {"indexer_types": types}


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
