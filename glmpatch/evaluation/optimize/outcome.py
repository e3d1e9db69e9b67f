"""Turns the confirmation's results into a choice, and the choice into a settings file."""

import os
import shlex
from pathlib import Path

from glmpatch import envs
from glmpatch.evaluation.benchmark import conditions, sweep
from glmpatch.evaluation.benchmark.results import HEADLINE, Results
from glmpatch.evaluation.target import Target
from glmpatch.host import secrets
from glmpatch.serving.flags import words_of
from glmpatch.serving.settings_file import FILE, SettingsFile

UNPROVEN_FILE = "unproven.json"
_NOT_SETTINGS = ("--config", "--model", "--host", "--port")
_OF_THIS_MACHINE = (envs.PLAN, envs.DOCTOR, envs.FALLBACK)
_UNDECIDED = (
    "Nor was a loss. For a narrower interval, run again with a new --out and more --repeats, "
    "while nothing else runs on the node."
)


def write(results: Results, winner: str, target: Target) -> list[str]:
    """Write the settings, and return what to tell the user. `winner` has passed the gate.

    Unless its gain was shown, the settings are stock's, and its own are kept beside them.
    """
    baseline = results.sides[winner].baseline or ""
    ratio = results.comparisons()[winner].geometric_mean[HEADLINE]
    advice = []
    if ratio.stock_with_itself:
        chosen, why = baseline, "No patch is active with these arguments"
    elif ratio.verdict == "better":
        chosen, why = winner, "The gain is confirmed"
    elif ratio.verdict == "worse":
        chosen, why = baseline, "Stock vLLM wins"
    else:
        chosen, why = baseline, "No gain was shown"
        advice = [_UNDECIDED]
    given = [each for each in target.args.user_flags if each.option not in _NOT_SETTINGS]
    secret = [each for each in given if secrets.holds_secret(each.words())]
    kept = words_of([each for each in given if each not in secret])

    def save(name: str, path: Path, said: str) -> list[str]:
        side = results.sides[name]
        variables = sweep.environment(side.point)
        if name == winner:
            # The two lists are always written, so that a shell's own do not change the server.
            lists = dict.fromkeys(sweep.PATCH_LISTS.values(), "")
            variables = lists | _from_the_shell() | variables
        SettingsFile(
            arguments=[*kept, *sweep.arguments(side.point)],
            environment=variables,
            about={"outcome": said, "workloads": ", ".join(side.runs)} | results.environment,
        ).save(path)
        serve = ["serve", secrets.hide(target.model or ""), "--port", "8000"]
        return [said] + [
            f"{what} with: {shlex.join(['glmpatch', *words, '--settings', str(path)])}"
            for what, words in (("Serve it", serve), ("Hand it in", ["bundle"]))
        ]

    said = f"{why}. The settings are those of {chosen.removesuffix(' (baseline)')}."
    lines = save(chosen, target.out / FILE, said)
    lines[1:1] = advice
    if chosen == winner or ratio.stock_with_itself:
        (target.out / UNPROVEN_FILE).unlink(missing_ok=True)
    else:
        found = "was slower than stock" if ratio.verdict == "worse" else "showed no gain"
        said = f"Unproven: {winner}, the best patched candidate, passed the gate but {found}."
        lines += save(winner, target.out / UNPROVEN_FILE, said)
    if secret:
        names = ", ".join(each.name for each in secret)
        lines.append(f"The file holds no key, so give {names} again.")
    return lines


def _from_the_shell() -> dict[str, str]:
    """Our variables that hold elsewhere too. One in which a secret was hidden is left out."""
    return {
        name: value
        for name, value in conditions.our_variables().items()
        if name not in _OF_THIS_MACHINE and value == os.environ[name]
    }
