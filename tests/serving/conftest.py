import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from glmpatch.host.ports import free_port
from glmpatch.serving.process import launcher_command, running_server
from glmpatch.serving.registry import running_nodes
from support import toy_server
from support.launching import environment, write_model
from support.processes import eventually, is_alive

QUICK = {"host.process_group._LEFTOVER_GRACE_S": 0.05, "serving.watch._SAMPLE_S": 0.1}


class Toy:
    """The real launcher before a toy server, since vLLM cannot start on a CPU."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        self.variables = toy_server.install(folder / "toy bin")
        self.model = str(write_model(folder / "my model"))
        self.set({})

    def set(self, constants):
        self.variables["TOY_CONSTANTS"] = json.dumps(QUICK | constants)

    def server(self, *args, timeout_s=60, cancel=None, **variables):
        env = self.variables | variables
        args = ["-tp", "2", *args]
        return running_server(self.model, args=args, env=env, timeout_s=timeout_s, cancel=cancel)

    @contextlib.contextmanager
    def launcher(self, *args, output=None, wait=True, **variables):
        """With PORT and MODEL_PATH alone. Yields once the launcher is ready or has ended."""
        env = environment(
            **{"PORT": free_port(), "MODEL_PATH": self.model} | self.variables | variables
        )
        argv = launcher_command(["--host", "127.0.0.1", "-tp", "2", *args])
        with (
            self.log.open("wb") as log,
            subprocess.Popen(argv, env=env, stdout=output or log, stderr=output or log) as process,
        ):
            try:
                if wait:
                    self.settled(process)
                yield process
            finally:
                process.terminate()

    def settled(self, launcher):
        """Its node once that is ready, or None once it has ended."""
        eventually(lambda: launcher.poll() is not None or self.node(launcher))
        return self.node(launcher)

    def node(self, launcher):
        return next((n for n in running_nodes() if n.pid == launcher.pid and n.is_ready()), None)

    def pids(self):
        return list(Path(self.variables["TOY_PIDS"]).iterdir())

    def tries(self):
        return sum(path.read_text() == "server" for path in self.pids())

    def survivors(self):
        assert self.pids()
        return [path.name for path in self.pids() if is_alive(int(path.name))]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    toy = Toy(tmp_path)
    yield toy
    assert not toy.survivors()
