"""Lets `draft_length` choose among longer drafts, where the user has left their number to us."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from glmpatch.checkpoint.config_reader import read_config
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE, BLACKWELL, Gpu
from glmpatch.patches import PATCHES
from glmpatch.patches.scheduler import lengths
from glmpatch.patching.settings import selected
from glmpatch.serving import memory
from glmpatch.serving.arguments import ServeCommand
from glmpatch.serving.flags import flag, is_on, number, settings_of
from glmpatch.serving.obstacles import argument_obstacles
from glmpatch.serving.speculation import SPECULATIVE, draft_tokens

_NAME = "draft_length"
# Others may rest on the count, as synthetic rates do, or take memory for each draft.
_INDIFFERENT_KEYS = {"method", "moe_backend", "num_speculative_tokens"}
# The other patches' graphs take up to 0.6%, and the cache stays within 3% of stock's.
_MOST_OF_THE_CACHE = 0.024


def with_draft_lengths(
    command: ServeCommand, gpus: Sequence[Gpu], environment: Mapping[str, str]
) -> ServeCommand:
    """The command with room for them, if the patch will work. `gpus` are as for `build_command`."""
    is_on_offer = any(patch.name == _NAME for patch in selected(PATCHES))
    if not is_on_offer or command.drafts_are_given:
        return command
    if _NAME in argument_obstacles(command, environment):
        return command
    usual = draft_tokens(command.flags)
    settings = settings_of(command.flags, SPECULATIVE)
    wider = {"num_speculative_tokens": lengths.LONGEST, lengths.TABLE: lengths.table_of(usual, [])}
    drafts = flag(SPECULATIVE, json.dumps(settings | wider))
    flags = tuple(drafts if each.option == SPECULATIVE else each for each in command.flags)
    varied, needed = replace(command, flags=flags), len(command.ranks)
    gpu = memory.tightest(gpus[:needed]) if len(gpus) >= needed else ASSUMABLE["b200"]
    others = sorted(settings.keys() - _INDIFFERENT_KEYS)
    chunk = number(flags, "--max-num-batched-tokens") or 0
    cause = (
        (others and f"{SPECULATIVE} sets {others[0]}")
        or (is_on(flags, "--enforce-eager") and "--enforce-eager leaves them no graphs")
        or (0 < chunk <= lengths.LONGEST + 1 and "--max-num-batched-tokens leaves no room")
        or _memory_obstacle(command, varied, gpu._replace(free_bytes=None))
    )
    if cause:
        return replace(command, notes=(*command.notes, f"MTP keeps to {usual} drafts: {cause}"))
    return varied


def _memory_obstacle(fixed: ServeCommand, varied: ServeCommand, gpu: Gpu) -> str | None:
    try:
        config = read_config(fixed.model.require_folder())
        before, after = (memory.plan_memory(config, gpu, each.flags) for each in (fixed, varied))
    except (GlmpatchError, memory.NotCoveredError):
        # Elsewhere vLLM sets scores aside for every draft of every seat, without limit.
        return None if gpu.generation == BLACKWELL else "only vLLM can tell what more would cost"
    context = before.context or before.largest_context()
    had, left = before.cache_tokens(context), after.cache_tokens(context)
    if left < (1 - _MOST_OF_THE_CACHE) * had or (before.context and left < context <= had):
        return (
            f"longer ones would leave {left:,} of {had:,} tokens of KV cache. "
            "A smaller --max-num-seqs or --max-model-len makes them cheaper"
        )
    return None
