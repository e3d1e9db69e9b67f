"""The engine's own step on `rank`, one TP=8 rank at 78 layers: patched against stock vLLM.

Each side is a process of its own. They take the GPU in turn, since each fills most of it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, cast

from bench import recording
from glmpatch.checkpoint import configs, generated
from glmpatch.errors import GlmpatchError
from glmpatch.ops import OPS
from glmpatch.ops.setup import Setup
from glmpatch.tuning.case import first_gpu
from glmpatch.tuning.startup import plan_for


@dataclass(frozen=True)
class Case:
    requests: int
    context: int = 4096
    drafts: int = 0
    prefill: bool = False


# Larger batches come first: a smaller one keeps some of their requests, and needs no new prefill.
CASES = {
    "step/b32": Case(32),
    "step/b6": Case(6),
    "step/b1": Case(1),
    "step/b1_ctx64k": Case(1, 65536),
    "step/prefill8192": Case(1, 8192, prefill=True),
    "step/mtp3_b16": Case(16, drafts=3),
    "step/mtp3_b4": Case(4, drafts=3),
    "step/mtp3_b1": Case(1, drafts=3),
    "step/mtp5_b16": Case(16, drafts=5),
    "step/mtp5_b1": Case(1, drafts=5),
}


def least_bytes(case: Case, config: dict[str, Any], row_bytes: int) -> float:
    """What a decode step must read: dense weights, distinct experts (routed evenly), and keys."""
    c, hidden, heads = config, config["hidden_size"], config["num_attention_heads"]
    layers, dense = c["num_hidden_layers"], c["first_k_dense_replace"]
    indexers, experts = c["indexer_types"].count("full"), c["n_routed_experts"]
    attention = hidden * (c["q_lora_rank"] + c["kv_lora_rank"] + c["qk_rope_head_dim"]) + heads * (
        c["q_lora_rank"] * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
        + c["kv_lora_rank"] * (c["qk_nope_head_dim"] + c["v_head_dim"])
        + c["v_head_dim"] * hidden
    )
    index_query = c["index_n_heads"] * c["index_head_dim"] * c["q_lora_rank"]
    indexer = index_query + hidden * (c["index_head_dim"] + c["index_n_heads"])
    expert = 3 * hidden * c["moe_intermediate_size"]
    bf16 = layers * attention + indexers * indexer + hidden * c["vocab_size"]
    bf16 += dense * 3 * hidden * c["intermediate_size"] + (layers - dense) * (
        expert + experts * hidden
    )
    distinct = experts * (1 - (1 - c["num_experts_per_tok"] / experts) ** case.requests)
    keys = layers * c["index_topk"] * row_bytes + indexers * case.context * (
        c["index_head_dim"] + 4
    )
    return 2 * bf16 + (layers - dense) * distinct * expert * 9 / 16 + case.requests * keys


def run_sides(
    model: Path,
    sides: Sequence[tuple[dict[str, str], list[str]]],
    at_once: int = 1,
    module: str = "bench.step_engine",
) -> Generator[dict[str, Any], None, None]:
    """Yield the report of each (environment, arguments). `at_once` load together, and are timed
    one after the other. The next process imports meanwhile."""
    children: list[subprocess.Popen[bytes]] = []
    reports = [model.parent / f"{index}.json" for index in range(len(sides))]

    def start_first(count: int) -> None:
        for index in range(len(children), min(count, len(sides))):
            environment, args = sides[index]
            command = [sys.executable, "-m", module, str(model), str(reports[index])]
            children.append(
                subprocess.Popen(
                    [*command, *args],
                    env=os.environ | environment,
                    stdin=subprocess.PIPE,
                    stdout=sys.stderr,
                    bufsize=0,
                )
            )

    def advance(indices: Sequence[int], done: Callable[[int], bool]) -> None:
        for index in indices:
            with suppress(BrokenPipeError):  # Its exit code tells.
                cast(IO[bytes], children[index].stdin).write(b"go\n")
        while not all(map(done, indices)):
            for index in indices:
                if children[index].poll():
                    raise GlmpatchError(
                        f"The engine with {sides[index][0]} failed; its log is above."
                    )
            time.sleep(0.1)

    try:
        for first in range(0, len(sides), at_once):
            group = range(first, first + at_once)
            start_first(group.stop + 1)
            advance(group, lambda index: loaded_marker(reports[index]).exists())
            for index in group:
                advance([index], lambda index: children[index].poll() == 0)
                yield json.loads(reports[index].read_bytes())
    finally:
        for child in children:
            child.kill()
            child.wait()


def loaded_marker(report: Path) -> Path:
    return report.with_suffix(".loaded")


def write_planned(model: Path, config: dict[str, Any]) -> None:
    """Write the model's folder, and name its plan to the sides."""
    generated.write_folder(model, config)
    if (plan := plan_for(Setup(config, 1))) is None:
        raise GlmpatchError("There is no plan for this GPU, so the patched side would be stock.")
    os.environ["GLMPATCH_PLAN"] = str(plan)


def main() -> None:
    parser = recording.parser(__doc__)
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=list(OPS),
        help="also time with each of these off",
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help="load all sides at once, with small caches and chunks: the GPU must hold them",
    )
    args = parser.parse_args()
    if not (names := recording.matching(CASES, args.cases)):
        return
    if args.together and (prefills := [name for name in names if CASES[name].prefill]):
        parser.error(f"--together would split the prompt of {prefills[0]}: choose other --cases")
    gpu, config = first_gpu(), configs.model_config("rank")
    variants = {
        "stock": {"GLMPATCH": "off"},
        "glmpatch": {"GLMPATCH": "on", "GLMPATCH_DISABLE": ""},
    }
    variants |= {name: {"GLMPATCH": "on", "GLMPATCH_DISABLE": name} for name in args.without}
    groups = [list(group) for _, group in groupby(names, lambda name: CASES[name].drafts)]
    with tempfile.TemporaryDirectory() as scratch:
        write_planned(model := Path(scratch, "rank"), config)
        flags = ["--together"] * args.together
        sides = [(env, [*flags, *group]) for group in groups for env in variants.values()]
        reports = run_sides(model, sides, at_once=len(variants) if args.together else 1)
        for group in groups:
            found = {variant: next(reports) for variant in variants}
            rows = [_row(name, found, config, gpu.default_cache_format) for name in group]
            for row in rows:
                row["together"] = args.together
                recording.show(row)
            recording.save(args.out, "step", gpu.name, rows)
        reports.close()


def _row(
    name: str, found: dict[str, Any], config: dict[str, Any], cache_format: str
) -> recording.Row:
    case, stock, ours = CASES[name], found["stock"], found["glmpatch"]
    row = recording.comparison(name, stock["samples_us"][name], ours["samples_us"][name])
    if not (case.drafts or case.prefill):
        row_bytes = 656 if cache_format == "fp8_ds_mla" else 576
        row["floor_us"] = round(least_bytes(case, config, row_bytes) / stock["bytes_per_us"], 1)
    row |= {"stock_kv_tokens": stock["kv_tokens"], "glmpatch_kv_tokens": ours["kv_tokens"]}
    row["patches"] = ours["patches"]
    for patch in sorted(found.keys() & OPS.keys()):
        row[f"without_{patch}_us"] = round(statistics.median(found[patch]["samples_us"][name]), 2)
    return row


if __name__ == "__main__":
    try:
        main()
    except GlmpatchError as problem:
        raise SystemExit(str(problem)) from None
