"""What `glmpatch serve` and launch_server.sh run: arguments, checks, the plan, then vLLM."""

import json
import os
import sys
from collections.abc import Sequence

from glmpatch.host.exits import exit_code_of
from glmpatch.host.gpus import visible_gpus
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin, settings
from glmpatch.patching.checks import IncompatibleVllmError, check_patches, installed_vllm_version
from glmpatch.serving import bundle
from glmpatch.serving.arguments import build_command, stored_variables
from glmpatch.serving.draft_lengths import with_draft_lengths
from glmpatch.serving.environment import StartRules, offline_environment, take_variables
from glmpatch.serving.obstacles import obstacle_lines, switched_off
from glmpatch.serving.start import fall_back, start, stop_grace_s, vllm_program
from glmpatch.serving.supervisor import say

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
    stop_grace_s(command)  # A dry run refuses a bad --shutdown-timeout too.
    if is_dry_run:
        if command.model.folder is None:
            say(f"{command.model.name} is not downloaded yet")
        print(json.dumps(command.argv))
        return 0

    return start(command, stock, gpus, rules, known_vllm=known_vllm, fallback=fallback)


def _help(word: str) -> int:
    if "=" not in word:
        print(_HELP)
        return 0
    if not visible_gpus():  # vLLM cannot build its parser without a platform.
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    os.execvp((program := vllm_program())[0], [*program, "serve", word])


def _check_vllm(rules: StartRules) -> tuple[bool, str | None]:
    """Whether this is the vLLM that we know, and the cause of a fallback. Stock takes any."""
    try:
        check_patches([*settings.selected(PATCHES), builtin.LOADER, builtin.RECEIPTS])
    except IncompatibleVllmError as error:
        patching = settings.patching_is_on()
        if (patching and not rules.fall_back) or installed_vllm_version() is None:
            raise
        say("unknown vLLM, so no doctor and no receipts")
        return False, fall_back(error) if patching else None
    return True, None


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: launch(sys.argv[1:])))
