"""Measure a server's latency, throughput and cost."""

from glmpatch.evaluation.benchmark.command import main

if __name__ == "__main__":
    raise SystemExit(main())
