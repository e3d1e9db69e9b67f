"""From vLLM's real step and graph classes, through receipts, to its real /metrics route.

Only CUDA is stood in for: a graph here records nothing, and replaying it runs no Python.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import CUDAGraphMode
from vllm.entrypoints.serve.instrumentator import metrics as vllm_route
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import cudagraph_utils

import glmpatch
from glmpatch import envs, metrics
from glmpatch.patching import receipts
from glmpatch.patching.patcher import Patcher
from glmpatch.serving.registry import Dropped
from support.launcher_channel import launcher_node


@pytest.fixture
def node():
    with launcher_node() as node:
        yield node


@pytest.fixture
def hooked(node, monkeypatch):
    def nothing(*_, **__):
        return contextlib.nullcontext(SimpleNamespace(stream=None))

    graph = SimpleNamespace(capture_begin=nothing, capture_end=nothing, replay=nothing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", nothing)
    for name in ("graph_capture", "capture_pool", "current_stream"):
        monkeypatch.setattr(cudagraph_utils, name, nothing)
    monkeypatch.setattr(gpu_worker, "get_pp_group", lambda: SimpleNamespace(is_first_rank=True))
    monkeypatch.setattr("vllm.v1.metrics.prometheus.REGISTRY", CollectorRegistry())
    monkeypatch.setenv("GLMPATCH", "on")
    receipts.clear()
    patcher = Patcher(metrics.hooks())
    patcher.install()
    yield
    patcher.undo()
    receipts.clear()


def step(forward, *tokens):
    worker = SimpleNamespace(
        vllm_config=SimpleNamespace(num_speculative_tokens=3),
        model_runner=SimpleNamespace(execute_model=lambda *_: forward(), is_pooling_model=False),
        annotate_profile=contextlib.nullcontext,
        iteration_timer=None,
        _pp_send_work=None,
        _pp_transport=None,
    )
    scheduled = SimpleNamespace(
        num_scheduled_tokens=dict(enumerate(tokens)), total_num_scheduled_tokens=sum(tokens)
    )
    gpu_worker.Worker.execute_model(worker, scheduled)


def launch(*ops):
    for op in ops:
        receipts.launched(op, "kernel")


def full_graphs(ops_by_tokens):
    """A function that replays each graph, by its tokens."""
    manager = object.__new__(cudagraph_utils.CudaGraphManager)
    descs = {
        tokens: cudagraph_utils.BatchExecutionDescriptor(CUDAGraphMode.FULL, tokens, tokens // 4)
        for tokens in ops_by_tokens
    }
    unused = "device pool ubatch_runner _max_full_descs_to_capture _capture_mem_samples"
    vars(manager).update(dict.fromkeys(unused.split()))
    manager.vllm_config = SimpleNamespace(speculative_config=None)
    manager.graphs, manager._capture_descs = {}, {CUDAGraphMode.FULL: list(descs.values())}
    manager.capture(lambda desc: lambda mode: launch(*ops_by_tokens[desc.num_tokens]))
    return {tokens: lambda d=desc: manager.run_fullgraph(d) for tokens, desc in descs.items()}


def write_receipt(node, rank):
    receipt = {"version": 1, "role": "worker", "rank": rank, "patches": glmpatch.status()}
    node.own_receipts[rank] = json.loads(json.dumps(receipt))


def scrape():
    vllm_route.attach_router(app := FastAPI())
    client = TestClient(app)
    client.get("/elsewhere")
    answer = client.get("/metrics")
    assert "http_requests_total" in answer.text or "PROMETHEUS_MULTIPROC_DIR" in os.environ
    families = text_string_to_metric_families(answer.text)
    return {
        " ".join([name, *map(sample.labels.get, sorted(sample.labels, reverse=True))]): sample.value
        for sample in (sample for family in families for sample in family.samples)
        if (name := sample.name.partition("glmpatch:")[2])
    }


def test_steps_are_counted_through_graphs(hooked, node):
    target = full_graphs({4: ["moe", "sparse_mla", "projections"], 256: ["sparse_mla"]})
    draft = full_graphs({256: ["moe", "projections"]})
    between = ["sparse_mla"]
    with BreakableCUDAGraphCapture() as pieces:
        launch("moe")
        pieces.add_eager(lambda: launch(*between))
    for _ in range(5):
        step(target[4], 4)
    for _ in range(2):
        step(target[256], *[4] * 64)
        draft[256]()
    step(pieces.replay, 4, 100)
    between.clear()  # This time attention goes to stock.
    step(pieces.replay, 200)
    step(lambda: launch("indexer"), 9000)
    step(lambda: None)  # Nothing is scheduled.
    write_receipt(node, 0)
    assert {name: value for name, value in scrape().items() if value and "steps" in name} == {
        "steps_total decode": 7,
        "steps_total prefill": 3,
        "op_steps_total moe decode": 5,
        "op_steps_total moe prefill": 2,
        "op_steps_total sparse_mla decode": 7,
        "op_steps_total sparse_mla prefill": 1,
        "op_steps_total projections decode": 5,
        "op_steps_total indexer prefill": 1,
    }


@pytest.mark.parametrize("api_servers", [1, 2])
def test_an_op_is_at_work_only_if_it_is_on_every_rank(
    hooked, node, tmp_path, monkeypatch, api_servers
):
    if api_servers > 1:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    launch("moe")
    write_receipt(node, 1)
    launch("indexer")
    write_receipt(node, 0)
    found = scrape()
    assert [found[f"op_at_work {op}"] for op in ("moe", "indexer", "sparse_mla")] == [1, 0, 0]


def test_the_example_alerts_name_metrics_that_exist(hooked, node):
    step(lambda: None, 4)
    write_receipt(node, 0)
    node.given_up = [Dropped("moe", "hung", "")]
    rules = (Path(__file__).parents[2] / "deploy/alerts.yaml").read_text()
    assert set(re.findall(r"glmpatch:(\w+)", rules)) == {name.split()[0] for name in scrape()}


def test_what_was_dropped_is_shown_with_its_kind_of_cause(hooked, node):
    receipts.failed("step_graph", "its replay differs")
    write_receipt(node, 0)
    node.given_up = [Dropped(None, "hung", "while capturing", remembered=True)]
    shown = {name for name, value in scrape().items() if value}
    assert shown == {"dropped true all hung", "dropped false step_graph check"}


def test_stock_shows_zeros(hooked, node):
    write_receipt(node, 0)
    found = scrape()
    assert found["op_at_work moe"] == 0 and not any(found.values())


def test_activation_applies_the_hooks_unless_they_are_switched_off(monkeypatch):
    monkeypatch.setenv(envs.RECEIPTS, "a launcher")
    glmpatch.deactivate()
    stock = gpu_worker.Worker.execute_model, vllm_route.attach_router
    try:
        for patching, shown, wrapped in [("on", "on", 2), ("off", "on", 1), ("on", "off", 0)]:
            monkeypatch.setenv("GLMPATCH", patching)
            monkeypatch.setenv("GLMPATCH_METRICS", shown)
            glmpatch.activate()
            now = gpu_worker.Worker.execute_model, vllm_route.attach_router
            assert len(set(now) - set(stock)) == wrapped
    finally:
        monkeypatch.undo()
        glmpatch.activate()


def test_a_damaged_receipt_costs_only_our_metrics(hooked, node):
    node.own_receipts[0] = {}
    assert scrape() == {}
