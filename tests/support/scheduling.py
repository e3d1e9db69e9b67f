"""vLLM's real scheduler in front of a modelled GPU, a step at a time."""

import os
from unittest import mock

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from bench.scheduler import simulation
from bench.scheduler.workloads import Setting
from glmpatch import envs


class Engine(simulation.Engine):
    """It also makes up prompts, and offloads its cache."""

    def add(self, trace, prompt=None, priority=0):
        return super().add(trace, prompt or _uncached_prompt(trace), priority)

    def _execute(self, scheduled):
        done_at, scheduled, output = super()._execute(scheduled)
        if (copies := scheduled.kv_connector_metadata) is not None:
            output.kv_connector_output = _copied(copies)
        return done_at, scheduled, output


def engine_with(*patches, drafts=0, chunk=8192, share="", offload_gib=None, **options):
    setting, cache = Setting(patches, chunk, drafts=drafts), {"kv_offloading_size": offload_gib}
    with simulation.only_patches(patches), mock.patch.dict(os.environ, {envs.PASSING_SHARE: share}):
        return Engine(setting, cache_options=cache, **options)


def steps(engine, count):
    return [engine.step() for _ in range(count)]


def _uncached_prompt(trace):
    seed = (round(trace.arrival * 1e9), trace.prompt_tokens, trace.output_tokens)
    return np.random.default_rng(seed).integers(300, 2000, trace.prompt_tokens).tolist()


def _copied(copies):
    """The worker's report on offloading, whose copies end within their step and cost nothing."""
    done = OffloadingWorkerMetadata(dict.fromkeys([*copies.load_jobs, *copies.store_jobs], 1))
    loaded = {job.req_id for job in copies.load_jobs.values() if not job.sync}
    return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)
