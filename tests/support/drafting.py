"""`FOLDER`: drafts each step of a real engine in one graph and then eagerly, and saves both.

Both run in one process on the same inputs, since two engines with random weights drift apart.
"""

import contextlib
import os
import random
import sys
from pathlib import Path
from unittest import mock

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.ops.testbed.one_rank import IN_PROCESS, engine_args

# (prompt, output) tokens: on both sides of the top 2,048, ending so that batches of 4 to 1 run.
REQUESTS = [(50, 20), (2030, 40), (700, 60), (5000, 80)]


def no_graph(requests, tokens, *_, **__):
    return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens=tokens, num_reqs=requests)


@contextlib.contextmanager
def one_by_one(speculator):
    """vLLM builds each draft's metadata on the host, as it does without the patch."""
    with (
        mock.patch.object(speculator, "supports_decode_metadata_update", False),
        mock.patch.object(speculator.decode_cudagraph_manager, "dispatch", no_graph),
    ):
        yield


@contextlib.contextmanager
def with_a_stale_map(speculator):
    """The fault that the patch must not have: every token reads the first request's keys."""

    def first_request(builder, batch):
        return builder.req_id_per_token_buffer[: batch.num_actual_tokens].zero_()

    with (
        one_by_one(speculator),
        mock.patch.object(SparseMLACommonMetadataBuilder, "_build_req_id_per_token", first_request),
    ):
        yield


def record_drafts(speculator):
    """Fills a list for each way with every step's (drafts, last hidden state), a row a request."""
    ways = {"graph": contextlib.nullcontext, "faulty": with_a_stale_map, "eager": one_by_one}
    found, later_drafts = {name: [] for name in ways}, speculator._run_multi_step_decode
    drafts, hidden = speculator.draft_tokens, speculator.hidden_states
    state = (drafts, hidden, speculator.sample_src_positions, speculator.input_buffers.positions)

    # The first draft runs once: past 2,048 keys, stock's does not repeat to the last bit.
    def draft_in_each_way(batch, *args):
        after_the_first = [tensor.clone() for tensor in state]
        for name, way in ways.items():
            for tensor, saved in zip(state, after_the_first, strict=True):
                tensor.copy_(saved)
            with way(speculator):
                later_drafts(batch, *args)
            found[name].append((drafts[: batch.num_reqs].cpu(), hidden[: batch.num_reqs].cpu()))

    speculator._run_multi_step_decode = draft_in_each_way
    return found


def main(folder):
    generated.write_folder(folder / "model", configs.model_config("mini-rank"))
    arguments = engine_args(
        max_model_len=8192,
        max_num_seqs=4,
        max_num_batched_tokens=8192,
        cache_bytes=200_000_000,
        drafts=4,
        decode_graphs=[1, 4],
        prefill_graphs=[32],
    )
    llm = LLM(str(folder / "model"), **IN_PROCESS, **arguments)
    speculator = llm.llm_engine.model_executor.driver_worker.model_runner.speculator
    assert speculator.supports_decode_metadata_update, "vLLM drafts one by one"
    found, rng = record_drafts(speculator), random.Random(0)
    llm.generate(
        [{"prompt_token_ids": rng.choices(range(300, 19000), k=size)} for size, _ in REQUESTS],
        [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in REQUESTS],
    )
    found = {way: list(map(torch.cat, zip(*steps, strict=True))) for way, steps in found.items()}
    launched = [name for name, patch in glmpatch.status().items() if patch["launches"]]
    torch.save(found | {"launched": launched}, folder / "drafts.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
