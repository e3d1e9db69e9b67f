"""Each op with the plan's config against stock vLLM's own layer: cold L2, in a CUDA graph."""

import contextlib
import sys
from typing import Any

from bench import recording
from glmpatch import plan
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.ops import OPS
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.plan.store import plan_paths
from glmpatch.tuning.case import first_gpu
from glmpatch.tuning.trials import open_trials
from glmpatch.tuning.tuner import Job, tune

# Case -> (op, tokens).
CASES = {
    f"{op.name}/{case}": (op.name, int(case.partition("_")[0].removeprefix("t")))
    for op in OPS.values()
    for case in op.benchmarks
}
_ROUNDS = 5


def measure(
    case: str, trial: Any, config: plan.Config, ceilings: tuple[float, float]
) -> recording.Row:
    tokens, variant = CASES[case][1], case.partition("/")[2].partition("_")[2]
    with trial.variant(variant) if variant else contextlib.nullcontext():
        error, stock_error = trial.error(tokens, config), trial.error(tokens, None)
        if not error <= trial.tolerance:
            raise GlmpatchError(f"{case} differs from FP32 by {error:.3g}, so it is not timed.")
        times = [trial.time_us(tokens, side) for side in (None, config) * _ROUNDS]
        least_bytes = trial.least_bytes(tokens)
    row = recording.comparison(case, times[::2], times[1::2])
    return row | {
        "floor_us": round(
            max(least_bytes / ceilings[0], trial.least_flops(tokens) / ceilings[1]), 2
        ),
        "glmpatch_gb_per_s": round(least_bytes / row["glmpatch_us"] / 1e3),
        "copy_gb_per_s": round(ceilings[0] / 1e3),
        "stock_error": round(stock_error, 5),
        "glmpatch_error": round(error, 5),
        "config": config,
    }


def main() -> int:
    args = recording.parser(__doc__).parse_args()
    if not (cases := recording.matching(CASES, args.cases)):
        return 0
    gpu, ops = first_gpu(), list(dict.fromkeys(CASES[case][0] for case in cases))
    entries = tune(Job(gpu.name, GLM_5_2_RANK, gpu.default_cache_format, ops, plan_paths()))
    with open_trials(GLM_5_2_RANK, gpu.default_cache_format, ops, compile_ahead=False) as trials:
        from bench import ceilings  # imports torch, which a mistyped case need not wait for

        measured = ceilings.bytes_per_us(), ceilings.flops_per_us()
        for case in cases:
            op, tokens = CASES[case]
            # Where the plan keeps stock, the likeliest candidate shows how far behind we are.
            planned = entries[op].config_for(tokens)
            configs = [planned] if planned else trials[op].candidates(tokens)
            if not planned:
                print(f"{case:24} the plan keeps stock")
            if configs:
                row = measure(case, trials[op], configs[0], measured) | {"planned": bool(planned)}
                recording.record(args.out, "layers", gpu.name, row)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
