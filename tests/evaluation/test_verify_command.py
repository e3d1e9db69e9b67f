"""verify_serving.py, as a user runs it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

from glmpatch.checkpoint import configs
from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.envs import Env
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import sanity
from glmpatch.evaluation.gate.command import main
from glmpatch.evaluation.gate.steps import reference_env
from glmpatch.serving import registry
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from glmpatch.serving.settings_file import SettingsFile
from support import openai_server, stand_in_launcher
from support.openai_server import serving

ROOT = Path(__file__).parents[2]
SMALL = {"context": 400, "error": lambda context, decode, batch: 0.02}
WRONG = SMALL | {"error": lambda context, decode, batch: 0.3 if decode else 0.02}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PORT", "MODEL_PATH", "OPENAI_API_KEY", "OPENAI_BASE_URL", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def outcomes():
    (checks,) = json.loads(Path("out/verify.json").read_text())["checks"].values()
    return {check["name"]: check["outcome"] for check in checks}


def test_the_script_checks_a_running_server():
    with serving(context=50000) as server:
        port = server.url.rpartition(":")[2]
        command = [sys.executable, ROOT / "verify_serving.py", "--no-server", "--port", port]
        done = subprocess.run([*command, "--out", "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Nothing was compared" in done.stdout
    assert [name for name, outcome in outcomes().items() if outcome != "passed"] == [
        *("receipts", "messages", "responses", "tools in messages", "tools in responses")
    ]
    needle = max(
        len(body["messages"][0]["content"]) for _, body in server.requests if "messages" in body
    )
    assert needle > 32768


def test_nonsense_fails_on_real_weights_and_is_not_applicable_on_synthetic(tmp_path):
    meaning = ("coherent answers", "tool call", "streamed tool call", "tool result", "needle")
    with serving(understands=False, context=50000) as server:
        assert main(["--url", server.url, "--out", "out"]) == 1
        assert {outcomes()[name] for name in meaning} == {"failed"}
        config = configs.with_marker(configs.model_config("tiny"), seed=0)
        (tmp_path / "config.json").write_text(json.dumps(config))
        server.root, server.context = str(tmp_path), 400
        assert main(["--url", server.url, "--out", "out"]) == 0
        assert {outcomes()[name] for name in meaning} == {"not applicable"}


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ({"arguments": ('{"city": "Lis', 'bon"}', 'bon"}')}, "streamed tool call"),
        ({"structured": '{"stops": ["a"], "by": "ferry"}'}, "structured output"),
        ({"structured": '{{"stops": []}'}, "structured output"),
    ],
)
def test_what_agents_rely_on_is_checked(fault, check):
    with serving(**SMALL, **fault) as server:
        assert main(["--url", server.url, "--out", "out"]) == 1
    assert [name for name, outcome in outcomes().items() if outcome == "failed"] == [check]


def test_no_key_reaches_a_result_or_a_message(capsys):
    with serving(**SMALL, api_key="the-right-key", structured="the-right-key") as server:
        for key in ("a-wrong-key", "the-right-key"):
            assert main(["--url", server.url, "--api-key", key, "--out", "out"]) == 1
            written = Path("out/verify.json").read_text()
            said = "".join([written, *capsys.readouterr()])
            assert "***" in said
            assert key not in said


def test_own_chats_go_through_the_servers_template():
    Path("chats.jsonl").write_text('{"system": "a", "prompt": "b"}')
    with serving(**SMALL) as server:
        assert main(["--url", server.url, "--prompts", "chats.jsonl"]) == 0
    assert list(b"<system>a<user>b") in [body.get("prompt") for _, body in server.requests]


def test_record_then_compare_with_own_prompts_and_a_key(capsys):
    Path("mine.txt").write_text("my own words\r\n", encoding="utf-16")
    with serving(**SMALL, api_key="k") as server:
        record = ["--url", server.url + "/v1/", "--record", "a b/ref.json", "--prompts", "mine.txt"]
        assert main(record) == 1
        assert "--api-key" in capsys.readouterr().err
        assert main([*record, "--api-key", "k"]) == 0
    with serving(**SMALL) as server:
        assert main(["--url", server.url, "--reference", "a b/ref.json", "--exact"]) == 0
        assert list(b"my own words") in [body.get("prompt") for _, body in server.requests]
    with serving(**WRONG) as server:
        assert main(["--url", server.url, "--reference", "a b/ref.json", "--out", "out"]) == 1
    assert json.loads(Path("out/verify.json").read_text())["passed"] is False
    assert "FAILED: decode" in capsys.readouterr().out


def test_urls_serve_as_reference_and_calibration_and_get_only_their_own_key():
    with (
        serving(**SMALL, api_key="theirs") as first,
        serving(**SMALL, api_key="theirs", seed=1) as second,
        serving(**SMALL, api_key="ours", seed=2) as ours,
    ):
        keys = ["--api-key", "ours", "--reference-api-key", "theirs"]
        compare = ["--url", ours.url, "--reference", first.url, *keys]
        assert main([*compare, "--calibration", second.url]) == 0
        assert main([*compare, "--bf16"]) == 0


@pytest.mark.parametrize(("patched", "code"), [(SMALL, 0), (WRONG, 1)])
def test_with_no_reference_it_runs_stock_twice_and_then_patched(monkeypatch, capsys, patched, code):
    launches = stand_in_launcher.install(monkeypatch, stock=SMALL, patched=patched)
    assert main(["--model", "m", "--", "--max-model-len", "400"]) == code
    assert [side for side, _ in launches.started] == ["stock", "stock", "patched"]
    assert all(args[:2] == ["--max-model-len", "400"] for _, args in launches.started)
    assert "distance from stock vLLM --max-num-batched-tokens" in capsys.readouterr().out
    assert not launches.running


@pytest.mark.parametrize("kernels", [True, False])
def test_it_says_what_ran_and_calls_stock_against_stock_that(monkeypatch, capsys, kernels):
    stand_in_launcher.install(monkeypatch, stock=SMALL, patched=SMALL, kernels=kernels)
    assert main(["--model", "m", "--out", "out"]) == 0
    said, report = capsys.readouterr().out, json.loads(Path("out/verify.json").read_text())
    assert ("moe: runs at 1 to 64 tokens a step; stock at 65 or more" in said) == kernels
    assert ("moe: stock: expert parallelism is on" in said) != kernels
    assert ("stock against stock" in said) == report["gate"]["stock_against_stock"] != kernels
    assert report["at_work"]["glmpatch"]["ops"] == ["moe"] * kernels


@pytest.mark.parametrize("mode", [[], ["--record", "stock.json"]])
def test_a_fault_of_stock_with_mtp_fails_before_ours_starts(monkeypatch, capsys, mode):
    def options_for(args, env):
        with_mtp = "--no-enable-mtp" not in args
        return SMALL | {"error": lambda context, decode, batch: 0.02 + (with_mtp and decode)}

    launches = stand_in_launcher.install(monkeypatch, options_for=options_for)
    assert main(["--model", "m", *mode]) == 1
    assert "for both to be right, in decode" in capsys.readouterr().err
    assert [side for side, _ in launches.started] == ["stock", "stock"]


def test_a_fault_that_only_loses_drafts_fails(capsys):
    with serving(**SMALL, acceptance=(0.9, 0.8), rows_of_drafts=10**6) as server:
        assert main(["--url", server.url, "--record", "stock.json"]) == 0
        assert main(["--url", server.url, "--reference", "stock.json"]) == 0
    with serving(**SMALL, acceptance=(0.9, 0.4)) as server:
        assert main(["--url", server.url, "--reference", "stock.json"]) == 1
    (failure,) = (line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert "MTP: draft 2 is accepted" in failure


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "MODEL_PATH"),
        (["--no-server"], "needs --port"),
        (["--no-server", "--port", "80a"], "from 1 to 65535"),
        (["--no-server", "--port", "1", "--model", "glm"], "use --served-model-name"),
        (["--url", "localhost:8000"], "not a server's URL"),
        (["--model", "m", "--reference", "missing.json"], "recording missing.json is missing"),
        (["--model", "m", "--calibration", "notes.txt"], "not valid JSON"),
        (["--model", "m", "--prompts", "missing.txt"], "Cannot read the prompts"),
        (["--model", "m", "--record", "notes.txt"], "replaces only a recording"),
        (["--model", "m", "--long-context", "4096"], "65,792 tokens or more"),
        (["--model", "m", "--long-context", "--reference", "r.json"], "context with --record"),
        (["--model", "m", "--record", "."], "is a folder"),
        (["--model", "m", "--record", "notes.txt/ref.json"], "Cannot write"),
        (["--model", "m", "--reference", "r.json", "--prompts", "notes.txt"], "with --record"),
    ],
)
def test_bad_input_is_refused_before_any_server_starts(monkeypatch, capsys, words, message):
    launches = stand_in_launcher.install(monkeypatch)
    Path("notes.txt").write_text("keep me")
    assert main(words) == 1
    assert message in capsys.readouterr().err
    assert not launches.started
    assert Path("notes.txt").read_text() == "keep me"


def test_a_server_that_is_gone_is_named(capsys):
    with serving() as server:
        pass
    assert main(["--url", server.url]) == 1
    assert "Connection refused" in capsys.readouterr().err


def test_a_missing_receipt_fails(capsys):
    with serving(**SMALL) as server:
        port = int(server.url.rpartition(":")[2])
        with registry.registered(port=port, cluster=None, writers=["rank 3"], patches=["moe"]):
            assert main(["--no-server", "--port", str(port)]) == 1
    assert "rank 3 left no receipt" in capsys.readouterr().out


def test_launched_servers_get_their_key_and_no_file_keeps_a_secret(monkeypatch):
    locked = SMALL | {"api_key": "harbour-4f9a"}
    stand_in_launcher.install(monkeypatch, stock=locked, patched=locked)
    store = '--kv-transfer-config={"extra": {"url": "redis://me:harbour-77c1@store"}}'
    assert main(["--model", "m", "--out", "out", "--", "--api_key", "harbour-4f9a", store]) == 0
    files = list(Path("out").iterdir())
    assert not [path for path in files if "harbour-" in path.read_text()]
    private = {path.name for path in files if not path.stat().st_mode & 0o077}
    assert private >= {"reference.json", "candidate.json", "stock.log", "patched.log"}
    assert "redis://" in Path("out/patched.log").read_text()


@pytest.mark.parametrize(
    ("url", "named", "key"),
    [
        ("http://127.0.0.1:8000", "", "openai"),
        ("http://127.0.0.1:8000", "https://ours.test/v1", "vllm"),
        ("https://ours.test", "https://ours.test/v1", "openai"),
        ("http://ours.test", "https://ours.test/v1", None),
        ("https://theirs.test", "https://ours.test/v1", None),
        ("https://theirs.test", "", None),
    ],
)
def test_a_variables_key_is_only_for_its_own_server(monkeypatch, url, named, key):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    monkeypatch.setenv("OPENAI_BASE_URL", named)
    targets.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(["--url", url], argparse.Namespace(vllm_args=[]))
    assert targets.from_arguments(args, "verify").api_key == key


def test_a_key_does_not_follow_a_redirect_to_another_server(capsys):
    with serving(api_key="k") as other, serving(moved_to=other.url) as server:
        assert main(["--url", server.url, "--api-key", "k"]) == 1
    assert "Unauthorized: None" in capsys.readouterr().err


@pytest.mark.parametrize("thought", [6000, 50_000])
def test_a_right_server_may_think_at_length(monkeypatch, thought):
    reply = openai_server._reply

    def after_thinking(behaviour, body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        if thinks and thought > body["max_tokens"]:
            return {"reasoning": "Hm", "content": None}
        return {"reasoning": "Hm" * thinks} | reply(behaviour, body)

    monkeypatch.setattr(openai_server, "_reply", after_thinking)
    for understands in (True, False):
        with serving(context=200_000, understands=understands) as server:
            checks = list(sanity.run_checks(Client(server.url), synthetic=False))
        assert all(check.outcome != "failed" for check in checks) == understands


@pytest.mark.parametrize(("unequal", "patches"), [(False, ()), (True, ("gate_up_scales",))])
def test_the_reference_reads_unequal_scales_rightly(monkeypatch, tmp_path, unequal, patches):
    write_checkpoint(model := tmp_path / "model", "tiny", unequal_scales=unequal)
    launches = stand_in_launcher.install(monkeypatch)
    SettingsFile(environment={"GLMPATCH_DISABLE": "moe"}).save(Path("settings.json"))
    target = targets.Target(tmp_path, str(model), vllm_args=["--settings", "settings.json"])
    with target.serve("stock", reference_env(target)) as server:
        assert server.label.startswith("stock vLLM")
    ((_, words),), (env,) = launches.started, launches.environments
    assert resolve(ServeArgs.parse(words, Env.read(env), model=model)).patches == patches


def test_a_dry_run_sends_nothing_and_keeps_earlier_results(monkeypatch):
    with serving(**SMALL) as server:
        words = ["--url", server.url, "--out", "out"]
        assert main(words) == 0
        before, server.requests = Path("out/verify.json").read_text(), []
        monkeypatch.setenv("DRY_RUN", "1")
        with pytest.raises(SystemExit, match="0"):
            main(words)
    assert (Path("out/verify.json").read_text(), server.requests) == (before, [])


def test_a_vllm_flag_before_the_dashes_gets_a_hint(capsys):
    with pytest.raises(SystemExit):
        main(["--model", "m", "-tp", "1"])
    assert "Those for vLLM go after --" in capsys.readouterr().err
