"""What follows a dry run: claims the port, registers, prepares, serves and falls back."""

import os
import shutil
import sys
from collections.abc import Callable

from glmpatch.envs import PLAN
from glmpatch.errors import GlmpatchError
from glmpatch.patching.receipt_files import writer_of
from glmpatch.serving import preflight, registry
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.supervisor import StartError, exit_on_signals, is_healthy, say, supervise

_STOP_GRACE_S = 25


def start(config: ServeConfig, *, known_vllm: bool, fallback: str | None) -> int:
    """Returns the server's exit code. `fallback` says why it is stock from the outset."""
    config.model.require_folder()
    ranks, address = config.ranks, config.address
    writers = [*(["engine"] if address else []), *(f"rank {rank}" for rank in ranks)]
    exit_on_signals()
    with preflight.claimed(address):
        preflight.check_gpus(len(ranks), len(config.gpus))
        with registry.registered(
            port=address[1] if address else None,
            cluster=config.cluster,
            writers=writers if known_vllm else [],
            patches=list(config.patches),
            host=address[0] if address else None,
            tls=bool(config.args.ssl_certfile),
        ) as node:
            if fallback:
                node.mark_fallback(fallback)
            return _serve(_prepared(config) if known_vllm else config, node)


def _serve(config: ServeConfig, node: registry.Node) -> int:
    def attempt(config: ServeConfig, *, may_fall_back: bool) -> int:
        with config.command() as argv:
            return supervise(
                [*vllm_program(), *argv[1:]],
                node,
                _readiness(node),
                environment=config.environ(),
                grace_s=_STOP_GRACE_S + config.args.shutdown_timeout,
                deadline_s=config.deadline_s,
                required=config.env.require,
                early_exit_raises=may_fall_back,
            )

    if config.env.fallback and config.env.patching:
        try:
            return attempt(config, may_fall_back=True)
        except StartError as error:
            node.mark_fallback(fall_back(error))
            config = config.stock()
    return attempt(config, may_fall_back=False)


def fall_back(cause: GlmpatchError) -> str:
    say(f"the patched server did not come up: {cause}")
    say("FALLING BACK TO STOCK vLLM. No patch will be at work.")
    return str(cause)


def _prepared(config: ServeConfig) -> ServeConfig:
    # Imported late, so that a dry run and the quick checks do not wait for them.
    from glmpatch.serving.doctor import check_config
    from glmpatch.serving.planning import plan_for_command

    check_config(config)
    os.environ.update(config.environ())  # The tuner and its children read this process's.
    if config.env.patching and (plan := plan_for_command(config)):
        return config.with_env(config.env.updated({PLAN: str(plan)}))
    return config


def vllm_program() -> list[str]:
    found = shutil.which("vllm")
    return [found] if found else [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _readiness(node: registry.Node) -> Callable[[], bool]:
    if (host := node.host) and (port := node.port):
        return lambda: is_healthy(host, port, tls=node.tls)
    # A headless node shows no sign of being up but its receipts.
    return lambda: set(map(writer_of, node.receipts())) >= set(node.writers)
