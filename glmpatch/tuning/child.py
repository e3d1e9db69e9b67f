"""The process in which trials run. `glmpatch.tuning.pool` starts it and is its only client.

Messages are JSON. The first names an `opener`, which is like `open_trials`, and its arguments. Each
later one names a call on a trial. Each gets {"value": ...} or {"failure": text, "fatal": bool}.
"""

import contextlib
import json
import pkgutil
import sys
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from glmpatch.plan import Shape


def _serve(connection: Connection) -> None:
    trials: Mapping[str, Any] | None = None
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError):
        while True:
            request = json.loads(connection.recv_bytes())
            try:
                if trials is None:
                    opener = pkgutil.resolve_name(request.pop("opener"))
                    trials = stack.enter_context(opener(Shape(**request.pop("shape")), **request))
                    reply = json.dumps({"value": list(trials)})
                else:
                    reply = json.dumps({"value": _call(trials[request["op"]], request)})
            except Exception as error:
                traceback.print_exc()
                failure = f"raised {type(error).__name__}: {error}"
                reply = json.dumps({"failure": failure, "fatal": trials is None or _cuda_broken()})
            connection.send_bytes(reply.encode())


def _call(trial: Any, request: dict[str, Any]) -> object:
    match request["method"], request["arguments"]:
        case "describe", [counts]:
            return {
                "owns_layout": bool(trial.owns_layout),
                "tolerance": float(trial.tolerance),
                "candidates": [list(trial.candidates(tokens)) for tokens in counts],
            }
        case "prepare", [cases]:
            trial.prepare([(tokens, config) for tokens, config in cases])
            return None
        case "error", [tokens, config]:
            return float(trial.error(tokens, config))
        case "time_us", [tokens, config]:
            return float(trial.time_us(tokens, config))
    raise ValueError(f"unknown request {request}")


def _cuda_broken() -> bool:
    """After a fault such as an illegal address, every later CUDA call in the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception:
        return True
    return False


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
