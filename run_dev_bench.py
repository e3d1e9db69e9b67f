"""Measure a server's latency, throughput and cost. See docs/evaluating.md."""

from glmpatch.evaluation.benchmark.command import main

if __name__ == "__main__":
    raise SystemExit(main())
