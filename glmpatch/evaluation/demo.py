"""`glmpatch demo`: patched against stock on a synthetic checkpoint, or what a CPU can show."""

import argparse
import contextlib
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from glmpatch.checkpoint import files
from glmpatch.checkpoint.synth import is_synthetic, write_checkpoint
from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.client import Client
from glmpatch.host.gpus import gpu_count, visible_gpus
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.at_work import at_work
from glmpatch.serving.config import resolve
from glmpatch.serving.planning import plan_for_command
from glmpatch.serving.process import (
    RunningServer,
    launcher_command,
    launcher_environment,
    running_server,
)
from glmpatch.serving.supervisor import exit_on_signals

_SIDES = {"stock": {"GLMPATCH": "off"}, "patched": {"GLMPATCH": "on"}}
_BATCHES = (1, 4)
# Beyond the 2,048 keys that attention selects, so that the selection matters.
_PROMPT_TOKENS = 3000
_NEW_TOKENS = 128
_REPEATS = 3
_GRAPHS = {
    "decode_cudagraph_capture_request_sizes": _BATCHES,
    "prefill_cudagraph_capture_token_sizes": [64],
}
# Small enough that both servers start quickly, side by side on one GPU.
_SERVER_ARGUMENTS = (
    "--tensor-parallel-size=1",
    "--max-model-len=4096",
    "--max-num-batched-tokens=2048",
    f"--max-num-seqs={max(_BATCHES)}",
    "--gpu-memory-utilization=0.3",
    "--kv-cache-memory-bytes=1000000000",
    f"--compilation-config={json.dumps(_GRAPHS)}",
    # The draft's BF16 experts would otherwise need FlashInfer's prebuilt binaries.
    "--speculative-config.moe_backend=triton",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, metavar="DIR", help="use this checkpoint")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the servers' logs here")
    parser.add_argument("vllm_args", nargs="*", metavar="-- ARGS", help="for both servers")


def run(args: argparse.Namespace) -> int:
    exit_on_signals()
    has_gpu = gpu_count() > 0
    if not has_gpu:
        print("No GPU was found, so nothing is served or timed. This is what runs on a CPU.")
    with tempfile.TemporaryDirectory(prefix="glmpatch-demo-") as scratch:
        model = args.model.absolute() if args.model else _synthesise(Path(scratch), has_gpu)
        if has_gpu:
            return _on_gpu(model, args.vllm_args, args.out or Path(scratch))
        return _on_cpu(model, args.vllm_args)


def _heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def _synthesise(scratch: Path, has_gpu: bool) -> Path:
    size = "mini-rank" if has_gpu else "tiny"
    _heading(f"A synthetic checkpoint: {size}")
    write_checkpoint(folder := scratch / size, size)
    print(f"Wrote {sum(path.stat().st_size for path in folder.iterdir()) / 2**20:,.0f} MiB.")
    return folder


def _on_cpu(model: Path, vllm_args: list[str]) -> int:
    _heading("The command that the launcher would run")
    dry_run = subprocess.run(
        launcher_command(vllm_args),
        env=launcher_environment(str(model), 8000) | {"DRY_RUN": "1"},
        stdout=subprocess.PIPE,
    )
    if dry_run.returncode:
        return dry_run.returncode
    print(shlex.join(json.loads(dry_run.stdout)))
    _heading("The patches")
    failed = subprocess.call([sys.executable, "-P", "-m", "glmpatch", "status"])
    _heading("The kernels in Triton's interpreter, against their FP32 references")
    return subprocess.call([sys.executable, "-P", "-m", "glmpatch_kernels.selfcheck"]) or failed


def _on_gpu(model: Path, vllm_args: list[str], logs: Path) -> int:
    vocabulary = files.read_json(model / files.CONFIG)["vocab_size"]
    args = [*_SERVER_ARGUMENTS, *vllm_args]
    # Now, because kernels timed while the stock server starts would give a false plan.
    plan_for_command(resolve(ServeArgs.parse(args, model=model), visible_gpus()))
    with contextlib.ExitStack() as stack:
        _heading(f"Starting a stock and a patched server; their logs are in {logs}")
        servers = _start_both(stack, model, args, logs)
        clients = {
            side: Client(server.url, os.environ.get("VLLM_API_KEY"))
            for side, server in servers.items()
        }
        _heading("A chat request" + (" (random weights give noise)" if is_synthetic(model) else ""))
        for side, client in clients.items():
            print(f"{side:8}{_chat(client)}")
        _heading("The same greedy requests to both")
        print(agreement(clients["stock"], clients["patched"], vocabulary))
        _heading(f"Decoding after {_PROMPT_TOKENS:,} tokens of context, one server at a time")
        print("\n".join(speed_table(clients["stock"], clients["patched"], vocabulary)))
        if is_synthetic(model):
            print("With few layers the host bounds a step, which hides much of a kernel's gain.")
        _heading("What the patched server ran")
        found = at_work(servers["patched"].receipts())
        print("\n".join(dict.fromkeys([found.summary(), *found.lines()])))
        if not found.patches:
            print("So this compared stock vLLM with itself, and any speed-up above is noise.")
    return 0


