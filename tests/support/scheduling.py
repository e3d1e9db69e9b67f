"""vLLM's real scheduler in front of a modelled GPU, a step at a time."""

from bench.scheduler.simulation import Engine, only_patches
from bench.scheduler.workloads import Setting


def engine_with(*patches, drafts=0, chunk=8192, share="", **options):
    with only_patches(patches):
        return Engine(Setting(patches, chunk=chunk, drafts=drafts, passing_share=share), **options)


def steps(engine, count):
    return [engine.step() for _ in range(count)]
