"""The launcher's commands and hooks against real vLLM, posing as a node of eight B200s."""

import contextlib
import json
import sys

import pytest

from bench import rank, serve, servers
from glmpatch.checkpoint import configs, generated
from glmpatch.envs import RECEIPTS
from glmpatch.evaluation import demo
from glmpatch.evaluation.benchmark import stock, sweep
from glmpatch.evaluation.gate import steps
from glmpatch.evaluation.target import Target
from glmpatch.host.gpus import ASSUMABLE
from glmpatch.patching.features import Feature, Features
from glmpatch.patching.receipt_reports import writer_of
from glmpatch.serving.flags import parse_flags
from glmpatch.serving.registry import registered
from support.configuring import resolved
from support.launching import ROOT, printed_json, run

COMMANDS = {
    "defaults": [],
    "recipe": [
        *("--moe-runner-backend", "flashinfer_cutlass", "--enable-mtp", "--spec-tokens=5"),
        *("--max_num_batched_tokens", "16k", "--disable-prefix-caching", "-tp", "4"),
    ],
    "published": sweep.arguments(stock.PUBLISHED),
    "demo": demo._SERVER_ARGUMENTS,
    "bench": sweep.arguments(servers.server_flags(rank.CONFIG, **serve.GRAPHS)),
}
FP4 = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
EXPORTED = configs.model_config("mini", layout="lukealonso")["quantization_config"]
EXPORTED["ignore"].remove("model.layers.7.head")
# Changes to the checkpoint's config, and what vLLM must then make of the launcher's command.
CHECKPOINTS = {
    "GLM-5.1's context": ({"max_position_embeddings": 202_752}, {"context": 202_752}),
    "12 heads": ({"num_attention_heads": 12, "num_key_value_heads": 12}, {"tp": 4}),
    "no MTP head in the ignore list": ({"quantization_config": EXPORTED}, {"plain_head": True}),
    "the same in an older export": ({"quantization_config": None}, {"plain_head": True}),
    "compressed-tensors": (
        {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "nvfp4-pack-quantized",
                "config_groups": {
                    "experts": {"targets": ["Linear"], "weights": FP4, "input_activations": FP4}
                },
            }
        },
        {"quantization": "compressed-tensors"},
    ),
}
# Arguments that vLLM refuses beside serve.yaml as it is written, and takes without it.
CONFLICTS = {
    "--max-num-seqs 16384 --kv-sharing-fast-prefill --tool-call-parser=": {
        "chunk": 16384,
        "drafts": None,
    },
    "--max-num-batched-tokens 2 --skip-tokenizer-init": {"drafts": None, "parsers": False},
    '--long-prefill-token-threshold 1040000 --watermark-config {"key":1}': {"context": 2**20},
    "--hf-overrides.max_position_embeddings=4096 --moe-backend cutlass": {
        "context": 4096,
        "draft_moe": "auto",
    },
    "--no-enable-chunked-prefill --max-model-len 16k": {"chunk": 16000},
    "--attention-backend FLASH_ATTN_MLA_SPARSE_FA4": {"kv": "bfloat16"},
    "--no-enable-chunked-prefill": {"context": 8192},
    "-pp 2": {"tp": 4},
    "-dp 2": {"tp": 4},
}
OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector"
# Lines with a feature that a patch may refuse, or with none.
FEATURES = {
    "-ep": Feature.EXPERT_PARALLEL,
    "--enable-eplb -ep": Feature.EXPERT_BALANCING,
    "-pp 2": Feature.PIPELINE_PARALLEL,
    "-dp 2": Feature.DATA_PARALLEL,
    "-dcp 8": Feature.CONTEXT_PARALLEL,
    "-pcp 2": Feature.CONTEXT_PARALLEL,
    "-tp 1": Feature.ONE_RANK,
    "--enable-lora": Feature.LORA,
    "--dtype half": Feature.OTHER_DTYPE,
    "--cpu-offload-gb 4": Feature.WEIGHT_OFFLOADING,
    "--offload-group-size 4": Feature.WEIGHT_OFFLOADING,
    "--load-format ipc_cache": Feature.WEIGHT_CACHE,
    "VLLM_BATCH_INVARIANT=1": Feature.BATCH_INVARIANCE,
    "VLLM_USE_BREAKABLE_CUDAGRAPH=0": Feature.COMPILE,
    "--enforce-eager": Feature.EAGER,
    "--enable-prompt-embeds": Feature.PROMPT_EMBEDS,
    "--enable-batch-sharded-sampling": Feature.SHARDED_SAMPLING,
    "--kv-cache-dtype bfloat16": Feature.OTHER_KV_DTYPE,
    "--kv-offloading-size 10 --cache-aware-admission-window 4": None,
    "--max-num-inflight-kv-loads 2 --kv-offloading-size 10": Feature.KV_LOAD_LIMIT,
    "VLLM_USE_SIMPLE_KV_OFFLOAD=1 --kv-offloading-size 10": Feature.OTHER_KV_CONNECTOR,
    '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}': (
        Feature.OTHER_KV_CONNECTOR
    ),
    f"--kv-transfer-config.kv_connector_module_path {OFFLOADING} --kv-offloading-size 10": (
        Feature.OTHER_KV_CONNECTOR
    ),
    "--no-enable-prefix-caching": Feature.NO_PREFIX_CACHING,
    "--scheduler-cls vllm.v1.core.sched.async_scheduler.AsyncScheduler": Feature.OTHER_SCHEDULER,
    "--no-async-scheduling": Feature.SYNC_SCHEDULING,
    "--no-enable-chunked-prefill": Feature.UNCHUNKED_PREFILL,
    "--scheduling-policy priority --long-prefill-token-threshold 512": (
        Feature.PRIORITY_WITH_THRESHOLD
    ),
    '-sc {"num_speculative_tokens_per_batch_size":[[1,8,2]]}': Feature.OWN_DRAFT_TABLE,
    "--max-num-seqs 1": Feature.ONE_SEQUENCE,
    "--skip-tokenizer-init": Feature.NO_TOKENIZER,
    "VLLM_USE_BREAKABLE_CUDAGRAPH=0 -O0 --no-enable-expert-parallel -dp 1 --dtype bfloat16": None,
}
# What vLLM must make of each flag that `optimize` tries on a node.
NODE_FLAGS = {
    stock.EXPERTS_FLAG: {"features": ["EXPERT_PARALLEL"]},
    stock.SHARDING_FLAG: {"sharded_from": 256},
    stock.MQA_FLAG: {"force_mqa": True},
    stock.CONTEXT_FLAG: {"dcp": 8},
}
OWN_ATTENTION = {
    "JSON": ["-ac", '{"flash_attn_max_num_splits_for_cuda_graph": 7}'],
    "dotted": ["--attention-config.flash_attn_max_num_splits_for_cuda_graph", "7"],
}
CONFIG_FILE = """
max_model_len: 64K
attention-config.flash_attn_max_num_splits_for_cuda_graph: 7
served-model-name: [a, b]
enable-prefix-caching: false
gpu-memory-utilization: .5
api-key: [first, '010']
hf-token: third
"""
DEFAULTS = {
    "features": [],
    "plain_head": True,
    "splits": 32,
    "sharded_from": 1024,
    "force_mqa": False,
    "dcp": 1,
    "keys": [None],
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
    "drafts": ["mtp", 7],
    "draft_moe": None,
    "moe": "auto",
    "graphs": [1, 2, 3],
    "parsers": True,
}


