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


def baselines(target: Target, point: sweep.Point) -> list[Variant]:
    """Stock with the flags of `point`, and with the published ones if that is another server."""
    variables = reference_env(target)  # A server that misreads the weights is no baseline.
    same = variables | sweep.flags(point)
    name = target.label(sweep.environment(same), sweep.arguments(same))
    found = [Variant(f"{name} (baseline)", target, same, is_baseline=True)]
    served = served_values(target)
    published = {
        flag: value
        for flag, value in PUBLISHED.items()
        if not is_pinned(target, flag) and (flag != DRAFTS_FLAG or flag in served)
    }
    if served | published != served | sweep.flags(point):
        name = "stock vLLM with published settings (baseline)"
        found.append(Variant(name, target, variables | published, is_baseline=True))
    return found


def is_pinned(target: Target, flag: str) -> bool:
    """Whether the user has set the flag, which then holds for every server."""
    name = "num_speculative_tokens" if flag == DRAFTS_FLAG else flag.replace("-", "_")
    return name in target.args.given


def served_values(target: Target) -> dict[str, str]:
    """What the launcher would serve, as a point. With no MTP, the number of drafts is absent."""
    with contextlib.suppress(GlmpatchError):  # The start will say what is wrong.
        asked = ServeArgs.parse(target.vllm_args, model=target.model)
        served = resolve(asked, visible_gpus()).stock().args
        values = {each.name[2:]: each.values[0] for each in served.flags if len(each.values) == 1}
        if served.draft_tokens:
            values[DRAFTS_FLAG] = str(served.draft_tokens)
        return values
    return {}
