"""The launcher while its server runs. The server is a toy, since vLLM cannot start on a CPU."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from glmpatch.cli import main
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import demo
from glmpatch.evaluation.client import Client
from glmpatch.patching.receipt_files import writer_of
from glmpatch.serving.process import ServerStartError, free_port, launcher_command, running_server
from glmpatch.serving.registry import running_nodes
from glmpatch.serving.settings_file import SettingsFile
from support import toy_server
from support.launching import environment, launch, refusal, run, write_model
from support.processes import eventually, is_alive


class Toy:
    def __init__(self, folder):
        self.variables = toy_server.install(folder / "toy bin")
        self.model = str(write_model(folder / "my model"))

    def server(self, *args, timeout_s=60, cancel=None, **variables):
        env = self.variables | variables
        args = ["-tp", "2", *args]
        return running_server(self.model, args=args, env=env, timeout_s=timeout_s, cancel=cancel)

    @contextlib.contextmanager
    def launcher(self, *args, **variables):
        """Yields once the launcher is ready or has ended."""
        env = environment(PORT=free_port(), MODEL_PATH=self.model, **self.variables, **variables)
        argv = launcher_command(["--host", "127.0.0.1", "-tp", "2", *args])
        with subprocess.Popen(argv, env=env, stderr=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: process.poll() is not None or process.pid in ready_pids())
                yield process
            finally:
                process.terminate()

    def survivors(self):
        pids = [int(path.name) for path in Path(self.variables["TOY_PIDS"]).iterdir()]
        assert pids
        return [pid for pid in pids if is_alive(pid)]


@pytest.fixture
def toy(tmp_path):
    toy = Toy(tmp_path)
    yield toy
    assert not toy.survivors()


def ready_pids():
    return [node.pid for node in running_nodes() if node.is_ready()]


def test_a_server_is_found_wherever_temporary_files_go(toy, tmp_path, monkeypatch):
    with toy.server(TMPDIR=str(tmp_path)) as server:
        assert server.receipts()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with toy.server() as server:
        assert server.receipts()
    with pytest.raises(ServerStartError, match="not a folder"), toy.server(TMPDIR="/no/such"):
        pass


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
    assert not server._node.folder.exists()


def test_stock_gets_no_plan_and_proves_that_nothing_applied(toy):
    with toy.server(GLMPATCH="off") as server:
        entries = [receipt["patches"]["add"] for receipt in server.receipts()]
    assert [entry["state"] for entry in entries] == ["off"] * 3
    assert entries[1]["notes"] == {"plan": None}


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


@pytest.mark.parametrize(
    ("fault", "cause"), [("crash", "exit code 137"), ("idle", "launched none of its kernels")]
)
def test_a_failed_start_can_fall_back_to_stock(toy, fault, cause, capsys):
    with toy.server(GLMPATCH_FALLBACK="1", TOY_PATCHED_FAULT=fault) as server:
        assert [each["patches"]["add"]["state"] for each in server.receipts()] == ["off"] * 3
        assert f"ready on port {server.port}; FELL BACK TO stock" in server.log_path.read_text()
        assert main(["status", "--port", str(server.port)]) == 1
        assert re.search(f"FELL BACK TO STOCK: .*{cause}", capsys.readouterr().out)


def test_a_start_has_a_deadline_and_is_not_ready_before_its_receipts_pass(toy, capsys):
    port = free_port()
    variables = toy.variables | {"TOY_FAULT": "hang", "VLLM_ENGINE_READY_TIMEOUT_S": 2}
    env = environment(PORT=port, MODEL_PATH=toy.model, **variables)
    argv = launcher_command(["--host", "127.0.0.1", "-tp", "2"])
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        assert main(["ready", "--port", str(port), "--wait", "60"]) == 1
        assert "not ready in 2.5 s" in launcher.stderr.read()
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
        (folder,) = (node.folder for node in running_nodes() if node.pid == launcher.pid)
        launcher.kill()
    eventually(lambda: not toy.survivors())
    assert launcher.pid not in ready_pids()
    assert not folder.exists()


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


@pytest.mark.parametrize("fault", ["", "idle"])
def test_the_demo_starts_both_sides_or_neither(toy, tmp_path, monkeypatch, fault):
    for name, value in (toy.variables | {"TOY_FAULT": fault}).items():
        monkeypatch.setitem(demo._SIDES, "stock", demo._SIDES["stock"] | {name: value})
        monkeypatch.setitem(demo._SIDES, "patched", demo._SIDES["patched"] | {name: value})
    failure = pytest.raises(GlmpatchError, match=r"(?s)^patched: .* launched none")
    with failure if fault else contextlib.nullcontext(), contextlib.ExitStack() as stack:
        servers = demo._start_both(stack, Path(toy.model), ["-tp", "2"], tmp_path)
        states = {side: s.receipts()[1]["patches"]["add"]["state"] for side, s in servers.items()}
        assert states == {"stock": "off", "patched": "applied"}
