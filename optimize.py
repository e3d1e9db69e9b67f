"""`glmpatch optimize`, from a checkout. See docs/evaluating.md."""

from glmpatch.evaluation.optimize.command import main

if __name__ == "__main__":
    raise SystemExit(main())
