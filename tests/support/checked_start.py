"""`FOLDER SETUP [FAULT]`: starts a real engine, and writes down what its check found."""

import json
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.ops.testbed.one_rank import IN_PROCESS, engine_args
from glmpatch.patches.scheduler import lengths
from glmpatch.patching.features import DRAFT_TABLE
from support import faults

DEFAULT = {
    "max_model_len": 8192,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 4096,
    "cache_bytes": 200_000_000,
    "drafts": lengths.LONGEST,
    "speculative": {DRAFT_TABLE: lengths.table_of(3, [])},
    "decode_graphs": [1, 4, 8],
    "prefill_graphs": [32, 160, 1024, 3072],
}
SETUPS = {
    "default": {},
    "eager": {"enforce_eager": True, "drafts": 3, "speculative": None},
    "small": {"drafts": 0, "max_num_seqs": 4, "max_num_batched_tokens": 160, "max_model_len": 512},
}


def start(folder, setup):
    from vllm import LLM

    config = configs.with_marker(configs.model_config("mini-rank", layers=5), accepting=True)
    generated.write_folder(folder / "model", config)
    return LLM(str(folder / "model"), **IN_PROCESS, **engine_args(**DEFAULT | SETUPS[setup]))


if __name__ == "__main__":
    for fault in sys.argv[3:]:
        faults.plant(fault)
    try:
        start(Path(sys.argv[1]), sys.argv[2])
        error = None
    except glmpatch.GlmpatchError as raised:
        error = str(raised)
    Path(sys.argv[1], "found.json").write_text(json.dumps([error, glmpatch.status()], default=str))
