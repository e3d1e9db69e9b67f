"""Counts the steps whose target pass ran each op. The drafts' passes are not looked at.

A launch in a CUDA graph reaches the receipts once, at capture. So each graph remembers the ops
that it captured, and a step ran those of the graphs that it replayed and those that it launched.
"""

from collections.abc import Callable
from typing import Any

from glmpatch.metrics import STEPS_NOTE
from glmpatch.ops import OPS
from glmpatch.patching import receipts

_KINDS = ("decode", "prefill")
_replayed: set[str] = set()


def _launches() -> list[int]:
    return [receipts.launch_count(op) for op in OPS]


def _launched_since(before: list[int]) -> set[str]:
    return {op for op, old, new in zip(OPS, before, _launches(), strict=True) if new != old}


def count_step(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    # No key is added later, since another thread writes these down.
    every = dict.fromkeys(_KINDS, 0)
    served = {op: dict.fromkeys(_KINDS, 0) for op in OPS}
    for op in OPS:
        receipts.note(op, STEPS_NOTE, {"all": every, "served": served[op]})

    def execute_model(worker: Any, scheduler_output: Any) -> Any:
        _replayed.clear()
        before = _launches()
        output = original(worker, scheduler_output)
        if widest := max(scheduler_output.num_scheduled_tokens.values(), default=0):
            kind = _KINDS[widest > 1 + worker.vllm_config.num_speculative_tokens]
            every[kind] += 1
            for op in _replayed | _launched_since(before):
                served[op][kind] += 1
        return output

    return execute_model


def capture_full(original: Callable[..., None]) -> Callable[..., None]:
    def capture(
        manager: Any, create_forward_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        captured = vars(manager).setdefault("_glmpatch_ops", {})

        def create_watched(desc: Any) -> Callable[[Any], Any]:
            forward = create_forward_fn(desc)

            def watched(mode: Any) -> Any:
                before = _launches()
                result = forward(mode)
                captured[desc] = _launched_since(before)  # The capture follows its warm-up.
                return result

            return watched

        original(manager, create_watched, *args, **kwargs)

    return capture


def replay_full(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def run_fullgraph(manager: Any, desc: Any) -> Any:
        _replayed.update(vars(manager).get("_glmpatch_ops", {}).get(desc, ()))
        return original(manager, desc)

    return run_fullgraph


# What runs between the pieces of a graph runs again at each replay, and may then choose otherwise.
def begin_piece(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def begin_segment(graph: Any) -> None:
        graph._glmpatch_before = _launches()
        original(graph)

    return begin_segment


def end_piece(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def end_segment(graph: Any) -> None:
        if before := vars(graph).pop("_glmpatch_before", None):
            vars(graph).setdefault("_glmpatch_ops", set()).update(_launched_since(before))
        original(graph)

    return end_segment


def replay_pieces(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def replay(graph: Any) -> None:
        _replayed.update(vars(graph).get("_glmpatch_ops", ()))
        original(graph)

    return replay
