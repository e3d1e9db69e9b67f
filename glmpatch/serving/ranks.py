"""Which of a server's workers run on this node."""

from collections.abc import Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.serving.flags import Flag, integer


def local_ranks(flags: Sequence[Flag]) -> list[int]:
    """Each worker's rank in its replica."""
    nodes = integer(flags, "--nnodes", 1)
    node = integer(flags, "--node-rank", 0, least=0)
    replica = integer(flags, "--tensor-parallel-size", 1) * _stages(flags)
    count, left_over = divmod(replica * _replicas(flags), nodes)
    if left_over:
        raise GlmpatchError(f"--nnodes {nodes} does not divide {replica * _replicas(flags)} ranks")
    if node >= nodes:
        raise GlmpatchError(f"--node-rank {node} must be less than --nnodes {nodes}")
    return [(node * count + worker) % replica for worker in range(count)]


def tensor_parallel_groups(flags: Sequence[Flag]) -> int:
    """How many of them share the nodes' GPUs."""
    return _stages(flags) * _replicas(flags)


def _stages(flags: Sequence[Flag]) -> int:
    pipeline = integer(flags, "--pipeline-parallel-size", 1)
    return pipeline * integer(flags, "--prefill-context-parallel-size", 1)


def _replicas(flags: Sequence[Flag]) -> int:
    replicas = integer(flags, "--data-parallel-size", 1)
    if integer(flags, "--nnodes", 1) > 1:
        return replicas
    # Behind an outside load balancer, each replica is started alone.
    alone = any(each.option == "--data-parallel-rank" for each in flags)
    return integer(flags, "--data-parallel-size-local", 1 if alone else replicas)
