"""Lets the scripts "launch" test servers, so that their own logic runs with no GPU."""

import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.optimize.collectives import COLLECTIVES
from glmpatch.evaluation.target import STOCK_WITH_SCALES
from glmpatch.plan import stalls
from support.openai_server import serving


def is_stock(env):
    return env.get("GLMPATCH") == "off" or STOCK_WITH_SCALES.items() <= env.items()


@dataclass
class Launches:
    """`stock` and `patched` are the options of each side's server."""

    stock: dict = field(default_factory=dict)
    patched: dict = field(default_factory=dict)
    started: list = field(default_factory=list)
    environments: list = field(default_factory=list)
    nodes: list = field(default_factory=list)
    running: int = 0
    room: int = 1  # for so many servers at once
    kernels: bool = True  # Whether a patched server's receipts show `moe` at work.
    # More options for a server, given its arguments and its environment.
    options_for: Callable[[list, dict], dict] = lambda args, env: {}
    refused: str | None = None  # A server that is given this argument does not start.

    @contextmanager
    def running_server(self, model, *, port=None, args=(), env=None, log_path=None):
        assert self.running < self.room, "two servers cannot share the GPUs"
        env = dict(env or {})
        side = "stock" if is_stock(os.environ | env) else "patched"
        self.environments.append(env)
        self.started.append((side, list(args)))
        if log_path:
            log_path.write_text(f"non-default args: {args}\n")
        if self.refused in args:
            raise GlmpatchError("out of memory")
        self.running += 1
        others = self.nodes
        try:
            options = {"seed": len(self.started), "root": model} | getattr(self, side)
            with serving(port or 0, **options | self.options_for(list(args), env)) as server:
                port = int(server.url.rpartition(":")[2])
                node = SimpleNamespace(port=port, problems=list)
                node.receipts = lambda: [self._receipt(side, env)]
                self.nodes = [*others, node]
                yield SimpleNamespace(url=server.url)
        finally:
            self.nodes = others
            self.running -= 1

    def _receipt(self, side, env):
        sizes = [
            {"first": 1, "last": 64, "stock": None},
            {"first": 65, "last": None, "stock": "stock is faster"},
        ]
        moe = {
            "state": "off" if side == "stock" else "applied",
            "launches": {"experts": 1} if self.kernels else {},
            "declined": [] if self.kernels else ["expert parallelism is on"],
            "notes": {"sizes": sizes} if self.kernels else {},
        }
        named = [
            op for op in Env.read(env).enable if op in COLLECTIVES and not stalls.objection(op)
        ]
        patches = dict.fromkeys(["moe", *named], moe)
        return {"version": 1, "role": "worker", "rank": 0, "pid": 1, "patches": patches}


def install(monkeypatch, **sides):
    launches = Launches(**sides)
    monkeypatch.setattr("glmpatch.evaluation.target.running_server", launches.running_server)
    monkeypatch.setattr("glmpatch.evaluation.target.running_nodes", lambda: launches.nodes)
    for name in ("GLMPATCH", "PORT", "MODEL_PATH"):
        monkeypatch.delenv(name, raising=False)
    return launches
