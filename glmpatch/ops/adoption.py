"""What an adapter does at load time: check itself, agree with all ranks, leave its state."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.utils import is_weights_pre_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from glmpatch.patching import blame, receipts
from glmpatch.patching.features import Features
from glmpatch.patching.record import Patch
from glmpatch_kernels.checking import TOLERANCE

State = TypeVar("State")
_logger = init_logger("vllm.glmpatch")


class Declined(Exception):
    """The patch leaves the work to stock vLLM, for the reason in the message."""


class Failed(Declined):
    """The patch gave a wrong result on this node."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def random_input(tokens: int, weight: torch.Tensor) -> torch.Tensor:
    """BF16 [tokens, K] for a weight [N, K], on its device."""
    return torch.randn(tokens, weight.shape[1], device=weight.device).bfloat16()


def require_accuracy(error: float, what: str) -> None:
    if not error <= TOLERANCE:
        raise Failed(f"{what} differs from FP32 by {error:.3g}, over {TOLERANCE}")


def require_supported(patch: Patch) -> None:
    """Declines what the patch's record refuses, under the current `VllmConfig`."""
    if reason := Features.from_vllm_config(get_current_vllm_config()).refusal(patch.unsupported):
        raise Declined(reason)
    require(not is_weights_pre_processed(), "loading from a weight cache is not supported")


class Slot(Generic[State]):
    """Where an adapter keeps its state on vLLM's modules. One with an empty slot runs stock."""

    def __init__(self, name: str) -> None:
        self._attribute = f"_glmpatch_{name}"

    def get(self, module: object) -> State | None:
        # Not getattr: a torch module is slow to report a missing attribute.
        return vars(module).get(self._attribute)

    def set(self, module: object, state: State | None) -> None:
        vars(module)[self._attribute] = state


def from_every_rank(value: Any) -> list[Any]:
    """In the order of the ranks. It is also a barrier."""
    values = [value] * (group := get_tp_group()).world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def on_every_rank(
    patch: str, attempt: Callable[[], object], doing: str = "setting up and checking itself"
) -> bool:
    """Run a check. If it declines or raises on any rank, all report that and return False."""
    activity = receipts.activity(patch)
    if "failed" in activity:
        return False
    objection, has_failed = None, False
    try:
        # Checks draw random inputs, and must not move the sampler's generator.
        with (
            blame.on(patch, doing),
            torch.random.fork_rng(_devices()),
            set_default_torch_dtype(torch.float32),
        ):
            torch.manual_seed(0)
            attempt()
    except Declined as reason:
        objection, has_failed = str(reason), isinstance(reason, Failed)
    except Exception as error:
        _logger.exception("glmpatch: the start-up check of %s failed", patch)
        objection, has_failed = f"its start-up check raised {type(error).__name__}: {error}", True
    verdicts = from_every_rank((objection, has_failed))
    for rank, (found, failed) in enumerate(verdicts):
        if found:
            text = found if len(set(verdicts)) == 1 else f"on rank {rank}, {found}"
            # One that serves the target model is not withdrawn by a failure in the draft model.
            report = receipts.failed if failed and not activity["chosen"] else receipts.declined
            report(patch, text)
            _logger.warning_once("glmpatch: %s stays stock: %s", patch, text)
    return not any(found for found, _ in verdicts)


def _devices() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
