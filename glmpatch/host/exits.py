"""How an entry point speaks, and how it ends."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable

from glmpatch.errors import GlmpatchError, printable


def say(line: str, who: str = "glmpatch") -> None:
    """To stderr. A full disk or a closed pipe costs the line, and nothing else."""
    with contextlib.suppress(OSError):
        print(f"{who}: {line}", file=sys.stderr, flush=True)


def exit_code_of(action: Callable[[], int]) -> int:
    """Run an entry point. A user's error or Ctrl-C becomes an exit code, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path or an answer may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return action()
    except GlmpatchError as error:
        say(str(error))
    except BrokenPipeError:  # As after `| head`. Python would flush into the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            raise
        say(f"cannot use {printable(error.filename)}: {error.strerror}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # Python would try the lost lines again at exit, and change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    return 1
