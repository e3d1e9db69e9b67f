"""Starts a kernel of a CUDA graph before the one ahead of it says so.

Stock's all-reduce releases its programmatic dependents only at its end, so memory would idle while
it waits for the other ranks. An edge of the graph can release them once all its blocks have begun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

X = {"m": 2, "q": 1}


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


def _start_with(graph: Any, previous: Any, node: Any, after_the_rest: bool) -> None:
    released = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
    (status,) = driver.cuGraphRemoveDependencies(graph, [previous], [node], [released], 1)
    if status != driver.CUresult.CUDA_SUCCESS:  # The capture made an ordinary edge, as from a copy.
        return
    begun = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    _checked(*driver.cuGraphAddDependencies(graph, [previous], [node], [begun], 1))
    for earlier in _dependencies(previous) if after_the_rest else ():
        ended = driver.CUgraphEdgeData()
        if X["m"] == 3:
            if (
                driver.cuGraphRemoveDependencies(graph, [earlier], [previous], [released], 1)[0]
                == 0
            ):
                _checked(*driver.cuGraphAddDependencies(graph, [earlier], [previous], [ended], 1))
            continue
        _checked(*driver.cuGraphAddDependencies(graph, [earlier], [node], [ended], 1))


@contextmanager
def beside_previous_kernel(*, after_the_rest: bool = True) -> Iterator[None]:
    """Around one launch. Outside a graph, and where streams join, it changes nothing.

    `after_the_rest` holds the launch back until the kernel before the previous one has ended, which
    a burst of loads would delay. Without it, that kernel too may still be writing.
    """
    if not (X["m"] and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    graph, previous = _graph_and_last_nodes()
    yield
    if len(previous) == 1:
        _start_with(graph, previous[0], _graph_and_last_nodes()[1][0], after_the_rest)