@pytest.fixture(scope="module")
def node():
    with registered(port=None, cluster=None, writers=[], patches=[]) as own:
        yield own.node


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    generated.write_folder(
        folder := tmp_path_factory.mktemp("a model"), configs.model_config("mini")
    )
    return folder


def command_for(model, line):
    """The launcher's command and environment, for a line that may start with NAME=value."""
    words = line.split() if isinstance(line, str) else line
    variables = dict(word.split("=") for word in words if word.startswith("VLLM_"))
    words = [word for word in words if not word.startswith("VLLM_")]
    return resolved(model, words, PORT="8123", **variables), variables


def lines_of_optimize(model):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(stock, "visible_gpus", lambda: [ASSUMABLE["b200"]] * 8)
        monkeypatch.setattr(steps, "is_blackwell", lambda: True)
        point, second = stock.node_flags(Target(model, str(model))), steps.second_configuration()
    lines = {flag: sweep.arguments({flag: value}) for flag, value in point.items()}
    return lines | {
        "JSON": [*OWN_ATTENTION["JSON"], *sweep.arguments(stock.PUBLISHED | point)],
        "dotted": [*OWN_ATTENTION["dotted"], *sweep.arguments(point), *second],
    }


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, model, node):
    (config := tmp_path_factory.mktemp("config") / "serve.yaml").write_text(CONFIG_FILE)
    lines = COMMANDS | {line: line for line in (*CONFLICTS, *FEATURES)} | lines_of_optimize(model)
    commands = {"config, by vLLM": ["vllm", "serve", str(model), "--config", str(config)]}
    files = contextlib.ExitStack()
    for name, line in (lines | {"config": ["--config", str(config)]}).items():
        command, variables = command_for(model, line)
        commands[name] = [f"{key}={value}" for key, value in variables.items()]
        commands[name] += files.enter_context(command.command())
    for name, (changes, _) in CHECKPOINTS.items():
        folder = tmp_path_factory.mktemp("checkpoint")
        generated.write_folder(folder, configs.model_config("mini") | changes)
        older = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
        older = {"quantization": older | {"exclude_modules": EXPORTED["ignore"]}}
        if "older" in name:
            (folder / "hf_quant_config.json").write_text(
                json.dumps({"producer": EXPORTED["producer"]} | older)
            )
        commands[name] = command_for(folder, [])[0].argv()
    argv = [sys.executable, "-m", "support.vllm_on_b200", json.dumps(commands)]
    with files:
        return printed_json(run(argv, **{RECEIPTS: node.name}))


