"""The defaults against the node, and a user's limits. test_vllm_accepts has vLLM's verdicts."""

import re

import pytest

from glmpatch.checkpoint import configs, generated
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE
from glmpatch.serving.doctor import check_config
from support.configuring import resolved, value

B200, H100 = ASSUMABLE["b200"], ASSUMABLE["h100"]


@pytest.fixture
def build(tmp_path):
    def build(words="", gpus=(), **changes):
        generated.write_folder(tmp_path, configs.model_config("rank") | changes)
        return resolved(tmp_path, f"-tp 1 {words}", gpus, GLMPATCH_DISABLE="draft_length")

    return build


def test_nothing_yields_on_the_node_that_they_are_for(build):
    assert build(gpus=[B200._replace(free_bytes=B200.total_bytes - 2**30)]).notes == ()


@pytest.mark.parametrize(
    ("words", "gpu", "context"),
    [
        ("--gpu-memory-utilization 0.6", B200, "auto"),
        ("--kv-cache-memory-bytes 10g", B200, "auto"),
        ("--cpu-offload-gb 4", B200, "auto"),
        # Here the workspaces for the checkpoint's whole context would leave no cache.
        ("--no-enable-mtp --gpu-memory-utilization 0.84", H100, r"\d{5}"),
    ],
)
def test_the_context_yields_to_the_memory(build, words, gpu, context):
    command = build(words, [gpu])
    assert re.fullmatch(context, value(command, "--max-model-len"))
    (note,) = command.notes
    assert note.startswith("the default --max-model-len 1000000 becomes ")
    check_config(command, assumed=True)
    assert build(f"{words} --max-model-len 1m", [gpu]).notes == ()


def test_the_share_of_memory_yields_to_what_is_free(build):
    busy = [B200._replace(free_bytes=int(0.9 * B200.total_bytes))]
    assert value(build(gpus=busy), "--gpu-memory-utilization") == "0.88"
    assert build("--gpu-memory-utilization 0.92", busy).notes == ()


def test_nodes_agree_whatever_is_free_on_each(build):
    commands = [
        build(
            "-tp 2 --nnodes 2 --kv-cache-memory-bytes 5g", [B200._replace(free_bytes=free)]
        ).argv()
        for free in (B200.total_bytes, B200.total_bytes // 8)
    ]
    assert commands[0] == commands[1]


def test_a_checkpoint_in_bf16_gets_no_quantisation(build):
    assert "--quantization" not in build(quantization_config=None).argv()


@pytest.mark.parametrize(
    ("words", "changes", "message"),
    [
        ("--max-model-len 256K", {"max_position_embeddings": 202_752}, "262144 .* of 202752"),
        ("--max-num-seqs 512 --max-num-batched-tokens 256", {}, "512 is more than .* 256"),
        (
            "--no-enable-chunked-prefill --max-model-len 9k --max-num-batched-tokens 8k",
            {},
            "9000 cannot be more than --max-num-batched-tokens 8000",
        ),
        ("-q modelopt_fp4", {"quantization_config": {"quant_method": "fp8"}}, "checkpoint in fp8"),
    ],
)
def test_a_users_impossible_value_is_named_with_its_limit(build, words, changes, message):
    with pytest.raises(GlmpatchError, match=message):
        build(words, **changes)


def test_a_longer_context_is_let_through_where_vllm_allows_it(build, monkeypatch):
    assert build("--max-model-len 2m --hf-overrides.max_position_embeddings=2000000").notes == ()
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert value(build("--max-model-len 2m"), "--max-model-len") == "2m"
