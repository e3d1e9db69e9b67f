"""The launcher while its server runs. The server is a toy, since vLLM cannot start on a CPU."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from glmpatch.cli import main
from glmpatch.evaluation.client import Client
from glmpatch.patching.receipt_reports import writer_of
from glmpatch.serving.process import ServerStartError, free_port, launcher_command
from glmpatch.serving.registry import running_nodes
from glmpatch.serving.settings_file import SettingsFile
from support.launching import environment, launch, refusal, run
from support.processes import eventually


def test_a_server_is_found_whatever_becomes_of_the_temporary_folder(toy):
    with toy.server() as server:
        shutil.rmtree(os.environ["TMPDIR"])
        assert main(["ready", "--port", str(server.port)]) == 0
    with toy.server(TMPDIR="/no/such") as server:
        assert len(server.receipts()) == 3 and not running_nodes()


def test_one_process_may_be_both_the_engine_and_its_rank(toy):
    with toy.server("-tp", "1") as server:
        assert list(map(writer_of, server.receipts())) == ["engine", "rank 0"]


def test_a_server_shows_its_receipts_and_holds_its_port(toy):
    with toy.server() as server:
        engine, *workers = server.receipts()
        assert list(map(writer_of, [engine, *workers])) == ["engine", "rank 0", "rank 1"]
        assert workers[1]["patches"]["add"]["notes"] == {"plan": "the plan"}
        Client(server.url).request("/later")
        eventually(lambda: "/later" in server.receipts()[0]["patches"]["add"]["launches"])

        status = run([sys.executable, "-m", "glmpatch", "status", "--port", server.port])
        assert status.returncode == 0
        summary = "NO kernel of glmpatch is at work; other patches: add\n"
        assert f"ready on port {server.port}; {summary}" in server.log_path.read_text()
        assert f"ready; {summary}" in status.stdout
        assert main(["ready", "--port", str(server.port)]) == 0
        assert "add [rank 0, rank 1]: applied;" in status.stdout
        assert "launched adder x1" in status.stdout
        assert "is in use" in refusal(launch(PORT=server.port, MODEL_PATH=toy.model))
    assert server.exit_code() == 40 + signal.SIGTERM
    assert not running_nodes()


def test_stock_gets_no_plan_and_proves_that_nothing_applied(toy):
    with toy.server(GLMPATCH="off") as server:
        entries = [receipt["patches"]["add"] for receipt in server.receipts()]
    assert [entry["state"] for entry in entries] == ["off"] * 3
    assert entries[1]["notes"] == {"plan": None}
    phases = "checks,tuning,imports,setting up,loading weights,profiling,warm-up,API server"
    assert list(server.phases) == phases.split(",") and min(server.phases.values()) > 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("silent", "rank 1 left no receipt"),
        ("unpatched", "rank 1 lacks patch add"),
        ("idle", "rank 1 chose patch add but launched none of its kernels"),
        ("crash", "exit code 137. From its log:\nValueError: the cause"),
    ],
)
def test_a_bad_start_fails_with_its_cause(toy, fault, message):
    with pytest.raises(ServerStartError, match=message), toy.server(TOY_FAULT=fault):
        pass


def test_a_required_patch_must_be_at_work(toy):
    with (
        pytest.raises(ServerStartError, match=r"(?s)add: idle: every size.*REQUIRE names add"),
        toy.server(GLMPATCH_REQUIRE="add", TOY_FAULT="declined"),
    ):
        pass
    with toy.server(GLMPATCH_REQUIRE="add") as server:
        assert server.exit_code() is None


def test_a_start_has_a_deadline_and_is_not_ready_before_its_receipts_pass(toy, capsys):
    port = free_port()
    variables = toy.variables | {"TOY_FAULT": "hang", "VLLM_ENGINE_READY_TIMEOUT_S": 1}
    env = environment(PORT=port, MODEL_PATH=toy.model, **variables)
    argv = launcher_command(["--host", "127.0.0.1", "-tp", "2"])
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        assert main(["ready", "--port", str(port), "--wait", "60"]) == 1
        assert "not ready in 1.25 s" in launcher.stderr.read()
    assert launcher.returncode == 1
    assert "not ready: the launcher has ended" in capsys.readouterr().err


def test_a_settings_file_chooses_the_patches(toy, tmp_path):
    SettingsFile(environment={"GLMPATCH": "off"}).save(tmp_path / "settings.json")
    with toy.server("--settings", str(tmp_path)) as server:
        assert [each["patches"]["add"]["state"] for each in server.receipts()] == ["off"] * 3


def test_a_start_can_be_given_up(toy):
    cancel = threading.Event()
    pids = Path(toy.variables["TOY_PIDS"])
    threading.Thread(target=lambda: (eventually(lambda: any(pids.iterdir())), cancel.set())).start()
    with (
        pytest.raises(ServerStartError, match="cancelled"),
        toy.server(cancel=cancel, TOY_FAULT="hang"),
    ):
        pass
    with pytest.raises(ServerStartError, match="not ready in 0 s"), toy.server(timeout_s=0):
        pass


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_server_and_its_exit_code_comes_back(toy, number):
    with toy.launcher() as launcher:
        launcher.send_signal(number)
        assert launcher.wait() == 40 + number


def test_nothing_outlives_a_killed_launcher(toy):
    with toy.launcher() as launcher:
        launcher.kill()
    eventually(lambda: not toy.survivors())
    assert not running_nodes()


def test_the_first_node_sees_the_ranks_of_the_others(toy):
    cluster = ["--nnodes", "2", "--master-port", str(os.getpid() % 60000 + 1)]
    with toy.launcher(*cluster, "--node-rank", "1", "--headless") as headless:
        assert headless.poll() is None
        with toy.server(*cluster) as server:
            assert list(map(writer_of, server.receipts())) == ["engine", "rank 0", "rank 1"]


@pytest.mark.parametrize("fault", ["unpatched", "silent"])
def test_a_headless_node_answers_for_its_own_ranks(toy, fault):
    variables = {"TOY_FAULT": fault, "VLLM_ENGINE_READY_TIMEOUT_S": 2 if fault == "silent" else 600}
    with toy.launcher("--nnodes", "2", "--node-rank", "1", "--headless", **variables) as headless:
        assert headless.wait() == 1
