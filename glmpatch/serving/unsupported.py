"""Which patches will leave their work to stock, known before vLLM is imported."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS, Gpu
from glmpatch.ops.setup import obstacles
from glmpatch.patches import PATCHES
from glmpatch.patches.start_check import START_CHECK
from glmpatch.patching.features import Features
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.model import is_modelopt

# Stands in for the widths of a checkpoint that is not downloaded yet.
_GLM_5_2 = GLM_5_2_RANK.unsharded(NODE_GPUS).to_config()


def unsupported_reasons(
    args: ServeArgs, model_config: Mapping[str, Any], patches: Collection[str], gpus: Sequence[Gpu]
) -> dict[str, str]:
    """For each of `patches` that will leave its work to stock, a cause that names the argument."""
    features = Features.from_args(args, model_config)
    found = {each.name: text for each in PATCHES if (text := features.refusal(each.unsupported))}
    # The adapters find the rest in the built model.
    if "model_type" in model_config and not is_modelopt(model_config):
        found.setdefault("moe", "a checkpoint that is not in modelopt's NVFP4 is not supported")
    setup = args.setup({**_GLM_5_2, **model_config})
    with contextlib.suppress(GlmpatchError):  # The doctor names widths that make no model.
        found |= obstacles(setup, gpus[0].generation if gpus else None)
    if "moe" in found:
        found.setdefault("draft_nvfp4", found["moe"])
    return {name: found[name] for name in patches if name in found}


def unsupported_lines(reasons: Mapping[str, str]) -> list[str]:
    by_ending: dict[str, list[str]] = {}
    for name, cause in reasons.items():
        outcome = "will not run" if name == START_CHECK.name else "will stay stock"
        by_ending.setdefault(f"{outcome}: {cause}", []).append(name)
    return [f"{', '.join(names)} {ending}" for ending, names in by_ending.items()]
