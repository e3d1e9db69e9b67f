"""What MTP's drafts cost, and `draft_length` against fixed lengths. All have our kernels."""

import statistics
import sys
from collections.abc import Mapping
from typing import Any

from bench import engines, rank, recording
from bench.scheduler.workloads import ACCEPTANCE
from glmpatch.checkpoint import configs
from glmpatch.host.exits import exit_code_of
from glmpatch.patches.scheduler.lengths import LONGEST
from glmpatch.tuning.case import first_gpu

# By position, the chance that a draft and all before it are accepted.
CHANCES = {
    "published": (*ACCEPTANCE["published"], 0.22, 0.18),  # The last two are extrapolated.
    "agent": tuple(0.88 ** (position + 1) for position in range(LONGEST)),
    "collapsed": (*ACCEPTANCE["collapsed"], 0.0, 0.0),
}
LENGTHS = {f"drafts/{kind}_b{n}": (kind, n) for n in (64, 16, 4, 1) for kind in CHANCES}
COSTS = {f"drafts/cost_b{n}": n for n in (16, 1)}
CASES = {**LENGTHS, **COSTS}
DEFAULT = 3

_LENGTH_VARIANTS: dict[str, dict[str, str]] = {"varied": {}, "fixed": {}}
_COST_VARIANTS = {
    "default": {},
    "without_draft_rows": {"draft_rows": "off"},
    "draft_nvfp4": {"draft_nvfp4": "on"},
    "fp8_head": {},
}


def tokens_a_step(kind: str, length: int) -> float:
    """As expected: counting the accepted ones would add more noise than the lengths differ by."""
    return 1 + sum(CHANCES[kind][:length])


def length_row(name: str, found: Mapping[str, Any]) -> recording.Row:
    """Times are for one token of each request. The baseline is the best fixed length."""
    (kind, requests), varied = LENGTHS[name], found["varied"]
    steps = dict(varied["pinned"][requests])
    default = found["fixed"]["pinned"][requests][DEFAULT]
    steps[DEFAULT] = min(steps[DEFAULT], default, key=statistics.median)
    fixed = {n: [us / tokens_a_step(kind, n) for us in samples] for n, samples in steps.items()}
    best = min(fixed, key=lambda length: statistics.median(fixed[length]))
    step_us, chosen = varied["steered"][name]
    ours = step_us / statistics.mean(tokens_a_step(kind, length) for length in chosen)
    return recording.comparison(name, fixed[best], [ours]) | {
        "rival": f"{best} drafts",
        "fixed_us": {n: round(statistics.median(samples), 2) for n, samples in fixed.items()},
        "usual_us": round(statistics.median(default) / tokens_a_step(kind, DEFAULT), 2),
        "steps_by_length": {length: chosen.count(length) for length in sorted(set(chosen))},
        "start_up": {variant: report["start_up"] for variant, report in found.items()},
    }


def cost_row(name: str, found: Mapping[str, Any]) -> recording.Row:
    times = {variant: report[name] for variant, report in found.items()}
    return recording.comparison(name, times["without_draft_rows"], times["default"]) | {
        "rival": "without_draft_rows",
        "sides_us": {variant: round(statistics.median(us), 2) for variant, us in times.items()},
    }


def main() -> int:
    args = recording.parser(__doc__).parse_args()
    chosen = recording.matching(CASES, args.cases)
    # The draft layer is the same at any depth, and four shallow models fit a GPU.
    for cases, size, variants, at_once, function, row_of in (
        (LENGTHS, "rank", _LENGTH_VARIANTS, 1, "measure_lengths", length_row),
        (COSTS, "mini-rank", _COST_VARIANTS, len(_COST_VARIANTS), "measure_costs", cost_row),
    ):
        if names := [name for name in chosen if name in cases]:
            gpu, function = first_gpu(), f"bench.drafts_engine:{function}"
            jobs = [
                engines.Job(variant, rank.PATCHED | point, function, (variant, names))
                for variant, point in variants.items()
            ]
            reports = engines.run(configs.model_config(size), jobs, at_once)
            found = dict(zip(variants, reports, strict=True))
            for name in names:
                recording.record(args.out, "drafts", gpu.name, row_of(name, found))
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
