"""From the launcher's start to its ready line, on `rank` with a plan: patched against stock."""

import argparse
import site
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench import rank, recording, servers
from glmpatch import envs
from glmpatch.checkpoint import configs
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.client import Client
from glmpatch.host.exits import exit_code_of
from glmpatch.host.files import make_writable
from glmpatch.host.gpus import is_blackwell
from glmpatch.patches.start_check import START_CHECK
from glmpatch.serving.at_work import at_work
from glmpatch.serving.memory import token_bytes
from glmpatch.serving.process import RunningServer, running_server
from glmpatch.serving.supervisor import exit_on_signals
from glmpatch.tuning.case import first_gpu

COLD, WARM = "start/cold", "start/warm"
# Ours goes first, so that what a warm start still reads or compiles counts against it.
_VARIANTS = {rank.OURS: rank.PATCHED, "stock": rank.STOCK}
_CONTEXT_TOGETHER = 16_384
# A B200's defaults have these graphs, and room for every draft length. So does a Hopper with these.
ARGUMENTS = {
    "tensor_parallel_size": 1,
    "distributed_executor_backend": "mp",
    "worker_cls": "bench.worker.BenchmarkWorker",
    "max_num_seqs": 128,
    "max_model_len": 131_072,
    "compilation_config": {
        "max_prefill_cudagraph_capture_tokens": 8192,
        "max_decode_cudagraph_capture_requests": 128,
    },
}


def measure(case: str, args: argparse.Namespace, caches: Path) -> recording.Row:
    config = configs.model_config("rank", layers=args.layers)
    options: dict[str, Any] = dict(ARGUMENTS)
    if not is_blackwell():
        options["speculative_config"] = {"moe_backend": "triton"}
    if together := args.together and case == COLD:
        small = (_CONTEXT_TOGETHER + 1024) * token_bytes(config)
        options |= {"kv_cache_memory_bytes": small, "gpu_memory_utilization": 0.05}
        options["max_model_len"] = _CONTEXT_TOGETHER
    words, plan = sweep.arguments(rank.as_flags(options)), rank.tuned_plan(config)

    def start(name: str) -> dict[str, Any]:
        home = make_writable(caches / name).absolute()
        env = rank.environment(_VARIANTS[name]) | {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
            "VLLM_SERVER_DEV_MODE": "1",
            envs.PLAN: str(plan),
            **({envs.DOCTOR: "off"} if together else {}),  # It would find the GPU full.
        }
        log = make_writable(args.logs) / f"{case.replace('/', '-')}-{name}.log"
        launch = running_server(str(model), args=words, env=env, log_path=log)
        costs = _costs(stack.enter_context(launch))
        servers.say(f"{case}, {name}: {costs}")
        return costs

    found: dict[str, dict[str, Any]] = {}
    for names in [list(_VARIANTS)] if together else [[name] for name in _VARIANTS]:
        with rank.model_folder(config) as model, ExitStack() as stack, ThreadPoolExecutor() as pool:
            found |= zip(names, pool.map(start, names), strict=True)
    ours, stock = ([1e6 * sum(each["phases_s"].values())] for each in found.values())
    return recording.comparison(case, stock, ours) | {"together": together, "start_up": found}


def _costs(server: RunningServer) -> dict[str, Any]:
    client, receipts = Client(server.url), server.receipts()
    worker = next(each for each in receipts if each["role"] == "worker")
    return servers.call_worker(client, "start_up_costs") | {
        "phases_s": {phase: round(seconds, 1) for phase, seconds in server.phases.items()},
        "kv_tokens": servers.call_worker(client, "kv_tokens"),
        "patches": at_work(receipts).patches,
        "checks": worker["patches"][START_CHECK.name]["notes"],
    }


def main() -> int:
    parser = rank.parser(__doc__)
    parser.add_argument("--logs", type=Path, default=Path("runs", "bench"), metavar="DIR")
    parser.add_argument("--caches", type=Path, metavar="DIR", help="keep the compile caches here")
    args = parser.parse_args()
    if not (chosen := recording.matching([COLD, WARM], args.cases)):
        return 0
    gpu, name = first_gpu().name, rank.results_name("start", args.layers)
    make_writable(args.out)
    exit_on_signals()
    with tempfile.TemporaryDirectory() as scratch:
        caches = args.caches or Path(scratch)
        is_empty = not any(caches.glob("*/*"))
        if COLD in chosen and not is_empty:
            parser.error(f"{COLD} needs empty caches, and {caches} is filled")
        for case in [COLD] * is_empty + [WARM] * (WARM in chosen):
            row = measure(case, args, caches)
            if case in chosen:
                recording.record(args.out, name, gpu, row)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
