"""Runs the launcher in a container, and ends the container as soon as it stops being useful."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from glmpatch.cloud import attempts
from glmpatch.envs import REQUIRE, START_S
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.host.gpus import NODE_GPUS, visible_gpus
from glmpatch.host.process_group import process_group
from glmpatch.ops import OPS
from glmpatch.serving import planning
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from glmpatch.serving.process import launcher_command, launcher_environment
from glmpatch.serving.registry import running_nodes

_STOP_GRACE_S = 20  # Modal kills a container 30 s after it asks it to stop.
_POLL_S = 0.2


@dataclass
class Node:
    """`end(exit code)` is called, from another thread, once the server has been stopped.

    The stall limit exceeds the prefill of a million tokens, during which no token is generated.
    """

    model: Path
    port: int
    args: Sequence[str]
    end: Callable[[int], object]
    start_limit_s: float
    lifetime_s: float
    probe_every_s: float = 30
    stall_limit_s: float = 300
    _stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _stopping: threading.Event = field(default_factory=threading.Event)

    def start(self) -> None:
        """Return once the launcher has checked every receipt; raise as soon as it ends."""
        self._began = time.monotonic()
        # The launcher must leave time for a second try within this limit, not within its own.
        environment = {START_S: f"{self.start_limit_s:.0f}"}
        environment |= launcher_environment(str(self.model), self.port)
        self._launcher = self._stack.enter_context(
            process_group(launcher_command(self.args), environment, grace_s=_STOP_GRACE_S)
        )
        try:
            while not any(n.pid == self._launcher.pid and n.is_ready() for n in running_nodes()):
                if (code := self._launcher.poll()) is not None:
                    raise GlmpatchError(f"The server ended with exit code {code} while starting.")
                if time.monotonic() - self._began > self.start_limit_s:
                    raise GlmpatchError(f"The server was not ready in {self.start_limit_s:g} s.")
                time.sleep(_POLL_S)
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._stack.close()

    def _watch(self) -> None:
        code, reason = 1, "the watchdog failed"
        try:
            code, reason = self._wait_for_the_end()
        finally:
            if not self._stopping.is_set():
                print(f"glmpatch: ending this container: {reason}", file=sys.stderr, flush=True)
                try:
                    self.stop()
                finally:
                    self.end(code)

    def _wait_for_the_end(self) -> tuple[int, str]:
        client = Client(f"http://127.0.0.1:{self.port}", timeout_s=self.probe_every_s)
        alive_at = probed_at = time.monotonic()
        generated = 0
        while not self._stopping.wait(_POLL_S):
            now = time.monotonic()
            if (code := self._launcher.poll()) is not None:
                return 1, f"the server ended with exit code {code}"
            if now - self._began > self.lifetime_s:
                return 0, "its time is up (GLMPATCH_MODAL_HOURS)"
            if now - alive_at > self.stall_limit_s:
                return 1, f"no token was generated for {self.stall_limit_s:g} s"
            if now - probed_at > self.probe_every_s:
                # On a busy server a probe would queue, so others' tokens count as a sign of life.
                before, generated = generated, client.counters()["vllm:generation_tokens_total"]
                if generated > before > 0 or _generates(client):
                    alive_at = time.monotonic()
                probed_at = time.monotonic()
        return 0, "it was asked to stop"


def _generates(client: Client) -> bool:
    try:
        return bool(
            client.json("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).get("choices")
        )
    except ServerError:
        return False


def start_unless_it_keeps_failing(node: Node, record: Path, commit: Callable[[], None]) -> None:
    """Modal restarts a crashed container for ever, and each try would load the weights again.

    `record` belongs to one deployment, and counts its failed starts in a row.
    """
    advice = "Mend the cause and deploy again, or run: modal app stop glmpatch"
    attempts.begin_attempt(record, commit, advice)
    try:
        node.start()
        record.unlink()
    except KeyboardInterrupt:  # Modal has asked it to stop, which is no fault of the start.
        attempts.end_attempt(record, None)
        raise
    except Exception as error:
        attempts.end_attempt(record, str(error) or repr(error))
        raise
    finally:
        commit()  # Also keeps what the start compiled.


def make_plan(model: Path, args: Sequence[str]) -> None:
    """Tune on one GPU what the launcher, given the same arguments, would tune on the node."""
    config = resolve(ServeArgs.parse(args, model=model), visible_gpus() * NODE_GPUS)
    # The trial of the others needs the whole node, and so waits for its first start.
    ops = {name for name, op in OPS.items() if not op.exchanges}
    required = [name for name in config.env.require if name in ops]
    config = config.with_env(config.env.updated({REQUIRE: ",".join(required)}))
    if ops & {*config.patches} - {*config.unsupported} and not planning.plan_for_command(config):
        raise GlmpatchError("No plan could be made; the reason is above.")
