"""The launcher's commands and hooks against real vLLM, posing as a node of eight B200s."""

import json
import sys

import pytest

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.evaluation import demo
from glmpatch.patching.builtin import RECEIPTS_VARIABLE
from glmpatch.patching.receipt_files import read_receipts, writer_of
from support.launching import ROOT, launch, printed_json, run

COMMANDS = {
    "defaults": [],
    "recipe": [
        *("--moe-runner-backend", "flashinfer_cutlass", "--enable-mtp", "--spec-tokens=5"),
        *("--max_num_batched_tokens", "16k", "--disable-prefix-caching", "-tp", "4"),
    ],
    "demo": demo._SERVER_ARGUMENTS,
}
DEFAULTS = {
    "address": ["0.0.0.0", 8123],
    "name": "glm-5.2-nvfp4",
    "tp": 8,
    "quantization": "modelopt_fp4",
    "kv": "fp8",
    "context": 1_000_000,
    "remote_code": True,
    "chunked": True,
    "chunk": 8192,
    "memory": 0.92,
    "async": True,
    "prefix_caching": True,
    "drafts": ["mtp", 3],
    "draft_moe": None,
    "moe": "auto",
    "graphs": [1, 2, 3],
    "parsers": True,
}


@pytest.fixture(scope="module")
def receipts_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("receipts")


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, receipts_folder):
    model = tmp_path_factory.mktemp("a model")
    write_checkpoint(model, "rank")
    commands = {
        name: printed_json(launch(*args, DRY_RUN=1, PORT=8123, MODEL_PATH=model))
        for name, args in COMMANDS.items()
    }
    argv = [sys.executable, "-m", "support.vllm_on_b200", json.dumps(commands)]
    return printed_json(run(argv, **{RECEIPTS_VARIABLE: receipts_folder}))


def test_the_defaults(vllm):
    assert vllm["configs"]["defaults"] == DEFAULTS


def test_a_circulating_recipe(vllm):
    assert vllm["configs"]["recipe"] == DEFAULTS | {
        "moe": "flashinfer_cutlass",
        "drafts": ["mtp", 5],
        "chunk": 16000,
        "prefix_caching": False,
        "tp": 4,
    }


def test_the_demo(vllm):
    assert vllm["configs"]["demo"] == DEFAULTS | {
        "tp": 1,
        "context": 4096,
        "chunk": 2048,
        "memory": 0.3,
        "draft_moe": "triton",
        "graphs": [1, 4],
    }


def test_the_table_of_flags_is_vllms(vllm, tmp_path):
    fresh = tmp_path / "vllm_flags.txt"
    fresh.write_text("\n".join([*vllm["flags"], ""]))
    ours = ROOT / "glmpatch/serving/vllm_flags.txt"
    assert ours.read_text() == fresh.read_text(), f"copy {fresh} to {ours}"


def test_the_hooks_reach_the_real_classes(vllm, receipts_folder):
    assert "not imported" not in vllm["targets"]
    assert vllm["loader"] == "glmpatch.checkpoint.loader"
    assert vllm["warm_up"] == "times"
    assert vllm["engine_wrapped"]
    assert [writer_of(receipt) for receipt in read_receipts([receipts_folder])] == ["rank 5"]
