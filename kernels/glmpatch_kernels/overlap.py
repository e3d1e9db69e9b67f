"""Starts a kernel of a CUDA graph before the one ahead of it says so.

Stock's all-reduce releases its programmatic dependents only at its end, so memory would idle while
it waits for the other ranks. An edge of the graph can release them once all its blocks have begun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver


def _checked(status: Any, *results: Any) -> tuple[Any, ...]:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"could not change the graph that is being captured: {status!r}")
    return results


def _graph_and_last_nodes() -> tuple[Any, list[Any]]:
    stream = torch.cuda.current_stream().cuda_stream
    _, _, graph, nodes, *_ = _checked(*driver.cuStreamGetCaptureInfo(stream))
    return graph, nodes


def _dependencies(node: Any) -> list[Any]:
    *_, count = _checked(*driver.cuGraphNodeGetDependencies(node))
    return list(_checked(*driver.cuGraphNodeGetDependencies(node, count))[0]) if count else []


def _programmatic_edge(port: int) -> Any:
    edge = driver.CUgraphEdgeData()
    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    edge.from_port = port
    return edge


def _start_with(graph: Any, previous: Any, node: Any) -> None:
    (kind,) = _checked(*driver.cuGraphNodeGetType(previous))
    if kind != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return
    released = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
    # Its status does not tell whether there was such an edge.
    driver.cuGraphRemoveDependencies(graph, [previous], [node], [released], 1)
    if _dependencies(node):
        return
    begun = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    # The all-reduce itself starts early, and a burst of loads would delay the kernel before it.
    ended = [(earlier, driver.CUgraphEdgeData()) for earlier in _dependencies(previous)]
    for source, edge in ((previous, begun), *ended):
        _checked(*driver.cuGraphAddDependencies(graph, [source], [node], [edge], 1))


@contextmanager
def beside_previous_kernel() -> Iterator[None]:
    """Around one launch, which may then start when the kernels before the previous one have ended.

    It changes nothing outside a graph, behind a copy, or where streams join.
    """
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    graph, previous = _graph_and_last_nodes()
    yield
    if len(previous) == 1:
        _, (launched,) = _graph_and_last_nodes()
        _start_with(graph, previous[0], launched)
