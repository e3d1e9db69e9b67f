"""Stand-ins for the other public checkpoints serve, patched, with stock's answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.gpus import is_blackwell
from glmpatch.serving.process import running_server
from support import gpu_serving

pytestmark = pytest.mark.gpu

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 8, 16, 32],
    "prefill_cudagraph_capture_token_sizes": [32],
}
ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=4096",
    "--max-num-seqs=32",
    "--gpu-memory-utilization=0.15",
    "--kv-cache-memory-bytes=600000000",
    f"--compilation-config={json.dumps(GRAPHS)}",
]
BF16_DRAFT = ["--speculative-config.moe_backend=triton"]
BF16_EXPERTS = ["--worker-extension-cls=support.triton_for_bf16_experts.Extension"]


def record(folder, out, name, env, args):
    options = {"log_path": out / f"{name}.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
    with running_server(str(folder), args=[*ARGS, *args], env=env, **options) as server:
        client = Client(server.url, timeout_s=120)
        recording = recorder.record(client, name)
        if env is STOCK:
            recording = recorder.with_repeat(client, recording)
        return recording, server.receipts()


@pytest.mark.parametrize(
    ("layout", "args", "enable"),
    [
        ("lukealonso", [], ""),  # the draft's experts are NVFP4
        ("mapika", [], ""),  # NVFP4 shared experts and dense layers, and no draft
        ("lorbus", BF16_DRAFT + BF16_EXPERTS, ""),  # some of the target's experts are BF16
        ("nvidia", BF16_DRAFT, "draft_nvfp4"),
    ],
)
def test_the_gate_passes(layout, args, enable, tmp_path, tmp_path_factory):
    write_checkpoint(tmp_path, "mini-rank", layout=layout)
    out = gpu_serving.output_folder(tmp_path_factory, f"layout-{layout}")
    sides = {"stock": STOCK, "patched": {"GLMPATCH": "on", "GLMPATCH_ENABLE": enable}}
    with ThreadPoolExecutor(len(sides)) as pool:
        runs = [pool.submit(record, tmp_path, out, *side, args) for side in sides.items()]
    (reference, _), (candidate, receipts) = (run.result() for run in runs)
    verdict = judge(reference, candidate)
    gpu_serving.say(verdict)
    assert verdict.passed, str(verdict)
    if not is_blackwell():  # There, the plan may rightly keep stock's kernels.
        for entry in gpu_serving.kernel_entries(receipts).values():
            assert entry["launches"] and not entry["declined"]
        if enable:
            (worker,) = (receipt for receipt in receipts if receipt["role"] == "worker")
            assert worker["patches"][enable]["notes"] == {"quantised_blocks": 1}
