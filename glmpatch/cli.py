"""The `glmpatch` command. Only the chosen subcommand's module is imported."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from glmpatch import __version__
from glmpatch.errors import GlmpatchError, printable

# Each module has add_arguments(parser) and run(args) -> exit code.
_COMMANDS = {
    "status": ("glmpatch.serving.status", "show each patch, and each rank of a running server"),
    "synth": ("glmpatch.checkpoint.synth_command", "write a seeded synthetic checkpoint"),
    "audit": ("glmpatch.checkpoint.audit_command", "check that a checkpoint is fit to serve"),
    "doctor": ("glmpatch.serving.doctor", "check this machine, and whether the model fits"),
    "tune": ("glmpatch.tuning.command", "make the kernel plan for this GPU"),
    "bundle": ("glmpatch.serving.bundle", "write a self-contained submission/ folder"),
    "demo": ("glmpatch.serving.demo", "serve a synthetic checkpoint, patched and stock"),
}


def exit_code_of(action: Callable[[], int]) -> int:
    """Run an entry point. A user's error or Ctrl-C becomes an exit code, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path or an answer may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return action()
    except GlmpatchError as error:
        problem = str(error)
    except BrokenPipeError:  # As after `| head`. Python would flush into the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            raise
        problem = f"cannot use {printable(error.filename)}: {error.strerror}"
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"glmpatch: {problem}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="glmpatch", description="Serve GLM-5.2 NVFP4 faster with vLLM."
    )
    parser.add_argument("--version", action="version", version=f"glmpatch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
    args = parser.parse_args(words)
    return exit_code_of(lambda: module.run(args))
