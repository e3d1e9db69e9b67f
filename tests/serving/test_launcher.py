"""launch_server.sh up to the moment it would start vLLM, and one real start on a GPU."""

import http.server
import json
import re
import socket
import ssl
import subprocess
import sys
import threading

import pytest

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import demo
from glmpatch.evaluation.client import Client
from glmpatch.patches import PATCHES
from glmpatch.serving import start
from glmpatch.serving.preflight import claimed
from glmpatch.serving.process import free_port, running_server
from glmpatch.serving.ready import is_up
from glmpatch.serving.registry import Node
from support.configuring import resolved
from support.launching import altered_vllm, launch, printed_json, refusal, run, write_model


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "it's a $model; *")


def test_a_dry_run_prints_only_the_argv_and_imports_no_torch(model):
    result = launch("--seed", "1", DRY_RUN=1, PORT=80, MODEL_PATH=model, PYTHONPROFILEIMPORTTIME=1)
    argv = printed_json(result)
    assert result.stdout.count("\n") == 1
    assert argv[:5] == ["vllm", "serve", str(model), "--port", "80"]
    assert argv[-2:] == ["--seed", "1"]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "vllm", "triton"}


def test_missing_settings_are_named(model):
    assert "PORT is not set" in refusal(launch(MODEL_PATH=model))
    assert "MODEL_PATH is not set" in refusal(launch(PORT=80))
    assert "DRY_RUN must be" in refusal(launch(PORT=80, MODEL_PATH=model, DRY_RUN="perhaps"))


def test_a_python_that_is_too_old_is_named_and_vllms_own_is_preferred(model, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    old = "import sys; sys.version_info = (3, 10, 14); exec(sys.argv[-1])"
    scripts = {
        "python3": f'#!/bin/sh\nexec "{sys.executable}" -c "{old}" "$@"',
        "vllm": "#!/bin/sh",
    }
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    variables = {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": model, "PATH": f"{folder}:/usr/bin:/bin"}
    assert "Python 3.11 or later" in refusal(launch(**variables))
    (folder / "vllm").write_text(f"#!{sys.executable}\n")
    assert printed_json(launch(**variables))[0] == "vllm"


def test_help_needs_neither_a_gpu_nor_a_model():
    result = launch("--help", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (0, "")
    assert "GLMPATCH_REQUIRE" in result.stdout


def test_a_dry_run_names_what_the_arguments_switch_off(model):
    variables = {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": model}
    result = launch("-ep", **variables)
    assert result.stdout.count("\n") == 1
    assert re.search("glmpatch: moe will stay stock: --enable-expert-parallel", result.stderr)
    assert not resolved(model).unsupported
    assert "--tensor-parallel-size 4 " in resolved(model, "-tp 4").unsupported["sparse_mla"]
    recipe = resolved(model, "--moe-runner-backend flashinfer_cutlass")
    assert "--moe-backend flashinfer_cutlass " in recipe.unsupported["moe"]
    assert not resolved(model, "-ep", GLMPATCH="off").unsupported
    with pytest.raises(GlmpatchError, match="moe, which will not run: --enable-expert-parallel"):
        resolved(model, "-ep", GLMPATCH_REQUIRE="moe")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"VLLM_ENGINE_READY_TIMEOUT_S": "1h"}, "whole number of seconds, not '1h'"),
        ({"GLMPATCH_START_S": "45m"}, "whole number of seconds, not '45m'"),
        ({"GLMPATCH_REQUIRE": "mo"}, "no such patch: mo."),
        ({"GLMPATCH_REQUIRE": "moe", "GLMPATCH": "off"}, "moe, which will not run: it is switched"),
        ({"GLMPATCH_REQUIRE": "moe", "GLMPATCH_FALLBACK": "1"}, "Set only one"),
        ({"GLMPATCH_FALLBACK": "1"}, "on one node only"),
    ],
)
def test_rules_that_cannot_hold_are_refused_before_the_start(model, variables, message):
    with pytest.raises(GlmpatchError, match=re.escape(message)):
        resolved(model, "--nnodes 2", **variables)


