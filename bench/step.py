"""The engine's own step on `rank`, one TP=8 rank at 78 layers: patched against stock vLLM."""

import statistics
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from bench import engines, rank, recording
from glmpatch import envs
from glmpatch.checkpoint import configs
from glmpatch.host.exits import exit_code_of
from glmpatch.ops import OPS
from glmpatch.tuning.case import first_gpu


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


def least_bytes(case: Case, config: configs.Config, row_bytes: int) -> float:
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


def main() -> int:
    parser = rank.parser(__doc__)
    parser.add_argument(
        "--without", nargs="+", default=[], choices=list(OPS), help="also time with each op off"
    )
    args = parser.parse_args()
    if not (names := recording.matching(CASES, args.cases)):
        return 0
    if args.together and (prefills := [name for name in names if CASES[name].prefill]):
        parser.error(f"--together would split the prompt of {prefills[0]}: choose other --cases")
    gpu, config = first_gpu(), configs.model_config("rank", layers=args.layers)
    variants = {"stock": rank.STOCK, rank.OURS: rank.PATCHED | {envs.DISABLE: ""}}
    variants |= {name: rank.PATCHED | {envs.DISABLE: name} for name in args.without}
    groups = [list(group) for _, group in groupby(names, lambda name: CASES[name].drafts)]
    jobs = [
        engines.Job(variant, point, "bench.step_engine:measure", (group, args.together))
        for group in groups
        for variant, point in variants.items()
    ]
    with closing(engines.run(config, jobs, len(variants) if args.together else 1)) as reports:
        for group in groups:
            found = {variant: next(reports) for variant in variants}
            for name in group:
                row = row_of(name, found, config, gpu.default_cache_format)
                row["together"] = args.together
                recording.record(args.out, rank.results_name("step", args.layers), gpu.name, row)
    return 0


def row_of(
    name: str, found: Mapping[str, engines.Report], config: configs.Config, cache_format: str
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
    sys.exit(exit_code_of(main))
