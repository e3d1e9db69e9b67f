"""vLLM's GPU worker, with what lets the benchmark spend its time on loads instead of on starts."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from vllm.v1.worker.gpu.spec_decode.rejection_sampler import unconditional_to_conditional_rates
from vllm.v1.worker.gpu_worker import Worker


class BenchmarkWorker(Worker):
    def init_device(self) -> None:
        """Leaves the GPU to the server before this one, until told that it has ended."""
        while not Path(os.environ["BENCH_GPU_IS_FREE"]).exists():
            time.sleep(0.05)
        super().init_device()

    def accept(self, chances: Sequence[float]) -> None:
        """By position, the chance that a draft and all before it are accepted."""
        rates = self.model_runner.rejection_sampler.synthetic_conditional_rates
        conditional = unconditional_to_conditional_rates(list(chances[: len(rates)]))
        rates.copy_(rates.new_tensor(conditional))
