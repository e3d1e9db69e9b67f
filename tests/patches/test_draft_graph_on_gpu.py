"""Drafts from one CUDA graph are those that vLLM makes one by one. `-s` shows the figures."""

import os
import subprocess
import sys

import pytest
import torch

from glmpatch.host.gpus import is_blackwell
from glmpatch_kernels.checking import TOLERANCE
from support.gpu_serving import START_TIMEOUT_S, say

pytestmark = pytest.mark.gpu

# The steps that step_graph replays would not be compared.
SWITCHED_OFF = {"ours": "step_graph", "stocks": "step_graph,sparse_mla,projections,indexer"}


def share_alike(one, other):
    """Of the rows, those with the same drafts and, but for rounding, the same hidden state."""
    (drafts, hidden), (expected_drafts, expected) = one, other
    error = (hidden.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    return ((drafts == expected_drafts).all(dim=1) & (error <= TOLERANCE)).float().mean().item()


@pytest.mark.timeout(START_TIMEOUT_S)
@pytest.mark.parametrize("attention", SWITCHED_OFF)
def test_one_graph_drafts_what_vllm_drafts_one_by_one(tmp_path, attention):
    env = {"GLMPATCH": "on", "GLMPATCH_DISABLE": SWITCHED_OFF[attention]}
    command = [sys.executable, "-m", "support.drafting", tmp_path]
    subprocess.run(command, env=os.environ | env, check=True)
    found = torch.load(tmp_path / "drafts.pt")
    alike = {way: share_alike(found[way], found["eager"]) for way in ("graph", "faulty")}
    say(f"{attention} attention, {len(found['eager'][0])} rows: {alike}")
    assert len(found["eager"][0]) > 100
    # A padded batch may round differently, and so flip a near tie.
    assert alike["faulty"] < 0.7 < 0.95 <= alike["graph"]
    if not is_blackwell():  # There vLLM needs no patch, and the plan may keep stock's kernels.
        assert "draft_graph" in found["launched"]
        assert ("sparse_mla" in found["launched"]) == (attention == "ours")
