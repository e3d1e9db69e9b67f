"""Stock vLLM at its best: with the measured server's settings, and with published ones."""

import contextlib
import json

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.benchmark.sweep import CHUNK_FLAG, DRAFTS_FLAG
from glmpatch.evaluation.benchmark.variants import Variant
from glmpatch.evaluation.gate.steps import reference_env
from glmpatch.evaluation.target import Target
from glmpatch.host.gpus import visible_gpus
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve

_NORMS = {op: ["vllm_c", "native"] for op in ("rms_norm", "fused_add_rms_norm")}
# The fastest published run of this model on stock vLLM (vllm-project/vllm#50231), but for its
# short context and its missing prefix cache, which would rule out most workloads.
PUBLISHED = {
    CHUNK_FLAG: "16384",
    "max-num-seqs": "256",
    DRAFTS_FLAG: "5",
    "kernel-config": json.dumps({"ir_op_priority": _NORMS}),
}
EXPERTS_FLAG = "enable-expert-parallel"
SHARDING_FLAG = "attention-config.sparse_mla_shard_q_min_tokens"
MQA_FLAG = "attention-config.sparse_mla_force_mqa"
CONTEXT_FLAG = "decode-context-parallel-size"
# Whether these gain depends on the node and the load, and is not the same with our patches.
NODE_FLAGS = (EXPERTS_FLAG, SHARDING_FLAG, MQA_FLAG, CONTEXT_FLAG)


def baselines(
    target: Target, point: sweep.Point, own_flags: sweep.Point | None = None
) -> list[Variant]:
    """Stock with the flags of `point`, then with the published ones. No server comes twice.

    `own_flags` are those of NODE_FLAGS that stock gains by. Both are then tried with these too.
    """
    variables = reference_env(target)  # A server that misreads the weights is no baseline.
    served, same = served_values(target), sweep.flags(point)
    published = {
        flag: value
        for flag, value in PUBLISHED.items()
        if not is_pinned(target, flag) and (flag != DRAFTS_FLAG or flag in served)
    }

    def named(flags: sweep.Point) -> tuple[str, sweep.Point]:
        return target.label(variables, sweep.arguments(flags)), flags

    title = "stock vLLM with published settings"
    servers = [named(same), (title, published)]
    if own_flags is not None:
        shared = {flag: value for flag, value in same.items() if flag not in NODE_FLAGS}
        title = " ".join([title, "and", *sweep.arguments(own_flags)])
        servers += [named({**shared, **own_flags}), (title, {**published, **own_flags})]
    found: dict[frozenset[tuple[str, str]], Variant] = {}
    for name, flags in servers:
        variant = Variant(f"{name} (baseline)", target, {**variables, **flags}, is_baseline=True)
        found.setdefault(frozenset({**served, **flags}.items()), variant)
    return list(found.values())


def node_flags(target: Target) -> dict[str, str]:
    """A value to try for each of NODE_FLAGS that can matter here, unless the user has set it."""
    if (size := ranks(target)) == 1:
        return {}
    args = target.args
    values = {
        EXPERTS_FLAG: "true",
        SHARDING_FLAG: "256" if args.attention_config.get("sparse_mla_shard_q", True) else None,
        MQA_FLAG: "true",
        CONTEXT_FLAG: str(size) if args.prefill_context_parallel_size == 1 else None,
    }
    return {flag: value for flag, value in values.items() if value and not is_pinned(target, flag)}


def ranks(target: Target) -> int:
    """Over how many GPUs the launcher would split each layer here."""
    served = _served(target)
    return served.tensor_parallel_size if served and len(visible_gpus()) > 1 else 1


def is_pinned(target: Target, flag: str) -> bool:
    """Whether the user has set the flag, which then holds for every server."""
    name = "num_speculative_tokens" if flag == DRAFTS_FLAG else flag.replace("-", "_")
    option, _, key = name.partition(".")
    return key in getattr(target.args, option) if key else name in target.args.given


def served_values(target: Target) -> dict[str, str]:
    """What the launcher would serve, as a point. With no MTP, the number of drafts is absent."""
    if not (served := _served(target)):
        return {}
    values = {each.name[2:]: each.values[0] for each in served.flags if len(each.values) == 1}
    return values | ({DRAFTS_FLAG: str(served.draft_tokens)} if served.draft_tokens else {})


def _served(target: Target) -> ServeArgs | None:
    with contextlib.suppress(GlmpatchError):  # The start will say what is wrong.
        asked = ServeArgs.parse(target.vllm_args, model=target.model)
        return resolve(asked, visible_gpus()).stock().args
    return None
