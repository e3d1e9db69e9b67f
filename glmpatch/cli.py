"""The `glmpatch` command. Only the chosen subcommand's module is imported."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from glmpatch import __version__
from glmpatch.host.exits import exit_code_of

# Each module has add_arguments(parser) and run(args) -> exit code.
_COMMANDS = {
    "status": ("glmpatch.serving.status", "show each patch, and each rank of a running server"),
    "ready": ("glmpatch.serving.ready", "succeed only if a server has passed its receipts"),
    "synth": ("glmpatch.checkpoint.synth", "write a seeded synthetic checkpoint"),
    "audit": ("glmpatch.checkpoint.audit", "check that a checkpoint is fit to serve"),
    "doctor": ("glmpatch.serving.doctor", "check this machine, and whether the model fits"),
    "rehearse": ("glmpatch.serving.rehearse", "compile the kernels for a GPU that is not here"),
    "tune": ("glmpatch.tuning.command", "make the kernel plan for this GPU"),
    "report": ("glmpatch.evaluation.report", "write one file on how glmpatch did on this machine"),
    "demo": ("glmpatch.evaluation.demo", "serve a synthetic checkpoint, patched and stock"),
}
# These pass words on to vLLM, so each module's main(argv) -> exit code reads them itself.
_PROGRAMS = {
    "serve": ("glmpatch.serving.launcher", "serve a checkpoint"),
    "bundle": ("glmpatch.serving.bundle", "write a self-contained submission/ folder"),
    "verify": ("glmpatch.evaluation.gate.command", "check a server's answers against stock's"),
    "bench": ("glmpatch.evaluation.benchmark.command", "measure a server"),
    "accuracy": ("glmpatch.evaluation.accuracy.command", "score stock and glmpatch on a task"),
    "optimize": ("glmpatch.evaluation.optimize.command", "find the best settings for this node"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    if words and words[0] in _PROGRAMS:
        return exit_code_of(lambda: importlib.import_module(_PROGRAMS[words[0]][0]).main(words[1:]))
    parser = argparse.ArgumentParser(
        prog="glmpatch", description="Serve GLM-5.2 NVFP4 faster with vLLM."
    )
    parser.add_argument("--version", action="version", version=f"glmpatch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in (_PROGRAMS | _COMMANDS).items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
    args = parser.parse_args(words)
    return exit_code_of(lambda: module.run(args))