def test_a_claimed_port_is_refused_until_the_claim_ends():
    address = ("127.0.0.1", free_port())
    with claimed(address), pytest.raises(GlmpatchError, match="in use by the launcher"):
        claimed(address).__enter__()
    with claimed(address):
        pass


def test_a_probe_that_is_lent_the_servers_own_port_leaves_it_free(monkeypatch):
    address, connect = ("127.0.0.1", free_port()), socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *_: connect(address, 2, address))
    assert not is_up(Node("", 0, address[1], None, [], [], host=address[0]))
    socket.create_server(address).close()


def test_a_probe_speaks_tls_to_a_certificate_of_any_name(tmp_path):
    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(statuses.pop(0))

    statuses, pem = [503, 401], tmp_path / "pem"
    argv = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=elsewhere"]
    subprocess.run([*argv, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with http.server.HTTPServer(("127.0.0.1", 0), Health) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        node = Node("", 0, server.server_port, None, [], [], host="0.0.0.0", tls=True)
        for is_expected in (False, True):
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert is_up(node) == is_expected


def test_only_the_doctors_findings_stop_a_start(model, monkeypatch, capsys):
    def unreadable(*_):
        raise PermissionError("FlashInfer's cache")

    with pytest.raises(GlmpatchError, match="this start would fail"):
        start._ask_the_doctor(resolved(model, "--ssl-certfile absent.pem"))
    monkeypatch.setattr("glmpatch.serving.doctor.checks.check_flashinfer", unreadable)
    start._ask_the_doctor(resolved(model))
    assert "could not finish: PermissionError" in capsys.readouterr().err


def test_a_busy_port_matters_unless_headless(model):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        variables = {"PORT": port, "MODEL_PATH": model, "CUDA_VISIBLE_DEVICES": ""}
        assert f"PORT {port}: Address already in use" in refusal(
            launch("--host", "127.0.0.1", **variables)
        )
        assert "needs 4 and has 0" in refusal(launch("--headless", "--nnodes", "2", **variables))


def test_too_few_gpus(model):
    variables = {"PORT": free_port(), "MODEL_PATH": model, "CUDA_VISIBLE_DEVICES": ""}
    assert "needs 8 and has 0" in refusal(launch("--host", "127.0.0.1", **variables))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("_version.py", "'0.35.0'", "'0.36.1'"), "found vLLM 0.36.1"),
        (
            ("v1/worker/gpu_worker.py", "_warm_up_model(self)", "_warm_up_model(self, sizes)"),
            "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model takes (self, sizes)",
        ),
    ],
)
def test_another_vllm_is_served_stock_unless_the_start_is_strict(model, tmp_path, change, message):
    path = altered_vllm(tmp_path, *change)
    variables = {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": model, "PYTHONPATH": path}
    assert refusal(launch(GLMPATCH_FALLBACK=0, **variables)).count(message) == 1
    assert printed_json(launch("--new-flag", GLMPATCH="off", **variables))[-1] == "--new-flag"
    assert "FALLING BACK" in launch(**variables).stderr


def test_status_lists_each_patch():
    result = run([sys.executable, "-m", "glmpatch", "status", "--json"])
    report = json.loads(result.stdout)
    assert (result.returncode, report["vllm"], report["error"]) == (0, "0.35.0", None)
    assert {name: entry["state"] for name, entry in report["patches"].items()} == {
        patch.name: "on" if patch.default_on else "off" for patch in PATCHES
    }


@pytest.mark.gpu
def test_serves_mini_rank_with_both_kernels(tmp_path):
    write_checkpoint(tmp_path, "mini-rank")
    with running_server(str(tmp_path), args=demo._SERVER_ARGUMENTS, timeout_s=900) as server:
        body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
        answer = Client(server.url).json("/v1/completions", body)
        (worker,) = (each for each in server.receipts() if each["role"] == "worker")
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("glm-5.2-nvfp4", 8)
    for name in ("moe", "sparse_mla"):
        assert worker["patches"][name]["launches"], worker["patches"][name]["declined"]
