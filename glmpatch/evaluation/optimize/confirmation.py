"""Gates the search's winner against stock vLLM, and then measures both anew."""

from dataclasses import replace

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import stock, sweep, variants
from glmpatch.evaluation.benchmark.session import Session
from glmpatch.evaluation.benchmark.variants import Variant
from glmpatch.evaluation.gate.prompts import Own
from glmpatch.evaluation.gate.recording import FILE, Recording
from glmpatch.evaluation.gate.steps import Verification, second_configuration
from glmpatch.evaluation.target import STOCK, Server


def confirm(session: Session, winner: Variant, reference: Recording | None, own: Own) -> None:
    """Raises unless the gate passes and the comparison is whole. With no `reference`, makes one."""
    baselines = stock.baselines(winner.target, winner.point)
    if not session.results.gate:
        steps = Verification(session.out)
        if reference is None:
            reference = _record(session, steps, baselines[0], own)
        steps.check_reference(reference)
        reference.save(session.out / FILE)

        def gate(server: Server) -> None:
            steps.check(server)
            verdict = steps.gate(server, reference, exact=False)
            steps.finish()
            session.results.gate = f"The gate passed. {verdict.summary}."

        winner = replace(winner, on_start=gate)
        baselines = [replace(each, on_start=steps.check) for each in baselines]
    variants.bracket(session, winner, baselines)
    if winner.name not in session.results.comparisons():
        raise GlmpatchError(
            f"{winner.name} was not confirmed, so no settings and no figures were written."
        )


def _record(session: Session, steps: Verification, same: Variant, own: Own) -> Recording:
    """Stock is recorded in the start that measures it, and calibrated as glmpatch verify does."""
    path = session.out / FILE

    def record(server: Server) -> None:
        steps.check(server)
        steps.record(server, own, repeat=False).save(path)

    if not variants.measure(
        session, replace(same, on_start=record), variants.opening_repeats(session)
    ):
        raise GlmpatchError(
            "Stock vLLM could not be measured, so there is nothing to compare with."
        )
    reference = Recording.load(path)
    if reference.calibration:
        return reference
    arguments = [*sweep.arguments(same.point), *second_configuration()]
    with same.target.serve("calibration", STOCK, arguments) as server:
        return reference.calibrated_by(steps.record_like(server, reference))
