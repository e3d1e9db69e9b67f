"""`FOLDER fixed|varied`: a real engine answers the same requests with `step_graph` and without.

The engine steps in this process, so every run has the same batches and must have the same bits.
"""

import itertools
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.ops.testbed.one_rank import IN_PROCESS, engine_args
from glmpatch.patches.scheduler import lengths
from glmpatch.patches.scheduler.drafts import DraftPolicy
from glmpatch.patching import receipts
from glmpatch.patching.features import DRAFT_TABLE

# Each is a batch. Its requests end one by one, so that every smaller batch runs too.
SETTINGS = {
    "greedy": [{"temperature": 0}] * 5,
    "sampled": [{}, {"temperature": 0}, {}],
    "nucleus": [{"temperature": 0.7, "top_p": 0.9}, {"top_p": 0.5}, {"temperature": 1.3}],
    "stock's sampler": [
        {"temperature": 0, "logit_bias": {300: 3.0}},
        {"top_k": 5},
        {"min_p": 0.2},
        {"temperature": 0, "logprobs": 2},
        {"temperature": 0, "frequency_penalty": 1.5, "repetition_penalty": 1.2},
    ],
}

# In place of the policy's choices, which rest on timings.
LENGTHS = [3] * 6 + [7] * 5 + [1] * 4 + [0] * 2 + [5] * 4 + [3, 7, 7, 3, 0]


def answers(llm):
    with mock.patch.object(DraftPolicy, "choose", side_effect=itertools.cycle(LENGTHS)):
        return generate(llm)


def generate(llm):
    rng, found = random.Random(0), {}
    for name, requests in SETTINGS.items():
        prompts = [rng.choices(range(300, 19000), k=rng.randint(1, 300)) for _ in requests]
        settings = [
            SamplingParams(max_tokens=70 + 20 * n, ignore_eos=True, seed=rng.randrange(99), **each)
            for n, each in enumerate(requests)
        ]
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings)
        found[name] = [list(output.outputs[0].token_ids) for output in outputs]
    return found


def engine(folder, is_varied):
    generated.write_folder(folder / "model", configs.model_config("mini-rank"))
    arguments = engine_args(
        max_model_len=4096,
        max_num_seqs=8,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
        cache_bytes=200_000_000,
        drafts=lengths.LONGEST if is_varied else 3,
        speculative={DRAFT_TABLE: lengths.table_of(3, []) if is_varied else None},
        # Accepted drafts become the answer, so it shows them too.
        acceptance=[0.8, 0.6, 0.4, 0.35, 0.3, 0.25, 0.2],
        decode_graphs=[1, 4, 8],
        prefill_graphs=[64, 1536],
    )
    return LLM(str(folder / "model"), **IN_PROCESS, **arguments)


def compare(llm):
    from glmpatch.patches.step_graph.capture import Mirrors
    from glmpatch.patches.step_graph.steps import Steps

    receipts.clear()  # of the check's launches
    found = {"replayed": answers(llm), "launches": glmpatch.status()["step_graph"]["launches"]}
    with mock.patch.object(Steps, "advance", return_value=None):
        found["stock"] = answers(llm)
    with mock.patch.object(Mirrors, "refresh"):
        found["stale"] = answers(llm)
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = compare(engine(folder, is_varied=sys.argv[2] == "varied"))
    (folder / "answers.json").write_text(json.dumps(found))
