"""`glmpatch optimize`, from a checkout."""

from glmpatch.evaluation.optimize.command import main

if __name__ == "__main__":
    raise SystemExit(main())