@pytest.mark.parametrize("name", [*CONFLICTS, *CHECKPOINTS])
def test_the_defaults_yield(vllm, name):
    expected = CONFLICTS.get(name) or CHECKPOINTS[name][1]
    found = vllm["configs"][name]
    assert found.get("error") is None
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("line", [*FEATURES, *(each for each in CONFLICTS if each not in FEATURES)])
def test_the_dry_run_and_the_workers_see_the_same_features(vllm, model, line):
    found = vllm["configs"][line]
    assert found.get("error") is None
    command, variables = command_for(model, line)
    reasons = Features.from_args(command.args, command.model_config).reasons
    # Where the launcher itself keeps the drafts fixed, a note or another feature says why.
    fixed = {Feature.FIXED_DRAFT_COUNT.name} if command.args.draft_tokens == 3 else set()
    assert {each.name for each in reasons} - fixed == set(found["features"]) - fixed
    if feature := FEATURES.get(line):
        option = next(iter(variables), None) or parse_flags(line.split())[0].option
        assert option.removeprefix("--") in reasons[feature]
        assert command.unsupported
    elif line in FEATURES:
        assert not command.unsupported.keys() - {"draft_length"}


@pytest.mark.parametrize("flag", stock.NODE_FLAGS)
def test_a_flag_that_optimize_tries_on_a_node(vllm, flag):
    found = vllm["configs"][flag]
    assert {key: found.get(key) for key in NODE_FLAGS[flag]} == NODE_FLAGS[flag], found


@pytest.mark.parametrize("form", OWN_ATTENTION)
def test_those_flags_add_to_each_other_and_to_the_users_attention_config(vllm, form):
    found = vllm["configs"][form]
    expected = {"splits": 7, "sharded_from": 256, "force_mqa": True, "dcp": 8}
    assert {key: found.get(key) for key in expected} == expected, found
    assert "EXPERT_PARALLEL" in found["features"]


def test_a_config_file_is_read_as_vllm_reads_it(vllm):
    expected = {"context": 65536, "splits": 7, "name": "a", "memory": 0.5}
    expected["keys"] = ["first", "010", "third"]
    for name in ("config", "config, by vLLM"):
        assert {key: vllm["configs"][name].get(key) for key in expected} == expected
    # `vllm serve` drops a false, and with it what the user meant.
    assert vllm["configs"]["config"]["prefix_caching"] is False


def test_the_defaults(vllm):
    assert vllm["configs"]["defaults"] == DEFAULTS


def test_a_circulating_recipe(vllm):
    assert vllm["configs"]["recipe"] == DEFAULTS | {
        "features": ["NO_PREFIX_CACHING", "FIXED_DRAFT_COUNT"],
        "moe": "flashinfer_cutlass",
        "drafts": ["mtp", 5],
        "chunk": 16000,
        "prefix_caching": False,
        "tp": 4,
    }


def test_the_serving_benchmark(vllm):
    found = vllm["configs"]["bench"]
    assert (found["tp"], found["drafts"], found["chunk"]) == (1, ["mtp", 3], 8192)


def test_the_demo(vllm):
    assert vllm["configs"]["demo"] == DEFAULTS | {
        "features": ["ONE_RANK"],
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


def test_the_hooks_reach_the_real_classes(vllm, node):
    assert "not imported" not in vllm["targets"]
    assert vllm["loader"] == "glmpatch.checkpoint.loader"
    assert vllm["warm_up"] == "times"
    assert vllm["engine_wrapped"]
    assert [writer_of(receipt) for receipt in node.receipts()] == ["rank 5"]
