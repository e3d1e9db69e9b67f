import json
import os
import re

import pytest

from glmpatch.checkpoint.presets import pinned_revision
from glmpatch.errors import GlmpatchError
from glmpatch.serving.settings_file import SettingsFile
from support.configuring import resolved, value
from support.launching import write_model

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture
def build(tmp_path):
    def build(*words, mtp=True, **variables):
        model = write_model(tmp_path / "my model", mtp=mtp)
        return resolved(model, words, GLMPATCH="off", **variables)

    return build


def speculation(command):
    return json.loads(value(command, "--speculative-config") or "null")


@pytest.mark.parametrize(
    "words",
    [["-tp", "2"], ["-tp=2"], ["--tensor_parallel_size=2"], ["--tensor-par", "2"]],
)
def test_every_spelling_replaces_the_default(build, words):
    argv = build(*words).argv()
    assert argv.count("--tensor-parallel-size") == 1
    assert argv[-2:] == ["--tensor-parallel-size", "2"]


@pytest.mark.parametrize("word", ["--no-enable-prefix-caching", "--disable-prefix-caching"])
def test_a_negation_replaces_the_default(build, word):
    assert [each for each in build(word).argv() if "prefix-caching" in each] == [word]


def test_values_pass_through_untouched(build):
    words = ["--chat-template", "- a_b $(x)\n", "--seed", "-1", "--served-model-name", "a", "b c"]
    words += ["--root-path=-dashed", "--kernel-config.a_b", "0.5"]
    words += ["--max-model-len", "auto", "--max-num-batched-tokens", "1.5k", "--hf-token"]
    words += ["--max-log-len", "None", "--linear-backend", "Deep-GEMM"]
    assert build(*words).argv()[-len(words) :] == words


def test_json_may_have_numbers_with_units_as_in_vllm(build):
    text = '{"engine_id": "a \\" 8k", "kv_connector_extra_config": {"a": 80g, "b": [1.5k, 2K]}}'
    config = build("--kv-transfer-config", text)
    assert value(config, "--kv-transfer-config") == text
    extra = {"a": 80 * 10**9, "b": [1500, 2048]}
    assert config.args.kv_transfer_config == {
        "engine_id": 'a " 8k',
        "kv_connector_extra_config": extra,
    }


def test_arguments_win_over_the_environment(build, tmp_path):
    other = write_model(tmp_path / "other")
    command = build("--port", "9", "--model", str(other), "--host", "::1", PORT="x")
    assert (command.argv()[2], command.address) == (str(other), ("::1", 9))
    assert "--model" not in command.argv()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], MTP),
        (["--enable-mtp"], MTP),
        (["--no-enable-mtp"], None),
        (["--spec-tokens", "0"], None),
        (["-sc", "null"], None),
        (["-sc", '{"num_speculative_tokens": "0"}'], None),
        (["-sc", '{"num_speculative_tokens": "2"}'], MTP | {"num_speculative_tokens": 2}),
        (["--spec-tokens", "5"], MTP | {"num_speculative_tokens": 5}),
        (["-sc", '{"num-speculative-tokens": 1}'], MTP | {"num_speculative_tokens": 1}),
        (["-sc", '{"moe_backend": "triton"}'], MTP | {"moe_backend": "triton"}),
        (["-sc", '{"a": {"b": 1}}', "-sc.a.c+=x,y"], MTP | {"a": {"b": 1, "c": ["x", "y"]}}),
        (["-sc", '{"method": "ngram"}'], {"method": "ngram"}),
        (["--spec-model", "a/draft"], {"model": "a/draft"}),
    ],
)
def test_speculation(build, words, expected):
    command = build(*words)
    assert speculation(command) == expected
    related = [each.name for each in command.args.flags if re.search("spec|mtp", each.name)]
    assert related == ["--speculative-config"] * (expected is not None)


def test_mtp_needs_the_tensors_not_just_the_config(build):
    assert speculation(build("-sc.moe_backend=triton", mtp=False)) is None
    for words in (["--enable-mtp"], ["--spec-tokens=2"], ["--spec-method=mtp"]):
        with pytest.raises(GlmpatchError, match="has no MTP layer"):
            build(*words, mtp=False)


def test_mtp_is_found_without_an_index(tmp_path):
    model = write_model(tmp_path)
    header = (model / "model.safetensors.index.json").read_bytes()
    (model / "model.safetensors.index.json").unlink()
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert speculation(resolved(model, GLMPATCH="off")) == MTP


def test_a_settings_file_lies_between_the_defaults_and_a_config(build, tmp_path):
    stored = ["--seed", "1", "--max-num-seqs", "8", "--block-size", "64", "--no-enable-mtp"]
    SettingsFile(arguments=stored).save(tmp_path / "settings.json")
    (config := tmp_path / "serve.yaml").write_text("seed: 2\nmax-num-seqs: 16")
    words = ["--settings", str(tmp_path), "--config", str(config), "--seed", "3"]
    command = build(*words)
    assert command.argv()[-6:] == ["--block-size", "64", "--max-num-seqs", "16", "--seed", "3"]
    assert "--settings" not in command.argv()
    assert speculation(command) is None
    assert speculation(build(*words, "--spec-tokens", "2")) == MTP | {"num_speculative_tokens": 2}


def test_any_default_can_be_left_out(build):
    config = build("--no-reasoning-parser", "--no-tool-call-parser")
    assert not [word for word in config.argv() if "parser" in word or "tool" in word]


@pytest.mark.parametrize(
    "words", [['-cc={"a": 1, "b": 1}', "-cc.b=2k"], ["-cc.a=1", "-cc.b=1", '-cc={"b": 2000}']]
)
def test_dotted_keys_and_a_whole_object_add_up(build, words):
    assert json.loads(value(build(*words), "--compilation-config")) == {"a": 1, "b": 2000}


