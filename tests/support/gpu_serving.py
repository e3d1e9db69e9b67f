"""What the tests that start real servers on a GPU have in common."""

import os
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from glmpatch.checkpoint import configs
from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.host.gpus import is_blackwell

KERNEL_PATCHES = ("moe", "sparse_mla", "indexer", "projections")
# Enough for a first start that has to make the plan.
START_TIMEOUT_S = 1200
_BEGAN = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - _BEGAN:5.0f} s] {text}", flush=True)


def output_folder(tmp_path_factory, name):
    """Logs and recordings outlive the test if GLMPATCH_TEST_OUT names a folder."""
    folder = Path(os.environ.get("GLMPATCH_TEST_OUT") or tmp_path_factory.mktemp("out"), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def two_layers(size):
    """Inside, a checkpoint of that size has one dense layer and one with experts."""
    with (
        mock.patch.dict(configs._SIZES[size], num_hidden_layers=2),
        mock.patch.object(configs, "_DENSE_LAYERS", 1),
    ):
        yield


def checkpoint(tmp_path_factory, size, shallow=False):
    """The folder in GLMPATCH_TEST_MINI_RANK or GLMPATCH_TEST_MINI, or a new, accepting one."""
    if given := os.environ.get(f"GLMPATCH_TEST_{size.upper().replace('-', '_')}"):
        return Path(given)
    import torch

    folder = tmp_path_factory.mktemp(size)
    with two_layers(size) if shallow else nullcontext():
        # On Blackwell, stock drops up's global scale, and could not be the reference.
        write_checkpoint(folder, size, unequal_scales=not is_blackwell(), accepting=True)
    torch.cuda.empty_cache()
    say(f"wrote {size}")
    return folder


def with_fault(name):
    """The environment of a patched server with that fault of `support.faults`."""
    path = os.pathsep.join([str(Path(__file__).with_name("fault_hook")), os.environ["PYTHONPATH"]])
    return {"GLMPATCH": "on", "GLMPATCH_TEST_FAULT": name, "PYTHONPATH": path}


def without_our_code(path):
    def holds_ours(folder):
        return any(Path(folder, name).is_dir() for name in ("glmpatch", "glmpatch_kernels"))

    return os.pathsep.join(each for each in path.split(os.pathsep) if not holds_ours(each))


def kernel_entries(receipts):
    """Each worker's entry for each kernel patch, by (rank, patch)."""
    workers = [receipt for receipt in receipts if receipt["role"] == "worker"]
    assert workers, "no worker left a receipt"
    return {(w["rank"], name): w["patches"][name] for w in workers for name in KERNEL_PATCHES}


def require_replays(receipts):
    """Every rank has checked and then replayed prompts and whole steps, at each draft length."""
    for receipt in (each for each in receipts if each["role"] == "worker"):
        prompts, steps = (receipt["patches"][name] for name in ("prompt_graph", "step_graph"))
        say(f"rank {receipt['rank']} replayed {prompts['launches']} and {steps['launches']}")
        assert "replay" in prompts["launches"], prompts
        assert set(steps["launches"]) == {"inputs", "verification", "drafts"}, steps
        checked = receipt["patches"]["start_check"]["notes"]
        say(f"rank {receipt['rank']} checked {checked}")
        assert {"draft_rows", "padding"} < set(checked)
        for name, entry in (("prompt_graph", prompts), ("step_graph", steps)):
            assert checked[name]["launches"] and "failed" not in entry, entry
        assert sum(steps["launches"].values()) > checked["step_graph"]["launches"]
        assert prompts["launches"]["replay"] > checked["prompt_graph"]["launches"]
        lengths = receipt["patches"]["draft_length"]
        say(f"rank {receipt['rank']} has {lengths['notes']}")
        assert not lengths["declined"], lengths
        assert set(map(int, lengths["notes"]["full_graphs_up_to_requests"])) == {0, 1, 3, 5, 7}
