"""The ops that span ranks, MODELLED on one GPU: no peer and no NVLink take part.

One rank does its share, writes and reads its peers' slots in its own memory, and waits 3 us at each
exchange. Its peers' answers are its own rows, so results are timed and not checked.
"""

import contextlib
import pkgutil
import sys
from dataclasses import replace

from bench import engines, rank, recording
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops import OPS
from glmpatch.patching.patcher import Patcher
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.case import first_gpu

LATENCY_NS = 3000
# Case -> (the split op, the op whose stock side it meets, tokens, the trials' variant).
_SPLIT = {
    "ranks/attention_t256": ("split_attention", "sparse_mla", 256, None),
    "ranks/indexer_t64_ctx64k": ("split_indexer", "indexer", 64, "ctx64k"),
}
_STEP = "ranks/step_mtp3_b1"
CASES = (_STEP, *_SPLIT)
_ROUNDS = 5


def _step_row(together: bool) -> recording.Row:
    """Both variants are glmpatch's. The baseline's sends and releases when stock's does."""
    case, point = "step/mtp3_b1", rank.PATCHED | {"all_reduce": "on"}
    jobs = [
        engines.Job(name, point, "bench.ranks_engine:measure", ([case], together, is_ours))
        for name, is_ours in (("stock", False), (rank.OURS, True))
    ]
    reports = list(engines.run(rank.CONFIG, jobs, 2 if together else 1))
    if not all("all_reduce" in report["patches"] for report in reports):
        raise GlmpatchError("The step launched no all-reduce; its log is above.")
    row = recording.comparison(_STEP, *(report["samples_us"][case] for report in reports))
    return row | {"together": together}


def _split_rows(cases: list[str], cache_format: str) -> list[recording.Row]:
    # These import torch and vLLM, which a mistyped case need not wait for.
    from glmpatch.ops.testbed.compiling import Compiler
    from glmpatch.ops.testbed.engine import stock_layers

    rows = []
    with Compiler() as compiler, stock_layers(GLM_5_2_RANK, cache_format) as alone:
        Patcher([op.patch for op in OPS.values()]).install()
        layers = replace(alone, ranks=NODE_GPUS, modelled_latency_ns=LATENCY_NS)
        for case in cases:
            *ops, tokens, variant = _SPLIT[case]
            ours, stock = (pkgutil.resolve_name(OPS[str(op)].trial)(layers, compiler) for op in ops)
            with contextlib.ExitStack() as stack:
                for trial in (ours, stock) if variant else ():
                    stack.enter_context(trial.variant(variant))
                timed = [(each, ours.time_us(tokens, each)) for each in ours.candidates(tokens)]
                config = min(timed, key=lambda each: each[1])[0]
                sides = ((stock, None), (ours, config)) * _ROUNDS
                times = [trial.time_us(tokens, side) for trial, side in sides]
            rows.append(recording.comparison(case, times[::2], times[1::2]) | {"config": config})
    return rows


def main() -> int:
    parser = recording.parser(__doc__)
    parser.add_argument(
        "--together", action="store_true", help="load the step's two sides at once, as bench.step"
    )
    args = parser.parse_args()
    if not (cases := recording.matching(CASES, args.cases)):
        return 0
    gpu = first_gpu()
    if _STEP in cases:  # First, since its engines need the whole GPU.
        recording.record(args.out, "ranks", gpu.name, _step_row(args.together) | {"modelled": True})
    if split := [case for case in cases if case in _SPLIT]:
        for row in _split_rows(split, gpu.default_cache_format):
            recording.record(args.out, "ranks", gpu.name, row | {"modelled": True})
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
