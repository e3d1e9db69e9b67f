"""The steps of a verification. Each prints its findings and adds them to verify.json."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from glmpatch.checkpoint.audit import has_unequal_scales
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import ServerError
from glmpatch.evaluation.gate import recorder, sanity
from glmpatch.evaluation.gate.prompts import LongContext
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.evaluation.gate.samples import with_samples
from glmpatch.evaluation.gate.verdict import Verdict, judge, reference_failures
from glmpatch.evaluation.prompt_layouts import Own
from glmpatch.evaluation.target import STOCK, STOCK_WITH_SCALES, Server, Target
from glmpatch.host import secrets
from glmpatch.host.files import write_json
from glmpatch.host.gpus import is_blackwell
from glmpatch.serving.model import find_model


def reference_env(target: Target) -> dict[str, str]:
    """The variables of stock vLLM, which needs one patch to read some checkpoints rightly."""
    with contextlib.suppress(GlmpatchError):  # The start will say what is wrong with the model.
        folder = find_model(target.model, target.args.revision).require_folder()
        if has_unequal_scales(folder):
            return STOCK_WITH_SCALES
    return STOCK


def calibrated(
    steps: "Verification", target: Target, reference: Recording, args: Sequence[str] = ()
) -> Recording:
    """Launch the second configuration, with `args` before its own, and record it."""
    with target.serve(
        "calibration", reference_env(target), [*args, *second_configuration()]
    ) as server:
        return reference.calibrated_by(steps.record_like(server, reference))


def second_configuration() -> list[str]:
    """vLLM arguments for a stock server that is just as right but sums in another order."""
    # Small chunks change the kernels of every prefill, and stay below token-sharded attention.
    args = ["--max-num-batched-tokens", "160", "--max-num-seqs", "6", "--no-enable-mtp"]
    # Blackwell's default rounds activations to FP4. Marlin, like glmpatch, keeps them in BF16.
    return [*args, "--moe-backend", "marlin"] if is_blackwell() else args


class Verification:
    """Each step raises GlmpatchError when it fails, so nothing is built on a failure."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._report: dict[str, Any] = {
            "version": 1,
            "passed": False,
            "checks": {},
            "at_work": {},
            "gate": None,
        }
        self._save()

    def check(self, server: Server) -> None:
        print(f"Checking {server.label}", flush=True)
        checks = [sanity.run_check("receipts", lambda: _check_receipts(server))]
        print(f"  {checks[0]}")
        for check in sanity.run_checks(server.client, synthetic=server.synthetic):
            print(f"  {check}", flush=True)
            checks.append(check)
        self._report["checks"][server.label] = [asdict(check) for check in checks]
        self._save()
        if failed := [check.name for check in checks if check.outcome == "failed"]:
            raise GlmpatchError(f"{server.label} failed these checks: {', '.join(failed)}.")

    def record(
        self, server: Server, own: Own, *, repeat: bool, long_context: LongContext = None
    ) -> Recording:
        """With `repeat`, a second pass on the same server calibrates the recording."""
        print(f"Recording {server.label}", flush=True)
        recording = recorder.record(server.client, server.label, own, long_context)
        recording = self._with_patches(server, with_samples(server.client, recording))
        for note in recording.prompt_set.notes:
            print(f"  {note}")
        return recorder.with_repeat(server.client, recording) if repeat else recording

    def record_like(self, server: Server, reference: Recording) -> Recording:
        print(f"Recording {server.label}", flush=True)
        return recorder.record_like(server.client, server.label, reference)

    def check_reference(self, reference: Recording) -> None:
        """The gate does this too, but only after another server has been started."""
        if failures := reference_failures(reference):
            self._report["reference_failures"] = failures
            self._save()
            raise GlmpatchError(
                "\n  ".join(["The reference is not fit to compare with.", *failures])
            )

    def gate(self, server: Server, reference: Recording, *, exact: bool) -> Verdict:
        candidate = with_samples(server.client, self.record_like(server, reference))
        candidate = self._with_patches(server, candidate)
        candidate.save(self._out / "candidate.json")
        verdict = judge(reference, candidate, exact=exact)
        print(verdict, flush=True)
        self._report["gate"] = asdict(verdict)
        self._save()
        if not verdict.passed:
            raise GlmpatchError(
                f"{server.label} failed the gate. The recordings are in {self._out}."
            )
        return verdict

    def finish(self) -> None:
        self._report["passed"] = True
        self._save()

    def _with_patches(self, server: Server, recording: Recording) -> Recording:
        """Asked after the prompts, which give each kernel its chance to launch."""
        if (found := server.at_work()) is None or not found.outcomes:
            print("  Which patches are active is unknown: the server left no receipts here.")
            return recording
        for line in dict.fromkeys([found.summary(), *found.lines()]):
            print(f"  {line}")
        self._report["at_work"][server.label] = secrets.hide_in_json(found.as_json())
        self._save()
        return recording.model_copy(update={"patches": found.patches})

    def _save(self) -> None:
        write_json(self._out / "verify.json", self._report)


def _check_receipts(server: Server) -> str:
    if (node := server.node()) is None:
        raise sanity.NotApplicableError("no launcher on this machine runs that server")
    if problems := node.problems():
        raise ServerError(secrets.hide("; ".join(problems)))
    return f"{len(node.receipts())} processes have the patches that were asked for"
