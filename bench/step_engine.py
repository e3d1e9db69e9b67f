"""One side of `bench.step`. It loads after a line on its input, and is timed after a second."""

import argparse
import os
import random
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, SamplingParams

import glmpatch
from bench import ceilings
from bench.serve_sides import TOKEN_BYTES
from bench.step import CASES, Case, loaded_marker
from glmpatch.checkpoint import generated
from glmpatch.host.files import write_json

_SAMPLES, _STEPS = 5, 12


class Engine:
    def __init__(
        self,
        model: str,
        cases: list[Case],
        together: bool = False,
        drafting: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """`drafting` adds to the speculative config, and `options` to the arguments of `LLM`."""
        drafts = cases[0].drafts
        speculation = {"method": "mtp", "num_speculative_tokens": drafts, **(drafting or {})}
        if torch.cuda.get_device_capability()[0] == 9:
            speculation["moe_backend"] = (
                "triton"  # for the draft's BF16 experts; needs no downloads
            )
        context = max(case.context for case in cases) + 4096
        memory: dict[str, Any] = {"max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.92}
        if together:
            cached = max(context + 1024, *(c.requests * (c.context + 1024) for c in cases))
            memory = {
                "max_num_batched_tokens": 2048,
                "kv_cache_memory_bytes": cached * TOKEN_BYTES,
                "gpu_memory_utilization": 0.1,  # Only what must be free at the start.
            }
        arguments: dict[str, Any] = {
            "load_format": generated.LOAD_FORMAT,
            "skip_tokenizer_init": True,
            "kv_cache_dtype": "fp8",
            "max_model_len": context,
            "max_num_seqs": 32,
            "enable_prefix_caching": False,
            "speculative_config": speculation if drafts else None,
            "compilation_config": {
                "decode_cudagraph_capture_request_sizes": sorted({c.requests for c in cases}),
                # Outside a graph, a prefill is bound by the host.
                "prefill_cudagraph_capture_token_sizes": [c.context for c in cases if c.prefill]
                or [16],
            },
        }
        self.llm = LLM(model, **(arguments | memory | options)).llm_engine
        self.shared: list[int] = []  # what every prompt begins with
        self._random = random.Random(0)
        self._running: list[str] = []
        self._context = 0

    def fill(self, case: Case) -> None:
        """Bring the case's requests to where they decode."""
        self._keep(case.requests if case.context == self._context else 0)
        self._context = case.context
        waiting = {
            self._submit(case.context, 4000) for _ in range(case.requests - len(self._running))
        }
        self._running += sorted(waiting)
        while waiting:
            waiting -= {output.request_id for output in self.llm.step()}

    def time_us(self, case: Case) -> list[float]:
        if case.prefill:
            self._keep(0)
            return [self._time_prefill(case) for _ in range(4)][1:]
        self.fill(case)
        # Two steps are in flight, so single steps say little. The first sample is a warm-up.
        samples = [self._time_steps() for _ in range(1 + _SAMPLES)][1:]
        assert len(self.llm.step()) == case.requests, "not every request was in the batch"
        return samples

    def _time_steps(self, steps: int = _STEPS) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.llm.step()
        return (time.perf_counter() - start) * 1e6 / steps

    def _time_prefill(self, case: Case) -> float:
        self._submit(case.context, 1)
        start = time.perf_counter()
        while self.llm.has_unfinished_requests():
            self.llm.step()
        return (time.perf_counter() - start) * 1e6

    def _submit(self, context: int, new_tokens: int) -> str:
        name = f"r{self._random.getrandbits(48)}"
        own = self._random.choices(range(300, 19000), k=context - len(self.shared))
        prompt = {"prompt_token_ids": self.shared + own}
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        self.llm.add_request(name, prompt, params)
        return name

    def _keep(self, requests: int) -> None:
        self.llm.abort_request(self._running[requests:])
        del self._running[requests:]


def await_turn() -> None:
    if not sys.stdin.readline():
        sys.exit()


def await_timing(report: Path) -> None:
    torch.cuda.synchronize()
    loaded_marker(report).touch()
    await_turn()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("report", type=Path)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument("--together", action="store_true")
    args = parser.parse_args()
    await_turn()
    engine = Engine(args.model, [CASES[name] for name in args.cases], args.together)
    engine.fill(CASES[args.cases[0]])
    await_timing(args.report)
    samples = {name: engine.time_us(CASES[name]) for name in args.cases}
    patches = {name: each for name, each in glmpatch.status().items() if each["state"] != "off"}
    launched = sorted(name for name, each in patches.items() if each["launches"])
    if os.environ["GLMPATCH"] == "off":
        assert not patches, f"stock has the patches {list(patches)}"
    else:
        assert launched, f"no patch launched a kernel: {patches}"
    cache = engine.llm.vllm_config.cache_config
    result = {
        "samples_us": samples,
        "kv_tokens": cache.num_gpu_blocks * cache.block_size,
        "patches": launched,
        "bytes_per_us": ceilings.bytes_per_us(),
    }
    write_json(args.report, result)


if __name__ == "__main__":
    main()
