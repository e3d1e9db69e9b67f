"""Gates the search's winner against stock vLLM, and then measures both anew."""

from dataclasses import replace

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import stock, sweep, variants
from glmpatch.evaluation.benchmark.session import Session
from glmpatch.evaluation.benchmark.variants import Variant
from glmpatch.evaluation.gate.prompts import LONG_IF_IT_FITS
from glmpatch.evaluation.gate.recording import FILE, Recording
from glmpatch.evaluation.gate.steps import Verification, calibrated
from glmpatch.evaluation.optimize import collectives
from glmpatch.evaluation.prompt_layouts import Own
from glmpatch.evaluation.target import Server

_NOT_LONG = " It had no long contexts: the server takes none, or the --reference holds none."


def confirm(
    session: Session,
    winner: Variant,
    stock_flags: sweep.Point,
    reference: Recording | None,
    own: Own,
) -> None:
    """Raises unless the gate passes and the comparison is whole. With no `reference`, makes one."""
    baselines = stock.baselines(winner.target, winner.point, stock_flags)
    if not session.results.gate:
        steps = Verification(session.out)
        if reference is None:
            reference = _record(session, steps, baselines[0], own)
        steps.check_reference(reference)
        reference.save(session.out / FILE)

        def gate(server: Server) -> None:
            steps.check(server)
            verdict = steps.gate(server, reference, exact=False)
            collectives.require_at_work(server, winner.point)
            steps.finish()
            session.results.gate = f"The gate passed. {verdict.summary}."
            if not any(batch.is_long for batch in reference.prompt_set.batches):
                session.results.gate += _NOT_LONG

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
        steps.record(server, own, repeat=False, long_context=LONG_IF_IT_FITS).save(path)

    recorded = replace(same, on_start=record)
    if not variants.measure(session, recorded, variants.opening_repeats(session)):
        raise GlmpatchError(
            "Stock vLLM could not be measured, so there is nothing to compare with."
        )
    if (reference := Recording.load(path)).calibration:
        return reference
    return calibrated(steps, same.target, reference, sweep.arguments(same.point))
