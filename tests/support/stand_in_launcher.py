"""Lets the scripts "launch" test servers, so that their own logic runs with no GPU."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from glmpatch.errors import GlmpatchError
from support.openai_server import serving


@dataclass
class Launches:
    """`stock` and `patched` are the options of each side's server."""

    stock: dict = field(default_factory=dict)
    patched: dict = field(default_factory=dict)
    started: list = field(default_factory=list)
    running: int = 0
    refused: str | None = None  # A server that is given this argument does not start.

    @contextmanager
    def running_server(self, model, *, port=None, args=(), env=None, log_path=None):
        assert not self.running, "two servers cannot share the GPUs"
        side = "stock" if (env or {}).get("GLMPATCH") == "off" else "patched"
        self.started.append((side, list(args)))
        if self.refused in args:
            raise GlmpatchError("out of memory")
        self.running += 1
        try:
            options = {"seed": len(self.started), "root": model} | getattr(self, side)
            with serving(port or 0, **options) as server:
                yield SimpleNamespace(url=server.url)
        finally:
            self.running -= 1


def install(monkeypatch, **sides):
    launches = Launches(**sides)
    monkeypatch.setattr("glmpatch.evaluation.target.running_server", launches.running_server)
    for name in ("GLMPATCH", "PORT", "MODEL_PATH"):
        monkeypatch.delenv(name, raising=False)
    return launches
