"""Which keys of `--hf-overrides` make vLLM build another model than the checkpoint stores."""

from collections.abc import Sequence
from itertools import zip_longest

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.configs import Config
from glmpatch.serving.flags import Flag, settings_of
from glmpatch.serving.model import OVERRIDES, ignore_list, is_nvfp4
from glmpatch.serving.mtp_head import head_name

_CHOOSE_THE_MODEL = ("model_type", "architectures", "tie_word_embeddings")


def reshaping_keys(config: Config, flags: Sequence[Flag]) -> list[str]:
    """`config` is the audit's. Any other key leaves the audit and the memory check as they are."""
    overrides = settings_of(flags, OVERRIDES)
    return [key for key, value in overrides.items() if _reshapes(config, key, value)]


def _reshapes(config: Config, key: str, value: object) -> bool:
    changed = config | {key: value}
    if key == "quantization_config":
        differing = set(ignore_list(changed)) ^ set(ignore_list(config))
        return not is_nvfp4(changed) or bool(differing - {head_name(config)})
    if key in _CHOOSE_THE_MODEL:
        return value != config.get(key)
    tensors = zip_longest(*(schema.model_tensors(each, mtp=True) for each in (config, changed)))
    try:
        return any(old != new for old, new in tensors)
    except (TypeError, LookupError, ZeroDivisionError):  # The schema computes with this key.
        return True
