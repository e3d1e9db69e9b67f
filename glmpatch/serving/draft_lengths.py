"""Lets `draft_length` choose among longer drafts, where the user has left their number to us."""

from collections.abc import Collection

from glmpatch.checkpoint.config_reader import read_config
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import BLACKWELL, Gpu
from glmpatch.patches.scheduler import lengths
from glmpatch.patching.features import DRAFT_TABLE
from glmpatch.serving import memory
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.model import Model
from glmpatch.serving.speculation import COUNT
from glmpatch.serving.unsupported import unsupported_reasons

_NAME = "draft_length"
# Others may rest on the count, as synthetic rates do, or take memory for each draft.
_INDIFFERENT_KEYS = {"method", "moe_backend", COUNT}
# The other patches' graphs take up to 0.6%, and the cache stays within 2% of stock's.
_MAX_CACHE_SHARE = 0.014


def with_draft_lengths(
    args: ServeArgs, model: Model, gpu: Gpu, patches: Collection[str]
) -> tuple[ServeArgs, list[str]]:
    """The arguments with room for them if the patch will work, or else perhaps a note."""
    if _NAME not in patches or COUNT in args.given:
        return args, []
    if unsupported_reasons(args, model.config_under(args), [_NAME], [gpu]):
        return args, []
    settings, count = args.speculative_config, args.draft_tokens
    wider = {COUNT: lengths.LONGEST, DRAFT_TABLE: lengths.table_of(count, [])}
    varied = args.changed(speculative_config=settings | wider)
    others = sorted(settings.keys() - _INDIFFERENT_KEYS)
    chunk = args.max_num_batched_tokens or 0
    cause = (
        (others and f"--speculative-config sets {others[0]}")
        or (args.enforce_eager and "--enforce-eager leaves them no graphs")
        or (0 < chunk <= lengths.LONGEST + 1 and "--max-num-batched-tokens leaves no room")
        or _why_too_costly(args, varied, model, gpu)
    )
    return (args, [f"MTP keeps to {count} drafts: {cause}"]) if cause else (varied, [])


def _why_too_costly(fixed: ServeArgs, varied: ServeArgs, model: Model, gpu: Gpu) -> str | None:
    try:
        config = read_config(model.require_folder())
        before, after = (memory.plan_memory(config, gpu, each) for each in (fixed, varied))
    except (GlmpatchError, memory.UnsupportedError):
        # Elsewhere vLLM sets scores aside for every draft of every request, without limit.
        return None if gpu.generation == BLACKWELL else "only vLLM can tell what more would cost"
    context = before.context or before.largest_context()
    had, left = before.cache_tokens(context), after.cache_tokens(context)
    if left < (1 - _MAX_CACHE_SHARE) * had or (before.context and left < context <= had):
        return (
            f"longer ones would leave {left:,} of {had:,} tokens of KV cache. "
            "A smaller --max-num-seqs or --max-model-len makes them cheaper"
        )
    return None
