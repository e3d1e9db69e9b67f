"""What a quick gate needs: stock's answers on one rank, and the patched server's replays."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder
from glmpatch.evaluation.gate.steps import second_configuration
from glmpatch.evaluation.target import STOCK
from glmpatch.serving.process import running_server
from support import gpu_serving

ARGS = [
    "--max-num-seqs=4",
    "--max-num-batched-tokens=2048",
    "--gpu-memory-utilization=0.05",
    "--kv-cache-memory-bytes=200000000",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    '--speculative-config={"method": "mtp", "moe_backend": "triton"}',
    "--spec-tokens=3",
]
STOCK_ARGS = [*ARGS, "--tensor-parallel-size=1", "--max-model-len=8192", "--enforce-eager"]


def recorded(server, name, prompts):
    recording = recorder.record_prompts(Client(server.url, timeout_s=120), name, prompts)
    recording.save(server.log_path.with_name(f"{name}.json"))
    gpu_serving.say(f"{name} is recorded")
    return recording


def stock_reference(folder, out, prompts):
    """Calibrated by a second server: with so few prompts, a second pass may have the same bits."""

    def record(name, args):
        options = {"log_path": out / f"{name}.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
        with running_server(str(folder), args=[*STOCK_ARGS, *args], env=STOCK, **options) as server:
            return recorded(server, name, prompts)

    with ThreadPoolExecutor(2) as pool:
        stock, second = pool.map(record, ("stock", "second"), ([], second_configuration()))
    return stock.calibrated_by(second)


def replays(server):
    """Of prompts ("replay") and of each part of a decode step, on the rank with the fewest."""
    time.sleep(1.5)  # A receipt may be a second old.
    workers = [each["patches"] for each in server.receipts() if each["role"] == "worker"]
    counts = (each["prompt_graph"]["launches"] | each["step_graph"]["launches"] for each in workers)
    return min(map(Counter, counts), key=Counter.total)
