"""Check that a server gives the same answers as stock vLLM. See docs/evaluating.md."""

from glmpatch.evaluation.gate.command import main

if __name__ == "__main__":
    raise SystemExit(main())
