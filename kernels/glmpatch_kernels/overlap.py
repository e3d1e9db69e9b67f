"""Lets a kernel in a CUDA graph load its weights while the all-reduce before it waits for peers.

A programmatic dependent starts when the kernel before it says so, which stock's all-reduce and norm
do only at their end. A graph's edge can instead start it once all blocks of that kernel have begun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

X = {"a": 1, "r": 1, "q": 1}


def _checked(status: Any, *results: Any) -> tuple[Any, ...]:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"could not change the graph that is being captured: {status!r}")
    return results


def _graph_and_last_nodes() -> tuple[Any, list[Any]]:
    stream = torch.cuda.current_stream().cuda_stream
    _, _, graph, nodes, *_ = _checked(*driver.cuStreamGetCaptureInfo(stream))
    return graph, nodes


def _programmatic_edge(port: int) -> Any:
    edge = driver.CUgraphEdgeData()
    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    edge.from_port = port
    return edge


@contextmanager
def beside_previous_kernel(on: int = 1) -> Iterator[None]:
    """Around the launch of a kernel that reads only weights before its wait.

    Any of the earlier kernels may then still be running. Outside a graph it changes nothing.
    """
    if not (on and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    graph, sources = _graph_and_last_nodes()
    yield
    _, launched = _graph_and_last_nodes()
    usual = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
    earliest = _programmatic_edge(driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    for source in sources:
        (status,) = driver.cuGraphRemoveDependencies(graph, [source], launched, [usual], 1)
        # There is no such edge behind what is not a kernel.
        if status == driver.CUresult.CUDA_SUCCESS:
            _checked(*driver.cuGraphAddDependencies(graph, [source], launched, [earliest], 1))
            if on > 1:
                before = _checked(*driver.cuGraphNodeGetDependencies(source, 8))
                for each in before[0][: before[-1]]:
                    if on == 2:
                        _checked(*driver.cuGraphAddDependencies(graph, [each], launched, [driver.CUgraphEdgeData()], 1))
                    elif driver.cuGraphRemoveDependencies(graph, [each], [source], [usual], 1)[0] == 0:
                        _checked(*driver.cuGraphAddDependencies(graph, [each], [source], [driver.CUgraphEdgeData()], 1))
