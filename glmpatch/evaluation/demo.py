"""`glmpatch demo`: patched against stock on a synthetic checkpoint, or what a CPU can show."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.envs import PATCHING
from glmpatch.evaluation.benchmark import command as benchmark
from glmpatch.evaluation.gate.steps import Verification, reference_env
from glmpatch.evaluation.target import Target, key_of_launches
from glmpatch.host.files import make_writable
from glmpatch.host.gpus import gpu_count
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from glmpatch.serving.supervisor import exit_on_signals

_WORKLOADS = ("single", "c4")
_GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4],
    "prefill_cudagraph_capture_token_sizes": [64],
}
# Small enough that both servers start quickly, side by side on one GPU.
_SERVER_ARGUMENTS = (
    "--tensor-parallel-size=1",
    "--max-model-len=4096",
    "--max-num-batched-tokens=2048",
    "--max-num-seqs=4",
    "--gpu-memory-utilization=0.3",
    "--kv-cache-memory-bytes=1000000000",
    f"--compilation-config={json.dumps(_GRAPHS)}",
    # The draft's BF16 experts would otherwise need FlashInfer's prebuilt binaries.
    "--speculative-config.moe_backend=triton",
)
_SELF_CHECK = ("-m", "glmpatch_kernels.selfcheck")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, metavar="DIR", help="use this checkpoint")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the logs and results here")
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
    print(shlex.join(resolve(ServeArgs.parse(["--port=8000", *vllm_args], model=model)).argv()))
    _heading("The patches")
    failed = subprocess.call([sys.executable, "-P", "-m", "glmpatch", "status"])
    _heading("The kernels in Triton's interpreter, against their FP32 references")
    return subprocess.call([sys.executable, "-P", *_SELF_CHECK]) or failed


def _on_gpu(model: Path, vllm_args: list[str], out: Path) -> int:
    args = [*_SERVER_ARGUMENTS, *vllm_args]
    key = key_of_launches(args)
    target = Target(make_writable(out), str(model), api_key=key, vllm_args=args)
    _heading("Two servers")
    # Ours first, since kernels that are tuned while another server starts give a false plan.
    with (
        target.serve("patched", {PATCHING: "on"}) as patched,
        target.serve("stock", reference_env(target)) as stock,
    ):
        _heading("The gate, as `glmpatch verify` runs it")
        steps = Verification(out)
        steps.gate(patched, steps.record(stock, (), repeat=True), exact=False)
        steps.finish()
        _heading("The benchmark, as `glmpatch bench --quick` runs it")
        if patched.synthetic:
            print("With few layers the host bounds a step, which hides much of a kernel's gain.")
        urls = ["--url", patched.client.url, "--baseline", stock.client.url]
        keys = [f"--api-key={key}", f"--baseline-api-key={key}"] if key else []
        results = ["--out", tempfile.mkdtemp(prefix="benchmark-", dir=out)]  # never to be resumed
        return benchmark.main([*urls, *keys, *results, "--quick", "--workloads", *_WORKLOADS])
