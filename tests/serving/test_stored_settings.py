"""Settings files beside the shell's variables, from earlier releases, and baked into a bundle."""

import json
import shutil
import subprocess
import sys

import pytest

from glmpatch import cli
from glmpatch.errors import GlmpatchError
from glmpatch.serving.settings_file import SettingsFile
from support.configuring import resolved
from support.launching import ROOT, printed_json, python_path, run, write_model


@pytest.fixture
def build(tmp_path):
    def build(stored, **shell):
        SettingsFile(environment=stored).save(tmp_path / "settings.json")
        return resolved(write_model(tmp_path), ["--settings", str(tmp_path)], **shell)

    return build


@pytest.mark.parametrize("stored", [{"GLMPATCH": "off"}, {"GLMPATCH_DISABLE": "moe"}])
def test_a_file_does_not_cancel_what_the_shell_requires(build, stored):
    with pytest.raises(GlmpatchError, match="GLMPATCH_REQUIRE names moe, which will not run"):
        build(stored | {"GLMPATCH_REQUIRE": ""}, GLMPATCH_REQUIRE="moe")


def test_a_file_makes_no_start_less_strict_and_no_stock_patched(build):
    assert not build({"GLMPATCH_FALLBACK": "1"}, GLMPATCH_FALLBACK="0").may_fall_back
    both = build({"GLMPATCH_REQUIRE": "indexer"}, GLMPATCH_REQUIRE="moe")
    assert both.env.require == ("moe", "indexer")
    assert build({"GLMPATCH": "on", "GLMPATCH_REQUIRE": "moe"}, GLMPATCH="off").patches == ()


def test_a_variable_that_a_file_replaces_is_named(build):
    config = build({"GLMPATCH_DISABLE": ""}, GLMPATCH_DISABLE="moe")
    assert "moe" in config.patches
    assert config.notes == ("--settings sets GLMPATCH_DISABLE=, in place of the shell's moe",)


def test_a_file_that_names_what_was_removed_opens_and_says_so(build):
    config = build(
        {
            "GLMPATCH_ENABLE": "timed_chunks,draft_nvfp4 draft_shards",
            "GLMPATCH_DISABLE": "draft_shards",
            "GLMPATCH_REQUIRE": "moe,timed_chunks",
            "GLMPATCH_ITL_MS": "50",
        }
    )
    env = config.env
    assert (env.enable, env.disable, env.require) == (("draft_nvfp4",), (), ("moe",))
    assert "GLMPATCH_ITL_MS" not in config.environ()
    (note,) = config.notes
    assert "names GLMPATCH_ITL_MS, timed_chunks, draft_shards, which glmpatch no longer" in note


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--api-key", "SECRET"], "--api-key holds a secret"),
        (['--kv-transfer-config={"url": "redis://me:SECRET@cache"}'], "holds a secret"),
        (["--chat-template", "mine.jinja"], "--chat-template names mine.jinja"),
        (["-sc", '{"model": "/drafts/a"}'], "names /drafts/a, which is not copied"),
        (["--port", "1"], "cannot be baked in"),
        (["--max-num-seqs", "many"], "takes a number"),
        (["--gpu-memory-utilization", "92"], "takes a share"),
    ],
)
def test_what_cannot_serve_on_the_node_is_not_baked_in(tmp_path, capsys, words, message):
    assert cli.main(["bundle", str(tmp_path), "--", *words]) == 1
    said = capsys.readouterr().err
    assert message in said and "SECRET" not in said
    assert not list(tmp_path.iterdir())


def test_a_path_is_baked_in_when_the_node_is_said_to_have_it(tmp_path, capsys):
    words = ["--chat-template", "/etc/mine.jinja", "--root-path", "/api"]
    assert cli.main(["bundle", str(tmp_path), "--keep-paths", "--", *words]) == 0
    assert capsys.readouterr().out.count("which the node must have") == 1
    assert SettingsFile.load(tmp_path / "submission").arguments == words


def test_a_copy_serves_what_was_baked_in_and_the_checkout_does_not(tmp_path):
    checkout, best = tmp_path / "checkout", tmp_path / "best.json"
    kept = [f"submission/{name}" for name in ("launch_server.sh", "serve.yaml", "sitecustomize.py")]
    for name in ("glmpatch", "kernels"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("*.pyc"))
    (checkout / "submission").mkdir()
    for name in (*kept, ".gitignore"):
        shutil.copy(ROOT / name, checkout / name)
    subprocess.run("git init -q && git add -A", shell=True, cwd=checkout, check=True)
    node = {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": write_model(tmp_path / "model")}

    def bundle(*words):
        path = python_path(checkout, checkout / "kernels")
        done = run([sys.executable, "-m", "glmpatch", "bundle", *words], checkout, PYTHONPATH=path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def launch(folder, *words, **variables):
        argv = ["bash", folder / "launch_server.sh", *words]
        done = run(argv, tmp_path, PYTHONPATH=python_path(), **node | variables)
        argv = printed_json(done)
        drafts = json.loads(argv[argv.index("--speculative-config") + 1])["num_speculative_tokens"]
        return " ".join(argv), drafts, done.stderr

    stored = {"GLMPATCH_DISABLE": "draft_length"}
    SettingsFile(arguments=["--seed", "1", "--max-num-seqs", "8"], environment=stored).save(best)
    (config := tmp_path / "plain.yaml").write_text("reasoning-parser: false")
    bundle("--settings", best, "--", "--seed", "2", "--no-tool-call-parser", "--config", config)
    best.unlink()
    config.unlink()
    assert "are kept" in bundle()
    changes = subprocess.check_output(["git", "status", "--porcelain"], cwd=checkout, text=True)
    assert {line[:2] for line in changes.splitlines()} == {"A "}

    copy = shutil.copytree(checkout / "submission", tmp_path / "node/submission")
    line, drafts, said = launch(copy)
    assert line.endswith("--max-num-seqs 8 --seed 2") and "parser" not in line and drafts == 3
    assert "using the settings baked into" in said
    line, drafts, _ = launch(copy, "--seed", "3", GLMPATCH_DISABLE="o_proj")
    assert line.endswith("--max-num-seqs 8 --seed 3") and drafts == 7

    line, drafts, said = launch(checkout / "submission")
    assert "--seed" not in line and drafts == 7 and "are not used in the checkout" in said
    assert "instead of the settings" in bundle("--no-settings")
    assert not (checkout / "submission/settings.json").exists()
