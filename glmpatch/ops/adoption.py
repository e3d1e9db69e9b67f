"""What every kernel patch does at load time: find its plan, check itself, agree with all ranks."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.utils import is_weights_pre_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from glmpatch import plan
from glmpatch.patching import receipts
from glmpatch_kernels.checking import TOLERANCE

KernelConfig = TypeVar("KernelConfig")
_logger = init_logger("vllm.glmpatch")


class Declined(Exception):
    """The patch leaves the work to stock vLLM, for the reason in the message."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def require_accuracy(error: float, what: str) -> None:
    require(error <= TOLERANCE, f"{what} differs from FP32 by {error:.3g}, over {TOLERANCE}")


def arch() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def require_plain_glm(model_config: Any) -> None:
    """Decline what no patch covers."""
    config = get_current_vllm_config()
    parallel = config.parallel_config
    for uncovered, feature in (
        (config.model_config.hf_config.model_type != "glm_moe_dsa", "a model other than GLM-5.2"),
        (model_config.dtype != torch.bfloat16, f"dtype {model_config.dtype}"),
        (config.lora_config is not None, "LoRA"),
        (parallel.enable_expert_parallel, "expert parallelism"),
        (parallel.data_parallel_size > 1, "data parallelism"),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism"),
        (parallel.decode_context_parallel_size > 1, "context parallelism"),
        (parallel.prefill_context_parallel_size > 1, "context parallelism"),
        (parallel.use_ubatching, "micro-batching"),
        (config.compilation_config.mode, "torch.compile"),
        (envs.VLLM_BATCH_INVARIANT, "batch invariance"),
        (is_weights_pre_processed(), "loading from a weight cache"),
        (config.offload_config.uva.cpu_offload_gb, "weight offloading"),
        (config.offload_config.prefetch.offload_group_size, "weight offloading"),
    ):
        require(not uncovered, f"{feature} is not covered")


class Choices(Generic[KernelConfig]):
    """An op's entry in the plan, as kernel configs for 1 to `most_tokens` tokens."""

    def __init__(
        self,
        op: str,
        config_type: Callable[..., KernelConfig],
        cache_format: str | None = None,
        most_tokens: float = math.inf,
    ) -> None:
        config = get_current_vllm_config()
        shape = plan.Shape.from_config(
            config.model_config.hf_config.to_dict(), config.parallel_config.tensor_parallel_size
        )
        try:
            self._entry = plan.lookup(op, torch.cuda.get_device_name(), shape, cache_format)
        except plan.NoEntry as error:
            raise Declined(str(error)) from error
        rows = self._entry.rows
        require(any(row.config for row in rows), f"the plan keeps stock: {rows[0].reason}")
        self._op, self._config_type, self._most_tokens = op, config_type, most_tokens
        self._found: dict[int, KernelConfig | None] = {}
        self.covers_everything = all(row.config for row in rows)

    def __getitem__(self, tokens: int) -> KernelConfig | None:
        """None means stock."""
        if tokens not in self._found:
            values = self._entry.config_for(tokens) if 0 < tokens <= self._most_tokens else None
            self._found[tokens] = self._config_type(**values) if values else None
        return self._found[tokens]

    def to_compile(self) -> list[tuple[int, KernelConfig]]:
        """Cases that reach every kernel, since kernels change only at powers of two and at rows."""
        budget = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        largest = int(min(budget, self._most_tokens))
        counts = {row.tokens for row in self._entry.rows} | {2**i for i in range(12)}
        reachable = sorted({min(tokens, largest) for tokens in counts})
        return [(tokens, config) for tokens in reachable if (config := self[tokens])]

    def announce(self, always_warmed_up: bool = False) -> None:
        """Put the choice in the receipt. The start then fails if warm-up should have run our kernel
        and did not."""
        config = get_current_vllm_config()
        counts = [row.tokens for row in self._entry.rows if row.config]
        receipts.note(self._op, "token_counts", counts)
        graphs, each = config.compilation_config, 1 + config.num_speculative_tokens
        sizes = graphs.decode_cudagraph_capture_request_sizes or []
        captured = graphs.cudagraph_mode.has_full_cudagraphs() and any(
            self[n * each] for n in sizes
        )
        if captured or always_warmed_up:
            receipts.chosen(self._op, f"tuned for {', '.join(map(str, counts))} tokens")


def on_every_rank(patch: str, attempt: Callable[[], object]) -> bool:
    """Run a check. If it declines or raises on any rank, all report that and return False."""
    objection = None
    try:
        # Checks draw random inputs, and must not move the sampler's generator.
        with torch.random.fork_rng(_devices()), set_default_torch_dtype(torch.float32):
            torch.manual_seed(0)
            attempt()
    except Declined as reason:
        objection = str(reason)
    except Exception as error:
        _logger.exception("glmpatch: the start-up check of %s failed", patch)
        objection = f"its start-up check raised {type(error).__name__}: {error}"
    objections = [objection]
    if (group := get_tp_group()).world_size > 1:
        objections *= group.world_size
        torch.distributed.all_gather_object(objections, objection, group=group.cpu_group)
    for rank, found in enumerate(objections):
        if found:
            text = found if len(set(objections)) == 1 else f"on rank {rank}, {found}"
            receipts.declined(patch, text)
            _logger.warning("glmpatch: %s stays stock: %s", patch, text)
    return not any(objections)


def _devices() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
