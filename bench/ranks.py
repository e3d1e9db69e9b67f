"""The ops that span ranks, MODELLED on one GPU: no peer and no NVLink take part.

One rank does its share, writes and reads its peers' slots in its own memory, and waits 3 us at each
exchange. Its peers' answers are its own rows, so results are timed and not checked.
"""

import contextlib
import pkgutil
import tempfile
from dataclasses import replace
from pathlib import Path

from bench import recording, step
from glmpatch.checkpoint import configs
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops import OPS
from glmpatch.patching.patcher import Patcher
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.case import first_gpu

LATENCY_NS = 3000
SIDE_VARIABLE = "_GLMPATCH_MODELLED_SIDE"
# Case -> (the split op, the op whose stock side it meets, tokens, the trials' variant).
_SPLIT = {
    "ranks/attention_t256": ("split_attention", "sparse_mla", 256, None),
    "ranks/indexer_t64_ctx64k": ("split_indexer", "indexer", 64, "ctx64k"),
}
_STEP = "ranks/step_mtp3_b1"
CASES = (_STEP, *_SPLIT)
_ROUNDS = 5


def _step_row(together: bool) -> recording.Row:
    """Both sides are glmpatch's. The rival's all-reduce sends and releases when stock's does."""
    case = _STEP.replace("ranks/step_", "step/")
    variables = {"GLMPATCH": "on", "GLMPATCH_ENABLE": "all_reduce"}
    args = [*["--together"] * together, case]
    sides = [(variables | {SIDE_VARIABLE: side}, args) for side in ("stock", "glmpatch")]
    with tempfile.TemporaryDirectory() as scratch:
        step.write_planned(model := Path(scratch, "rank"), configs.model_config("rank"))
        reports = list(step.run_sides(model, sides, 2 if together else 1, "bench.ranks_engine"))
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


def main() -> None:
    parser = recording.parser(__doc__)
    parser.add_argument(
        "--together", action="store_true", help="load the step's two sides at once, as bench.step"
    )
    args = parser.parse_args()
    if not (cases := recording.matching(CASES, args.cases)):
        return
    gpu = first_gpu()

    def report(rows: list[recording.Row]) -> None:
        for row in rows:
            recording.show(row | {"case": f"{row['case']} (modelled)"})
        recording.save(args.out, "ranks", gpu.name, [row | {"modelled": True} for row in rows])

    if _STEP in cases:  # First, since its engines need the whole GPU.
        report([_step_row(args.together)])
    if split := [case for case in cases if case in _SPLIT]:
        report(_split_rows(split, gpu.default_cache_format))


if __name__ == "__main__":
    try:
        main()
    except GlmpatchError as problem:
        raise SystemExit(str(problem)) from None
