"""Turns the workers' receipts into Prometheus metrics, in the HTTP server, at each scrape."""

import os
from collections.abc import Callable, Sequence

from fastapi import FastAPI, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from vllm.entrypoints.serve.instrumentator.metrics import PrometheusResponse
from vllm.logger import init_logger
from vllm.v1.metrics.prometheus import get_prometheus_registry

from glmpatch import envs
from glmpatch.metrics import STEPS_NOTE
from glmpatch.patching.receipt_reports import Receipt
from glmpatch.serving.at_work import at_work
from glmpatch.serving.registry import Dropped, node_named

_logger = init_logger("vllm.glmpatch")


def metrics_of(receipts: Sequence[Receipt]) -> list[Metric]:
    working = GaugeMetricFamily(
        "glmpatch:op_at_work",
        "1 if the op's kernels have launched on every rank of this node; 0 if stock does its work.",
        labels=["op"],
    )
    steps = CounterMetricFamily(
        "glmpatch:steps", "Steps of the model. A prefill step holds a prompt.", labels=["kind"]
    )
    served = CounterMetricFamily(
        "glmpatch:op_steps", "Steps in which the op's kernels ran.", labels=["op", "kind"]
    )
    ranks = [receipt["patches"] for receipt in receipts if receipt["role"] == "worker"]
    every: dict[str, int] = {}
    for outcome in filter(lambda each: each.is_op, at_work(receipts).outcomes):
        working.add_metric([op := outcome.name], outcome.at_work)
        # The ranks read one plan and take the same steps, so the first speaks for all.
        if ranks and (counts := ranks[0][op]["notes"].get(STEPS_NOTE)):
            every = counts["all"]
            for kind, count in counts["served"].items():
                served.add_metric([op, kind], count)
    for kind, count in every.items():
        steps.add_metric([kind], count)
    return [working, steps, served]


def _dropped(dropped: Sequence[Dropped]) -> Metric:
    """/metrics needs no key, so it names the kind of cause and quotes no error."""
    gauge = GaugeMetricFamily(
        "glmpatch:dropped",
        'A patch that failed on this node, and that the server runs without; "all" means stock.',
        labels=["patch", "cause", "remembered"],
    )
    for each in dropped:
        gauge.add_metric([each.patch or "all", each.kind, str(each.remembered).lower()], 1)
    return gauge


class _Receipts(Collector):
    def collect(self) -> list[Metric]:
        try:
            node = node_named(os.environ[envs.RECEIPTS])
            return [*metrics_of(node.receipts()), _dropped(node.dropped())] if node else []
        except Exception as error:  # vLLM's own metrics must still be served.
            _logger.warning("glmpatch: /metrics lacks the ops: %r", error)
            return []


def extend_route(original: Callable[[FastAPI], None]) -> Callable[[FastAPI], None]:
    def attach_router(app: FastAPI) -> None:
        registry = get_prometheus_registry()

        # The first route wins. With several API servers, vLLM's own ignores added collectors.
        @app.get("/metrics", response_class=PrometheusResponse)
        def metrics_with_ops() -> Response:
            return PrometheusResponse(generate_latest(registry) + generate_latest(_Receipts()))

        original(app)

    return attach_router
