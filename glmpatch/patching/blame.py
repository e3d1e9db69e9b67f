"""Tells the launcher what this process is doing, so that a start that fails has a known cause."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from glmpatch import envs
from glmpatch.host import channel
from glmpatch.patching.activation import is_applied

IMPORTS, ENGINE, API_SERVER = "imports", "starting the engine", "API server"
SETTING_UP, LOADING, PROFILING = "setting up", "loading weights", "profiling"
WARM_UP, CAPTURING = "warm-up", "capturing"
_SAMPLE_S = 1.0


class Scope(NamedTuple):
    """Work on a patch's behalf, or with no patch a phase of vLLM's start."""

    patch: str | None
    doing: str
    since: float  # time.monotonic(), which all processes share


class Raised(NamedTuple):
    """An exception, and what its traceback shows."""

    text: str
    patch: str | None
    doing: str
    is_out_of_memory: bool
    in_checkpoint: bool  # It came from reading the weights.
    after_a_patch: bool  # Our code, or vLLM's that takes what ours has changed, was running.


_open: list[Scope] = []
os.register_at_fork(after_in_child=_open.clear)  # The engine may fork its workers.


@contextlib.contextmanager
def on(patch: str | None, doing: str) -> Iterator[None]:
    """The patch is at fault if the process raises out of this, dies in it, or hangs in it.

    `doing` reads as in "while capturing its graphs". Of nested ones, the innermost counts.
    """
    if not os.environ.get(envs.RECEIPTS):
        yield
        return
    _open.append(scope := Scope(patch, doing, time.monotonic()))
    left = threading.Event()
    if len(_open) == 1:
        threading.Thread(target=_sample, args=(threading.get_ident(), left), daemon=True).start()
    tell({"open": _open})
    try:
        yield
    except Exception as error:
        # A patch may catch what leaves its own scope. Nothing catches what leaves vLLM's phase.
        fatal = len(_open) == 1 and patch is None
        tell({"open": _open[:-1], "raised": _raised(error, scope), "fatal": fatal})
        raise
    else:
        tell({"open": _open[:-1]})
    finally:
        _open.pop()
        left.set()


# vLLM's phases. Each is a decorator, and so can be a target's replacement.
configuring = on(None, IMPORTS)
starting_the_engine = on(None, ENGINE)
starting_the_api = on(None, API_SERVER)
setting_up = on(None, SETTING_UP)
loading = on(None, LOADING)
profiling = on(None, PROFILING)
warming_up = on(None, WARM_UP)
capturing = on(None, CAPTURING)


def tell(report: dict[str, Any]) -> bool:
    """Whether a launcher has taken the report."""
    with contextlib.suppress(OSError, KeyError):
        channel.ask(os.environ[envs.RECEIPTS], {"pid": os.getpid(), **report})
        return True
    return False


def _sample(thread: int, left: threading.Event) -> None:
    """A hang may spin, so using the CPU is no sign of progress. Reaching new code is."""
    seen = set()
    while not left.wait(_SAMPLE_S):
        if (stack := _stack_of(thread)) not in seen:
            seen.add(stack)
            tell({})


def _stack_of(thread: int) -> tuple[object, ...]:
    """It keeps no frame, which would keep tensors alive."""
    top = sys._current_frames().get(thread)
    return tuple(frame.f_code for frame, _ in traceback.walk_stack(top)) if top else ()


def _raised(error: BaseException, scope: Scope) -> Raised:
    """The same for each scope that the error leaves, also as the cause of another."""
    known = next(filter(None, (vars(each).get("_glmpatch") for each in _chain(error))), None)
    if known and (known.patch or not scope.patch):
        return known
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    modules = [str(frame.f_globals.get("__name__")).split(".") for frame in frames]
    functions = {frame.f_code.co_name for frame in frames}
    text = f"{type(error).__name__}: {error}"[:1000]
    raised = vars(error)["_glmpatch"] = Raised(
        text,
        scope.patch or _raising_patch(modules),
        scope.doing,
        is_out_of_memory=isinstance(error, MemoryError) or "out of memory" in text.lower(),
        in_checkpoint="load_weights" in functions,
        after_a_patch=any(map(_is_ours, modules)) or "process_weights_after_loading" in functions,
    )
    return raised


def _chain(error: BaseException | None) -> list[BaseException]:
    """A capture that fails raises again as it is closed, with the first error as the context."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _raising_patch(modules: list[list[str]]) -> str | None:
    """A patch's frame above one of vLLM's has only passed the call on."""
    for module in reversed(modules):
        if module[0] == "vllm":
            break
        if _is_ours(module) and is_applied(module[2]):
            return module[2]
    return None


def _is_ours(module: list[str]) -> bool:
    return len(module) > 2 and module[0] == "glmpatch" and module[1] in ("ops", "patches")
