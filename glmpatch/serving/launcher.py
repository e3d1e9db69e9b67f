"""What `glmpatch serve` and launch_server.sh run: arguments, checks, the plan, then vLLM."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.host.gpus import Gpu, visible_gpus
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin, settings
from glmpatch.patching.checks import IncompatibleVllmError, check_patches, installed_vllm_version
from glmpatch.patching.receipt_files import writer_of
from glmpatch.serving import bundle, flags, preflight, registry
from glmpatch.serving.arguments import ServeCommand, build_command, stored_variables
from glmpatch.serving.draft_lengths import with_draft_lengths
from glmpatch.serving.environment import StartRules, offline_environment, take_variables
from glmpatch.serving.obstacles import obstacle_lines, switched_off
from glmpatch.serving.supervisor import StartError, exit_on_signals, is_healthy, say, supervise

_HELP = """\
usage: glmpatch serve [MODEL] [ARGUMENT ...]
       PORT=8000 MODEL_PATH=MODEL bash launch_server.sh [ARGUMENT ...]

Serves GLM-5.2 NVFP4 with vLLM and glmpatch. MODEL is a folder, or a hub id that is in the cache.

Every argument of `vllm serve` is taken, and wins over the defaults. Besides:
  --port N, --model MODEL   in place of PORT and MODEL_PATH
  --settings FILE           what `glmpatch optimize` wrote: the file, or its folder
  --config FILE             arguments in YAML, as for `vllm serve`
  --spec-tokens N           a fixed number of MTP's drafts
  --no-enable-mtp           no speculation
  --help=all, --help=WORD   vLLM's own help

Variables:
  DRY_RUN=1                 print the command, and which patches it switches off; needs no GPU
  GLMPATCH=off              serve stock vLLM with the same settings
  GLMPATCH_REQUIRE=moe,...  fail unless these patches are at work
  GLMPATCH_FALLBACK=1       serve stock vLLM if the patched server does not come up
  GLMPATCH_DOCTOR=off       skip the doctor"""
_STOP_GRACE_S = 25


def launch(words: Sequence[str]) -> int:
    os.environ.update(offline_environment())
    if asked := [word for word in words if word == "-h" or word.startswith("--help")]:
        return _help(asked[0])
    if stale := bundle.staleness():
        say(f"warning: {stale}")
    take_variables(stored_variables(words))
    rules = StartRules.from_environment(PATCHES)
    is_dry_run = settings.switch("DRY_RUN", default=False)
    known_vllm, fallback = _check_vllm(rules)
    # What is free during a dry run says nothing about the start.
    gpus = [gpu._replace(free_bytes=None) if is_dry_run else gpu for gpu in visible_gpus()]
    stock = build_command(words, os.environ, refuse_unknown=known_vllm, gpus=gpus)
    command = with_draft_lengths(stock, gpus, os.environ)
    patches = [patch.name for patch in settings.selected(PATCHES)]
    obstacles = switched_off(command, patches, gpus, os.environ)
    for line in (*command.notes, *obstacle_lines(obstacles)):
        say(line)
    rules.check(command, patches, obstacles)
    grace_s = _STOP_GRACE_S + flags.integer(command.flags, "--shutdown-timeout", 0, least=0)
    if is_dry_run:
        if command.model.folder is None:
            say(f"{command.model.name} is not downloaded yet")
        print(json.dumps(command.argv))
        return 0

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
            return _serve(command, stock, node, rules, grace_s)


def _serve(
    patched: ServeCommand,
    stock: ServeCommand,
    node: registry.Node,
    rules: StartRules,
    grace_s: float,
) -> int:
    def start(*, may_fall_back: bool) -> int:
        command = patched if settings.patching_is_on() else stock
        return supervise(
            [*_vllm_program(), *command.argv[1:]],
            node,
            _readiness(node),
            grace_s=grace_s,
            deadline_s=rules.deadline_s,
            required=rules.required,
            early_exit_raises=may_fall_back,
        )

    if rules.fall_back and settings.patching_is_on():
        try:
            return start(may_fall_back=True)
        except StartError as error:
            node.mark_fallback(_fall_back(error))
    return start(may_fall_back=False)


def _fall_back(cause: GlmpatchError) -> str:
    say(f"the patched server did not come up: {cause}")
    say("FALLING BACK TO STOCK vLLM, as GLMPATCH_FALLBACK asks. No patch will be at work.")
    os.environ["GLMPATCH"] = "off"
    return str(cause)


def _help(word: str) -> int:
    if "=" not in word:
        print(_HELP)
        return 0
    if not visible_gpus():  # vLLM cannot build its parser without a platform.
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    os.execvp((program := _vllm_program())[0], [*program, "serve", word])


def _check_vllm(rules: StartRules) -> tuple[bool, str | None]:
    """Whether this is the vLLM that we know, and the cause of a fallback. Stock takes any."""
    try:
        check_patches([*settings.selected(PATCHES), builtin.LOADER, builtin.RECEIPTS])
    except IncompatibleVllmError as error:
        patching = settings.patching_is_on()
        if (patching and not rules.fall_back) or installed_vllm_version() is None:
            raise
        say("unknown vLLM, so no doctor and no receipts")
        return False, _fall_back(error) if patching else None
    return True, None


def _prepare(command: ServeCommand, gpus: Sequence[Gpu], rules: StartRules) -> None:
    # Imported late, so that a dry run and the quick checks do not wait for them.
    from glmpatch.serving.doctor import check_command
    from glmpatch.serving.planning import plan_for_command

    check_command(command, gpus)
    if settings.patching_is_on() and (plan := plan_for_command(command, rules.required)):
        os.environ["GLMPATCH_PLAN"] = str(plan)


def _vllm_program() -> list[str]:
    found = shutil.which("vllm")
    return [found] if found else [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _readiness(node: registry.Node) -> Callable[[], bool]:
    if (host := node.host) and (port := node.port):
        return lambda: is_healthy(host, port, tls=node.tls)
    # A headless node shows no sign of being up but its receipts.
    return lambda: set(map(writer_of, node.receipts())) >= set(node.writers)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: launch(sys.argv[1:])))
