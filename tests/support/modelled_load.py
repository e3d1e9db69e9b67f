"""Stands in for the timing of a run, so that what is done with figures is tested with no clock."""

import random

from glmpatch.evaluation.benchmark import load


def install(monkeypatch, latency_ms, noise=0.002, seed=0):
    """`latency_ms(client)` is called for each run. Returns the requests of the runs so far."""
    rng, sent = random.Random(seed), []

    def measure(client, workload, requests):
        sent.append(requests)
        ms = latency_ms(client) * rng.lognormvariate(0, noise)
        names = ("latency_mean_ms", "latency_p50_ms", "latency_p99_ms")
        return dict.fromkeys(names, ms) | {"output_tokens_per_s": 1e5 / ms}

    monkeypatch.setattr(load, "measure", measure)
    return sent


def by_settings(monkeypatch, launches, latency_ms):
    """For launched servers. `latency_ms` gets the arguments and the environment of the one up."""
    return install(
        monkeypatch, lambda _: latency_ms(launches.started[-1][1], launches.environments[-1])
    )
