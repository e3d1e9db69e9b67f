"""A --config file means what it says, and its secrets reach only vLLM."""

import json
import os
import time
from pathlib import Path

import pytest
import yaml

from glmpatch.errors import GlmpatchError
from support.configuring import resolved, value
from support.launching import launch, python, write_model

BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(20)
)


@pytest.fixture
def build(tmp_path):
    def build(*texts, words=(), encoding="utf-8"):
        paths = [tmp_path / f"{index}.yaml" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode(encoding))
        words = [*(f"--config={path}" for path in paths), *words]
        return resolved(write_model(tmp_path / "model"), words, GLMPATCH="off")

    return build


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_lies_between_the_defaults_and_the_arguments(build, encoding):
    lines = ["max_model_len: 4096", "port: 7", "trust-remote-code: false", "headless: false"]
    lines += ["served-model-name: [a, é]", "speculative-config: {num_speculative_tokens: 2}"]
    words = ["--port", "9", "-sc.moe_backend", "triton"]
    config = build("\r\n".join(lines), words=words, encoding=encoding)
    assert config.address == ("0.0.0.0", 9)
    expected = "--max-model-len 4096 --no-trust-remote-code --served-model-name a é"
    assert " ".join(config.argv()).endswith(expected)
    assert (config.args.draft_tokens, config.args.speculative_config["moe_backend"]) == (
        2,
        "triton",
    )


def test_several_files_add_up_and_the_later_wins(build):
    config = build("seed: 1\nblock-size: 64\nenforce-eager: on", "seed: 2\nenforce-eager: off")
    assert (value(config, "--seed"), value(config, "--block-size")) == ("2", "64")
    assert not config.args.enforce_eager


@pytest.mark.parametrize(
    "name", ["speculative-config", "reasoning-parser", "quantization", "served-model-name", "seed"]
)
def test_false_leaves_a_flag_out(build, name):
    argv = build("seed: 1", f"{name}: false").argv()
    assert not [word for word in argv if word.endswith(name)]


def test_false_undoes_a_negation(build):
    assert build("no-enable-prefix-caching: false").args.enable_prefix_caching


@pytest.mark.parametrize(
    "text", ["on", "no", "010", "0x1F", "1e5", "1.10", "1_000", "1:30", "2025-13-01", ".inf", "="]
)
def test_a_value_stays_as_it_is_written(build, text):
    assert value(build(f"served-model-name: {text}"), "--served-model-name") == text
    assert build(f"served-model-name:\n- x\n- {text}").argv()[-1] == text


def test_json_has_numbers_only_where_they_are_plain_to_see(build):
    text = "{on: 010, b: 1e5, c: .5, d: 2020-01-01, e: '7', f: 1:30, g: [null, true, -3]}"
    assert json.loads(value(build(f"additional-config: {text}"), "--additional-config")) == {
        "on": "010",
        "b": 100000,
        "c": 0.5,
        "d": "2020-01-01",
        "e": "7",
        "f": "1:30",
        "g": [None, True, -3],
    }
    config = build("max-model-len: 1e5\nallowed-origins: ['*']")
    assert value(config, "--max-model-len") == "100000"
    assert value(config, "--allowed-origins") == '["*"]'


def test_anchors_and_merges(build):
    config = build("additional-config: &a {x: 1, y: 1}\nkernel-config: {y: 2, <<: *a}")
    assert config.args.kernel_config == {"x": 1, "y": 2}


def test_dotted_keys_keep_their_spelling_and_add_up(build):
    lines = ["attention_config.sparse_mla_force_mqa: true", "attention-config.use_non_causal: no"]
    lines += ["middleware: a.b", "chat-template: -0.5"]
    config = build("\n".join(lines), words=["-ac.backend=X", "--middleware", "c.d"])
    assert config.args.attention_config == {
        "sparse_mla_force_mqa": True,
        "use_non_causal": False,
        "backend": "X",
    }
    assert {"a.b", "c.d", "--chat-template=-0.5"} <= set(config.argv())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key:", "api-key has no value"),
        ("api-key: [a, null]", "an item with no value"),
        ("api-key: [a, -b]", "for a flag, by its dash$"),
        ("api-key: @SECRET", "not valid YAML at line 1, column 10: found character '@' [a-z ]+$"),
        ("api-key: !ENV KEY", "line 1 has a tag"),
        ("api-key: a\napi-key: b", "api-key is there twice"),
        ("max_num_seqs: 1\nmax-num-seqs: 2", "--max-num-seqs is there twice"),
        ("hf-overrides: {a: 1, a: 2}", "a is there twice"),
        ("reasoning-parser: off", "Write false to leave it out, or quote off"),
        ("seed: 1\nmax model len: 8", "'max model len' is no flag's name"),
        ("seed: 2025-13-01", "--seed takes a number"),
        ("speculative-config:\n  num_speculative_tokens:", "line 2 has no value"),
        ("- seed", "not of the form"),
        ("seed: 1\n---\nseed: 2", "not valid YAML at line 2"),
        ("settings: best", "--settings must be an argument"),
        ("config: other.yaml", "--config must be an argument"),
        ("hf-overrides: &a {b: *a}", "aliases make it larger"),
        pytest.param(BOMB, "aliases make it larger", id="a bomb"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("seed: 1\n" * 2**20, "larger than 128 KiB", id="huge"),
    ],
)
def test_what_would_be_misread_is_refused_at_once(build, text, message):
    began = time.process_time()
    with pytest.raises(GlmpatchError, match=message):
        build(text)
    assert time.process_time() - began < 5


SECRETS = """
api-key: [SECRET-one, "010"]
hf-token: -SECRET-two
kv-transfer-config.kv_connector: NixlConnector
kv-transfer-config.kv_connector_extra_config: {password: SECRET-three}
otlp-traces-endpoint: http://me:SECRET-four@localhost/
"""


@pytest.mark.parametrize("folder", ["", "missing"])
def test_secrets_go_through_a_private_file(build, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    config = build(SECRETS, "seed: 1")
    with config.command() as argv:
        assert "SECRET" not in str([argv, config.argv(), config, config.args, config.env])
        assert argv[-2] == "--config" and "--seed" in argv
        assert os.stat(argv[-1]).st_mode & 0o077 == 0
        assert yaml.safe_load(Path(argv[-1]).read_text()) == {
            "api-key": ["SECRET-one", "010"],
            "hf-token=-SECRET-two": True,
            "kv-transfer-config.kv_connector": ["NixlConnector"],
            "kv-transfer-config.kv_connector_extra_config": ['{"password": "SECRET-three"}'],
            "otlp-traces-endpoint": ["http://me:SECRET-four@localhost/"],
        }
    assert not os.path.exists(argv[-1])


def test_neither_a_dry_run_nor_vllms_log_shows_a_secret(build, tmp_path):
    config = build(SECRETS)
    variables = {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": tmp_path / "model"}
    dry = launch("--config", str(tmp_path / "0.yaml"), **variables)
    assert "--api-key" in dry.stdout and "SECRET" not in dry.stdout + dry.stderr
    code = "import glmpatch, logging; logging.getLogger('vllm.x').error('got %s', ['SECRET-four'])"
    assert python(code, **config.environ()).stderr == "got ['***']\n"
