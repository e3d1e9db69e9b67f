"""What MTP's drafts cost, and `draft_length` against fixed lengths. All sides have our kernels."""

import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import recording
from bench.scheduler.workloads import ACCEPTANCE
from bench.step import run_sides, write_planned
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
USUAL = 3

_Sides = Mapping[str, dict[str, str]]
_LENGTH_SIDES: _Sides = {"varied": {}, "fixed": {}}
_COST_SIDES: _Sides = {
    "default": {},
    "without_draft_rows": {"GLMPATCH_DISABLE": "draft_rows"},
    "draft_nvfp4": {"GLMPATCH_ENABLE": "draft_nvfp4"},
    "fp8_head": {},
}


def tokens_a_step(kind: str, length: int) -> float:
    """As expected: counting the accepted ones would add more noise than the lengths differ by."""
    return 1 + sum(CHANCES[kind][:length])


def length_row(name: str, found: Mapping[str, Any]) -> recording.Row:
    """Times are for one token of each request. The rival is the best fixed length."""
    (kind, requests), varied = LENGTHS[name], found["varied"]
    steps = {int(length): us for length, us in varied["pinned"][str(requests)].items()}
    usual = found["fixed"]["pinned"][str(requests)][str(USUAL)]
    steps[USUAL] = min(steps[USUAL], usual, key=statistics.median)
    fixed = {n: [us / tokens_a_step(kind, n) for us in samples] for n, samples in steps.items()}
    best = min(fixed, key=lambda length: statistics.median(fixed[length]))
    step_us, chosen = varied["steered"][name]
    ours = step_us / statistics.mean(tokens_a_step(kind, length) for length in chosen)
    return recording.comparison(name, fixed[best], [ours]) | {
        "rival": f"{best} drafts",
        "fixed_us": {n: round(statistics.median(samples), 2) for n, samples in fixed.items()},
        "usual_us": round(statistics.median(usual) / tokens_a_step(kind, USUAL), 2),
        "steps_by_length": {length: chosen.count(length) for length in sorted(set(chosen))},
        "start_up": {side: report["start_up"] for side, report in found.items()},
    }


def cost_row(name: str, found: Mapping[str, Any]) -> recording.Row:
    times = {side: report[name] for side, report in found.items()}
    return recording.comparison(name, times["without_draft_rows"], times["default"]) | {
        "rival": "without_draft_rows",
        "sides_us": {side: round(statistics.median(us), 2) for side, us in times.items()},
    }


def _reports(size: str, sides: _Sides, names: Sequence[str], at_once: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        write_planned(model := Path(scratch, size), configs.model_config(size))
        common = {"GLMPATCH": "on", "BENCH_GPU_IS_FREE": scratch}
        commands = [(common | environment, [side, *names]) for side, environment in sides.items()]
        reports = run_sides(model, commands, at_once, "bench.drafts_engine")
        return dict(zip(sides, reports, strict=True))


def main() -> int:
    args = recording.parser(__doc__).parse_args()
    chosen = recording.matching(CASES, args.cases)
    # The draft layer is the same at any depth, and four shallow models fit a GPU.
    for cases, size, sides, at_once, row_of in (
        (LENGTHS, "rank", _LENGTH_SIDES, 1, length_row),
        (COSTS, "mini-rank", _COST_SIDES, len(_COST_SIDES), cost_row),
    ):
        if names := [name for name in chosen if name in cases]:
            gpu, found = first_gpu(), _reports(size, sides, names, at_once)
            rows = [row_of(name, found) for name in names]
            for row in rows:
                recording.show(row)
            recording.save(args.out, "drafts", gpu.name, rows)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
