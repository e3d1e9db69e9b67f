"""What submission/launch_server.sh runs: arguments, checks, the plan, then `vllm serve`."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence

from glmpatch.host.exits import exit_code_of
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin, settings
from glmpatch.patching.checks import IncompatibleVllmError, check_patches, installed_vllm_version
from glmpatch.patching.receipt_files import writer_of
from glmpatch.serving import flags, preflight, registry
from glmpatch.serving.arguments import ServeCommand, build_command
from glmpatch.serving.supervisor import exit_on_signals, is_healthy, supervise

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM's own 600 s is too short for a cold load of 430 GiB.
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
}
_STOP_GRACE_S = 25


def launch(words: Sequence[str]) -> int:
    for variable, value in _ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    if any(word == "-h" or word.startswith("--help") for word in words):
        os.execvp((program := _vllm_program())[0], [*program, "serve", *words])

    patches = [patch.name for patch in settings.selected(PATCHES)]
    known_vllm = _check_vllm()
    command = build_command(words, os.environ, refuse_unknown=known_vllm)
    ranks, address = command.ranks, command.address
    grace_s = _STOP_GRACE_S + flags.integer(command.flags, "--shutdown-timeout", 0, least=0)
    if settings.switch("DRY_RUN", default=False):
        if command.model.folder is None:
            print(f"glmpatch: {command.model.name} is not downloaded yet", file=sys.stderr)
        print(json.dumps(command.argv))
        return 0

    command.model.require_folder()
    if address:
        preflight.check_port(*address)
    preflight.check_gpus(len(ranks))
    writers = [*(["engine"] if address else []), *(f"rank {rank}" for rank in ranks)]
    exit_on_signals()
    with registry.registered(
        port=address[1] if address else None,
        cluster=command.cluster,
        writers=writers if known_vllm else [],
        patches=patches,
    ) as node:
        if known_vllm:
            _prepare(command)
        argv = [*_vllm_program(), *command.argv[1:]]
        return supervise(argv, node, _readiness(command, node), grace_s=grace_s)


def _check_vllm() -> bool:
    """Whether this is the vLLM that we know. With GLMPATCH=off, any other will do."""
    try:
        check_patches([*settings.selected(PATCHES), builtin.LOADER, builtin.RECEIPTS])
    except IncompatibleVllmError:
        if settings.patching_is_on() or installed_vllm_version() is None:
            raise
        print("glmpatch: unknown vLLM, so no doctor and no receipts", file=sys.stderr)
        return False
    return True


def _prepare(command: ServeCommand) -> None:
    # Imported late, so that a dry run and the quick checks do not wait for them.
    from glmpatch.serving.doctor import check_before_launch
    from glmpatch.tuning import ensure_plan

    folder = command.model.require_folder()
    check_before_launch(folder, command.argv)
    if settings.patching_is_on() and (plan := ensure_plan(folder, command.argv)):
        os.environ["GLMPATCH_PLAN"] = str(plan)


def _vllm_program() -> list[str]:
    found = shutil.which("vllm")
    return [found] if found else [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _readiness(command: ServeCommand, node: registry.Node) -> Callable[[], bool]:
    if address := command.address:
        tls = flags.has(command.flags, "--ssl-certfile")
        return lambda: is_healthy(*address, tls=tls)
    # A headless node shows no sign of being up but its receipts.
    deadline = time.monotonic() + int(os.environ["VLLM_ENGINE_READY_TIMEOUT_S"])
    return lambda: (
        time.monotonic() > deadline or set(map(writer_of, node.receipts())) >= set(node.writers)
    )


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: launch(sys.argv[1:])))
