"""What follows a dry run: claims the port, registers, prepares, serves and falls back."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import Gpu
from glmpatch.patches import PATCHES
from glmpatch.patching import settings
from glmpatch.patching.receipt_files import writer_of
from glmpatch.serving import flags, preflight, registry
from glmpatch.serving.arguments import ServeCommand
from glmpatch.serving.environment import StartRules
from glmpatch.serving.supervisor import StartError, exit_on_signals, is_healthy, say, supervise

_STOP_GRACE_S = 25


def start(
    command: ServeCommand,
    stock: ServeCommand,
    gpus: Sequence[Gpu],
    rules: StartRules,
    *,
    known_vllm: bool,
    fallback: str | None,
) -> int:
    """Returns the server's exit code. `fallback` says why it is stock from the outset."""
    patches = [patch.name for patch in settings.selected(PATCHES)]
    command.model.require_folder()
    ranks, address = command.ranks, command.address
    writers = [*(["engine"] if address else []), *(f"rank {rank}" for rank in ranks)]
    exit_on_signals()
    with preflight.claimed(address):
        preflight.check_gpus(len(ranks), len(gpus))
        with registry.registered(
            port=address[1] if address else None,
            cluster=command.cluster,
            writers=writers if known_vllm else [],
            patches=patches,
            host=address[0] if address else None,
            tls=flags.has(command.flags, "--ssl-certfile"),
        ) as node:
            if fallback:
                node.mark_fallback(fallback)
            if known_vllm:
                _prepare(command, gpus, rules)
            return _serve(command, stock, node, rules, stop_grace_s(command))


def stop_grace_s(command: ServeCommand) -> float:
    return _STOP_GRACE_S + flags.integer(command.flags, "--shutdown-timeout", 0, least=0)


def _serve(
    patched: ServeCommand,
    stock: ServeCommand,
    node: registry.Node,
    rules: StartRules,
    grace_s: float,
) -> int:
    def attempt(*, may_fall_back: bool) -> int:
        command = patched if settings.patching_is_on() else stock
        return supervise(
            [*vllm_program(), *command.argv[1:]],
            node,
            _readiness(node),
            grace_s=grace_s,
            deadline_s=rules.deadline_s,
            required=rules.required,
            early_exit_raises=may_fall_back,
        )

    if rules.fall_back and settings.patching_is_on():
        try:
            return attempt(may_fall_back=True)
        except StartError as error:
            node.mark_fallback(fall_back(error))
    return attempt(may_fall_back=False)


def fall_back(cause: GlmpatchError) -> str:
    say(f"the patched server did not come up: {cause}")
    say("FALLING BACK TO STOCK vLLM, as GLMPATCH_FALLBACK asks. No patch will be at work.")
    os.environ["GLMPATCH"] = "off"
    return str(cause)


def _prepare(command: ServeCommand, gpus: Sequence[Gpu], rules: StartRules) -> None:
    # Imported late, so that a dry run and the quick checks do not wait for them.
    from glmpatch.serving.doctor import check_command
    from glmpatch.serving.planning import plan_for_command

    check_command(command, gpus)
    if settings.patching_is_on() and (plan := plan_for_command(command, rules.required)):
        os.environ["GLMPATCH_PLAN"] = str(plan)


def vllm_program() -> list[str]:
    found = shutil.which("vllm")
    return [found] if found else [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _readiness(node: registry.Node) -> Callable[[], bool]:
    if (host := node.host) and (port := node.port):
        return lambda: is_healthy(host, port, tls=node.tls)
    # A headless node shows no sign of being up but its receipts.
    return lambda: set(map(writer_of, node.receipts())) >= set(node.writers)