def _start_both(
    stack: contextlib.ExitStack, model: Path, args: list[str], logs: Path
) -> dict[str, RunningServer]:
    """If one start fails or is interrupted, the other is given up at once."""
    cancel = threading.Event()

    def start(side: str) -> RunningServer:
        log = logs / f"{side}.log"
        launch = running_server(
            str(model), args=args, env=_SIDES[side], log_path=log, cancel=cancel
        )
        return stack.enter_context(launch)

    with ThreadPoolExecutor() as pool:
        starts = {pool.submit(start, side): side for side in _SIDES}
        try:
            for done in as_completed(starts):
                if error := done.exception():
                    raise GlmpatchError(f"{starts[done]}: {error}") from error
                print(f"{starts[done]} is ready at {done.result().url}", flush=True)
        finally:
            cancel.set()
    return {side: future.result() for future, side in starts.items()}


def _chat(client: Client) -> str:
    messages = [{"role": "user", "content": "Say hello."}]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0}
    message = client.json("/v1/chat/completions", body)["choices"][0]["message"]
    return printable(message.get("content") or message.get("reasoning") or "")


def _complete(
    client: Client, vocabulary: int, batch: int, new_tokens: int, **options: Any
) -> list[dict[str, Any]]:
    # The special tokens are the last of the vocabulary.
    prompts = [
        random.Random(seed).choices(range(vocabulary // 2), k=_PROMPT_TOKENS)
        for seed in range(batch)
    ]
    body = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    choices = client.json("/v1/completions", body | options)["choices"]
    return sorted(choices, key=lambda choice: choice["index"])


def agreement(stock: Client, patched: Client, vocabulary: int) -> str:
    """Compares each pair of answers up to its first different token."""
    options = {"logprobs": 1, "return_tokens_as_token_ids": True}
    answers = [_complete(c, vocabulary, max(_BATCHES), 16, **options) for c in (stock, patched)]
    gaps, parted = [], 0
    for pair in zip(*answers, strict=True):
        one, other = (choice["logprobs"] for choice in pair)
        for step, token in enumerate(one["tokens"]):
            if token != other["tokens"][step]:
                parted += 1
                break
            gaps.append(abs(one["token_logprobs"][step] - other["token_logprobs"][step]))
    if not gaps:
        raise GlmpatchError("the patched server's answers have nothing in common with stock's")
    return (
        f"{len(answers[0]) - parted} of {len(answers[0])} answers are identical. Over the "
        f"{len(gaps)} tokens before any difference, log-probabilities differ by "
        f"{statistics.mean(gaps):.4f} on average and {max(gaps):.4f} at most.\n"
        "Near ties part greedy answers even between two stock runs: verify_serving.py is the test."
    )


def speed_table(stock: Client, patched: Client, vocabulary: int) -> list[str]:
    def seconds(client: Client, batch: int, new_tokens: int) -> float:
        start = time.perf_counter()
        _complete(client, vocabulary, batch, new_tokens)
        return time.perf_counter() - start

    def ms_per_token(client: Client, batch: int) -> float:
        # The prompts are in the prefix cache, and the difference leaves out the rest of prefill.
        longer, shorter = seconds(client, batch, _NEW_TOKENS + 1), seconds(client, batch, 1)
        return 1000 * (longer - shorter) / _NEW_TOKENS

    lines = ["requests  stock ms/token  patched ms/token  speed-up"]
    for batch in _BATCHES:
        # The sides alternate, and the first round only warms up.
        rounds = [[ms_per_token(c, batch) for c in (stock, patched)] for _ in range(_REPEATS + 1)]
        before, after = map(statistics.median, zip(*rounds[1:], strict=True))
        lines.append(f"{batch:8}  {before:14.2f}  {after:16.2f}  {before / after:7.2f}x")
    return lines
