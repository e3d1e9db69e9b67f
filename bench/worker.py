"""vLLM's GPU worker, with what the benchmarks ask of it, directly or by /collective_rpc."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import unconditional_to_conditional_rates
from vllm.v1.worker.gpu_worker import Worker


class BenchmarkWorker(Worker):
    _steps: list[dict[str, Any]] | None = None

    def compile_or_warm_up_model(self) -> Any:
        capture = self.model_runner.capture_model

        def timed_capture() -> int:
            start, size = time.perf_counter(), capture()
            self._costs = {"capture_s": time.perf_counter() - start, "graph_gib": size / 2**30}
            return size

        self.model_runner.capture_model = timed_capture
        return super().compile_or_warm_up_model()

    def start_up_costs(self) -> dict[str, float]:
        return {name: round(value, 2) for name, value in self._costs.items()}

    def kv_tokens(self) -> int:
        cache = self.model_runner.kv_cache_config
        return cache.num_blocks * cache.kv_cache_groups[0].block_size

    def free_and_total_bytes(self) -> list[int]:
        return list(torch.cuda.mem_get_info())

    def accept(self, chances: Sequence[float]) -> None:
        """By position, the chance that a draft and all before it are accepted."""
        rates = self.model_runner.rejection_sampler.synthetic_conditional_rates
        conditional = unconditional_to_conditional_rates(list(chances[: len(rates)]))
        rates.copy_(rates.new_tensor(conditional))

    def start_timing(self) -> None:
        """Times the two calls that make a step. Each begins on an idle GPU, so none waits."""
        self._steps = []

    def stop_timing(self) -> list[dict[str, Any]]:
        steps, self._steps = self._steps or [], None
        return steps

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._steps is not None:
            tokens = sorted(scheduler_output.num_scheduled_tokens.values())
            self._steps.append({"tokens": tokens, "wall_us": 0.0, "cpu_us": 0.0})
        return self._timed(super().execute_model, scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._timed(super().sample_tokens, grammar_output)

    def _timed(self, call: Callable[[Any], Any], argument: Any) -> Any:
        if not self._steps:
            return call(argument)
        torch.cuda.synchronize()
        cpu, wall = time.thread_time(), time.perf_counter()
        result = call(argument)
        self._steps[-1]["wall_us"] += (time.perf_counter() - wall) * 1e6
        self._steps[-1]["cpu_us"] += (time.thread_time() - cpu) * 1e6
        return result