def test_resolving_again_leaves_the_first_value_and_this_process_as_they_were(tmp_path):
    before = dict(os.environ)
    config = resolved(write_model(tmp_path), GLMPATCH_REQUIRE="moe")
    fewer, stock = config.without(["draft_length"]), config.stock()
    assert [each.args.draft_tokens for each in (config, fewer, stock)] == [7, 3, 3]
    assert set(config.patches) - set(fewer.patches) == {"draft_length"}
    assert (stock.patches, stock.environ()["GLMPATCH"]) == ((), "off")
    assert os.environ == before


def test_hub_ids_are_pinned_and_read_from_the_cache(build, tmp_path, monkeypatch):
    hub_id = "nvidia/GLM-5.2-NVFP4"
    revision = pinned_revision(hub_id)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(GlmpatchError, match=f"hf download {hub_id} --revision {revision}"):
        build(MODEL_PATH=hub_id).model.require_folder()
    assert speculation(build(MODEL_PATH="Mapika/GLM-5.2-NVFP4")) is None

    snapshot = tmp_path / "models--nvidia--GLM-5.2-NVFP4" / "snapshots" / revision
    write_model(snapshot, mtp=False)
    command = build(MODEL_PATH=hub_id)
    assert (command.argv()[2], command.model.folder) == (hub_id, snapshot)
    assert (value(command, "--revision"), speculation(command)) == (revision, None)
    assert build("--revision", "v2", MODEL_PATH=hub_id).argv().count("--revision") == 1


@pytest.mark.parametrize(
    ("words", "ranks", "cluster"),
    [
        ([], list(range(8)), None),
        (["-tp", "2", "-pp", "2"], [0, 1, 2, 3], None),
        (["-tp", "2", "-dp", "2"], [0, 1, 0, 1], None),
        (["-pp", "2"], list(range(8)), None),
        (["-tp", "2", "-dp", "4", "--data-parallel-rank", "3"], [0, 1], None),
        (["--nnodes", "8", "--node-rank", "5"], [5], "127.0.0.1:29501"),
        (["-n", "2", "-r", "1", "--master-port", "9"], [4, 5, 6, 7], "127.0.0.1:9"),
    ],
)
def test_this_nodes_ranks(build, words, ranks, cluster):
    command = build(*words)
    assert (command.ranks, command.cluster) == (ranks, cluster)


def test_headless_needs_no_port(build):
    assert build("--headless", PORT="").address is None


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["--num-scheduler-steps", "8"], {}, "vLLM has no flag --num-scheduler-steps"),
        (["--max-modle-len=8"], {}, "Did you mean --max-model-len?"),
        (["--max-num", "8"], {}, "--max-num-batched-tokens or"),
        (["/a/model"], {}, "The model goes in MODEL_PATH"),
        (["-tp"], {}, "--tensor-parallel-size takes one value"),
        (["--max-model-len"], {}, "--max-model-len takes one value, but has 0"),
        (["--enforce-eager", "true"], {}, "--enforce-eager takes no value"),
        (["--served-model-name"], {}, "takes one value or more"),
        (["-cc.mode"], {}, "--compilation-config.mode takes one value"),
        (["--max-model-len", "1,000,000"], {}, "takes a number, not '1,000,000'"),
        (["--max-model-len", "1.5K"], {}, "such as 8192 or 8K, or auto, not '1.5K'"),
        (["--max-num-batched-tokens", "auto"], {}, "takes a number, not 'auto'"),
        (["--max-num-seqs", "1k"], {}, "takes a whole number, not '1k'"),
        (["--seed", "1.5"], {}, "takes a whole number, not '1.5'"),
        (["--kv-offloading-size", "200G"], {}, "takes a number with no unit, not '200G'"),
        (["--gpu-memory-utilization", "92"], {}, "takes a share, such as 0.92, not '92'"),
        (["--compilation-config", "{mode: 0}"], {}, "--compilation-config takes JSON"),
        (["--scheduling-policy", "fifo"], {}, "takes one of fcfs, priority, not 'fifo'"),
        (["--spec-tokens", "-1"], {}, "drafts must be a whole number, not -1"),
        (["-tp", "0"], {}, "must be a whole number from 1, not '0'"),
        (["--nnodes", "3"], {}, "does not divide 8 ranks"),
        (["--nnodes", "2", "--node-rank", "2"], {}, "must be less than --nnodes"),
        (["-sc", "{method: mtp}"], {}, "must be a JSON object"),
        (["-sc", "[" * 5000], {}, "nested too deeply"),
        (["--settings", "absent.json"], {}, "settings file absent.json is missing"),
        (["--enable-mtp", "5"], {}, "--spec-tokens"),
        (["--chat-template", "a\0"], {}, "no argument can hold"),
        (["--uds", "x"], {}, "--uds is not supported"),
        (["--config", "absent.yaml"], {}, "cannot read absent.yaml"),
        ([], {"PORT": ""}, "PORT is not set"),
        *(([], {"PORT": port}, f"not {port!r}") for port in ("0", "65536", "80a", "-1", "٨")),
        ([], {"MODEL_PATH": ""}, "MODEL_PATH is not set"),
        ([], {"MODEL_PATH": "/no/such"}, "neither a folder nor a hub id"),
        ([], {"MODEL_PATH": __file__}, "neither a folder nor a hub id"),
        ([], {"MODEL_PATH": "/"}, "has no config.json"),
        ([], {"MODEL_PATH": "x" * 5000}, "cannot be used"),
    ],
)
def test_refusals(build, words, variables, message):
    with pytest.raises(GlmpatchError, match=re.escape(message)):
        _ = build(*words, **variables).address
