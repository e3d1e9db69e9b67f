"""A stock vLLM engine of a few layers, in this process, warmed up and autotuned as when serving."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm import LLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.checkpoint.loader import GeneratedLoader
from glmpatch.ops.adoption import Declined, arch
from glmpatch.ops.moe.weights import LoadedBlock
from glmpatch.plan import Shape
from glmpatch_kernels.nvfp4_moe.layout import MoeWeights
from glmpatch_kernels.sparse_mla.layout import PAGE

# Three dense layers and eight with experts: even one token's weights then overflow L2.
_LAYERS = 11
MOST_REQUESTS = 256
_LONGEST_CONTEXT = 131072


@dataclass(frozen=True)
class Layers:
    shape: Shape
    cache_format: str
    runner: Any  # vLLM's GPUModelRunner
    blocks: list[tuple[LoadedBlock, MoeWeights | None]]  # with a copy, unless we share stock's

    @property
    def attention(self) -> list[Any]:
        return [layer.self_attn for layer in self.runner.get_model().model.layers]

    def metadata(self, tokens: int, page_table: torch.Tensor, context: int) -> dict[str, Any]:
        """vLLM's metadata, by layer, for requests that share `tokens` and end at `context`."""
        requests, each = len(page_table), tokens // len(page_table)
        starts = torch.arange(requests + 1, dtype=torch.int32) * each
        lengths = torch.full((requests,), context, dtype=torch.int32)
        positions = torch.arange(context - each, context, device="cuda").repeat(requests)
        owners = torch.arange(tokens, device="cuda") // each
        slots = page_table[owners, positions // PAGE] * PAGE + positions % PAGE
        page_table = torch.nn.functional.pad(
            page_table, (0, _LONGEST_CONTEXT // PAGE - page_table.shape[1])
        )
        groups = len(self.runner.kv_cache_config.kv_cache_groups)
        return build_attn_metadata(
            attn_groups=self.runner.attn_groups,
            num_reqs=requests,
            num_tokens=tokens,
            query_start_loc_gpu=starts.cuda(),
            query_start_loc_cpu=starts,
            max_query_len=each,
            seq_lens=lengths.cuda(),
            max_seq_len=context,
            block_tables=[page_table] * groups,
            slot_mappings=slots.expand(groups, -1),
            kv_cache_config=self.runner.kv_cache_config,
            seq_lens_cpu_upper_bound=lengths,
            positions=positions,
            is_prefilling=torch.zeros(requests, dtype=torch.bool),
        )


@contextmanager
def stock_layers(shape: Shape, cache_format: str) -> Iterator[Layers]:
    os.environ.update(GLMPATCH="off", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    glmpatch.deactivate()
    blocks: list[tuple[LoadedBlock, MoeWeights | None]] = []

    @register_model_loader("glmpatch_trial")
    class Loader(GeneratedLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            super().load_weights(model, model_config)
            with suppress(Declined):
                for mlp in model.moe_mlp_layers:
                    block = LoadedBlock(mlp, model_config.hf_config)
                    copy = None if block.stock_shares_layout else block.copied_weights()
                    blocks.append((block, copy))

    config = configs.model_config("rank", layers=_LAYERS)
    config |= shape.to_config()
    config["num_key_value_heads"] = shape.heads
    hopper_plain = cache_format == "fp8" and arch() == 90
    with tempfile.TemporaryDirectory() as parent:
        generated.write_folder(folder := Path(parent, "model"), config)
        llm = LLM(
            str(folder),
            load_format="glmpatch_trial",
            skip_tokenizer_init=True,
            kv_cache_dtype=cache_format,
            attention_config={"backend": "FLASHINFER_MLA_SPARSE_SM90"} if hopper_plain else {},
            kv_cache_memory_bytes=2**31,
            gpu_memory_utilization=0.1,
            max_model_len=_LONGEST_CONTEXT,
            max_num_seqs=MOST_REQUESTS,
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            compilation_config={
                "decode_cudagraph_capture_request_sizes": [1],
                "prefill_cudagraph_capture_token_sizes": [16],
            },
        )
    engine = llm.llm_engine
    runner = engine.model_executor.driver_worker.worker.model_runner
    with set_current_vllm_config(engine.vllm_config), torch.inference_mode():
        yield Layers(shape, cache_format, runner, blocks)
