"""`glmpatch optimize`, from a checkout. See docs/serving-benchmarks.md."""

from glmpatch.evaluation.benchmark.optimize import main

if __name__ == "__main__":
    raise SystemExit(main())
