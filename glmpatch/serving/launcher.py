"""What `glmpatch serve` and launch_server.sh run: arguments, checks, the plan, then vLLM."""

import json
import os
import sys
from collections.abc import Sequence

from glmpatch.envs import Env
from glmpatch.host.exits import exit_code_of, say
from glmpatch.host.gpus import visible_gpus
from glmpatch.patches import PATCHES
from glmpatch.patching.checks import IncompatibleVllmError, check_patches, installed_vllm_version
from glmpatch.serving import bundle
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import HOOKS, ServeConfig, resolve
from glmpatch.serving.environment import offline_environment, use_own_venv
from glmpatch.serving.start import start, vllm_program
from glmpatch.serving.unsupported import unsupported_lines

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
  --no-FLAG                 leave a default out, as in --no-reasoning-parser
  --help=all, --help=WORD   vLLM's own help

Variables:
  DRY_RUN=1                 print the command, and which patches it switches off; needs no GPU
  GLMPATCH=off              serve stock vLLM with the same settings
  GLMPATCH_REQUIRE=moe,...  fail unless these patches are at work
  GLMPATCH_FALLBACK=0       fail rather than start again without a patch that fails
  GLMPATCH_START_S=2700     the time for tuning, the checks and a second try together
  GLMPATCH_DOCTOR=off       skip the doctor"""


def main(argv: Sequence[str]) -> int:
    """`glmpatch serve`, which uses the vLLM that is installed beside it."""
    use_own_venv()
    names_model = argv and not argv[0].startswith("-")
    words = ["--model", *argv] if names_model else argv
    return launch(words, Env.read({"PORT": "8000", **os.environ}))


def launch(words: Sequence[str], env: Env | None = None) -> int:
    if asked := [word for word in words if word == "-h" or word.startswith("--help")]:
        return _help(asked[0])
    args = ServeArgs.parse(words, env, check=_knows_vllm())
    for line in bundle.warnings(args):
        say(f"warning: {line}")
    is_dry_run = args.env.dry_run
    # What is free during a dry run says nothing about the start.
    gpus = [gpu._replace(free_bytes=None) if is_dry_run else gpu for gpu in visible_gpus()]
    config, fallback = _for_this_vllm(resolve(args, gpus))
    _ = config.address  # A dry run needs PORT too.
    for line in (*config.notes, *unsupported_lines(config.unsupported)):
        say(line)
    if not is_dry_run:
        return start(config, fallback)
    if config.model.folder is None:
        say(f"{config.model.name} is not downloaded yet")
    print(json.dumps(config.argv()))
    return 0


def _help(word: str) -> int:
    if "=" not in word:
        print(_HELP)
        return 0
    # vLLM cannot build its parser without a platform.
    variables = offline_environment() | ({} if visible_gpus() else {"VLLM_TARGET_DEVICE": "cpu"})
    os.execvpe((program := vllm_program())[0], [*program, "serve", word], variables)


def _knows_vllm() -> bool:
    """Stock takes any vLLM, but another has other flags, and gets no doctor and no receipts."""
    try:
        check_patches(HOOKS)
    except IncompatibleVllmError:
        if installed_vllm_version() is None:
            raise
        return False
    return True


def _for_this_vllm(config: ServeConfig) -> tuple[ServeConfig, str | None]:
    """Stock, and the cause, if the patches do not fit it and the start may fall back."""
    cause = None
    try:
        if config.env.patching:
            patches = [patch for patch in PATCHES if patch.name in config.patches]
            check_patches([*patches, *HOOKS])
    except IncompatibleVllmError as error:
        if not config.may_fall_back:
            raise
        config, cause = config.stock(), str(error)
        say(f"the patches cannot be applied: {cause}")
        say("FALLING BACK TO STOCK vLLM")
    if not config.args.is_checked:
        say("unknown vLLM, so no doctor and no receipts")
    return config, cause


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: launch(sys.argv[1:])))
