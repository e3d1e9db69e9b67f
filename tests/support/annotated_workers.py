"""The node benchmark's workers, with every exchange marked in their profiles."""

from torch.profiler import record_function
from vllm.distributed import get_tp_group
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia import model, mtp

from bench.node.worker import ModelledWorker, NodeWorker


class Annotating:
    def load_model(self, **options):
        super().load_model(**options)
        for owner, names in (
            (get_tp_group(), ("all_reduce", "all_gather", "reduce_scatter")),
            (attention, ("shard_q", "unshard_out")),
            (model, ("fused_allreduce_rms_norm", "sp_all_gather", "sp_reduce_scatter")),
            (mtp, ("fused_allreduce_rms_norm",)),
        ):
            for name in names:
                setattr(owner, name, marked(f"exchange {name}", getattr(owner, name)))


def marked(label, function):
    def call(*args, **kwargs):
        first = args[0][0] if isinstance(args[0], tuple) else args[0]
        with record_function(f"{label} {list(first.shape)}"):
            return function(*args, **kwargs)

    return call


class Real(Annotating, NodeWorker):
    pass


class Modelled(Annotating, ModelledWorker):
    pass
