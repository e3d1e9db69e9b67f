"""Score stock vLLM and glmpatch on a task of lm-evaluation-harness, and compare them."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation import target as targets
from glmpatch.evaluation.accuracy import paired
from glmpatch.evaluation.benchmark import conditions
from glmpatch.evaluation.benchmark.session import positive
from glmpatch.evaluation.client import Client, base_url
from glmpatch.evaluation.gate.steps import reference_env
from glmpatch.evaluation.target import Target
from glmpatch.host.files import write_atomically, write_json
from glmpatch.host.secrets import hide

FILE = "accuracy.json"
_FORMAT = "glmpatch-accuracy/1"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    targets.add_arguments(parser)
    add = parser.add_argument_group("accuracy").add_argument
    add("--task", default="gsm8k", metavar="NAME|FILE", help="default: %(default)s")
    add("--baseline", default="stock", metavar="stock|URL", help="default: launch stock vLLM")
    add("--baseline-api-key", help="the key for that URL")
    for option, default, meaning in (
        ("--limit", None, "ask only the first N questions of each task"),
        ("--max-tokens", 32768, "for an answer and its thinking (default %(default)s)"),
        ("--concurrency", 64, "questions at a time (default %(default)s)"),
    ):
        add(option, type=positive(int), default=default, metavar="N", help=meaning)
    return targets.run_script(parser, _run, argv)


def _run(args: argparse.Namespace) -> int:
    try:
        from glmpatch.evaluation.accuracy.harness import Benchmark
    except ImportError as error:
        raise GlmpatchError(
            f"This needs lm-evaluation-harness ({error}). In a checkout: pip install '.[accuracy]'"
        ) from error
    target = targets.from_arguments(args, "accuracy")
    sides = _sides(args, target)
    if (path := target.out / FILE).exists():
        raise GlmpatchError(f"{target.out} holds the scores of an earlier run: give another --out.")
    benchmark = Benchmark(args.task, args.limit)
    about, scores = {}, {}
    for name, (side, variables) in sides.items():
        with side.serve(name, variables) as server:
            print(f"Asking {server.label}", flush=True)

            def ask(body: dict[str, Any], client: Client = server.client) -> dict[str, Any]:
                # Streamed, since the limit on a wait then holds for a token and not an answer.
                body["max_tokens"] = args.max_tokens
                return client.choice("/v1/chat/completions", body, streamed=True)

            answers = benchmark.run(ask, args.concurrency)
            samples = json.dumps(answers.samples, default=str)
            write_atomically(target.out / f"{name}.samples.json", samples, private=True)
            found, scores[name] = server.at_work(), answers.scores
            about[name] = {
                "server": server.label,
                "patches": hide(found.summary(), side.secrets) if found else "unknown",
                "synthetic": server.synthetic,
                "cut_off": answers.cut_off,
                "empty": answers.empty,
                "left_out": answers.left_out,
            }
    baseline, candidate = scores.values()
    rows = {
        key: paired.compare(baseline[key], candidate[key]) for key in baseline if key in candidate
    }
    settings = {"task": args.task, "limit": args.limit, "max_tokens": args.max_tokens}
    result = {
        "format": _FORMAT,
        "settings": settings | ({} if target.url else conditions.of_launches(target)),
        "environment": conditions.environment(launching=not target.url)
        | conditions.installed_versions(["lm_eval"]),
        "sides": about,
        "scores": [{"task": key[0], "metric": key[1]} | asdict(row) for key, row in rows.items()],
    }
    write_json(path, result)
    _show(about, rows)
    print(f"Wrote {path}")
    return 0


def _sides(args: argparse.Namespace, target: Target) -> dict[str, tuple[Target, dict[str, str]]]:
    """Each with its variables. Running servers must answer now, and not after an hour."""
    if not (target.url or Env.read().patching):
        raise GlmpatchError("With GLMPATCH=off this would launch stock vLLM in place of glmpatch.")
    if args.baseline != "stock":
        baseline = Target(target.out, url=base_url(args.baseline), api_key=args.baseline_api_key)
    elif target.url:
        raise GlmpatchError("A running server needs another to compare with: give --baseline URL.")
    else:
        baseline = target
    for each in (baseline, target):
        if each.url and not targets.is_dry_run():
            print(f"{each.url} serves {Client(each.url, each.api_key, each.served_name).model}")
    variables = {} if baseline.url else reference_env(target)
    return {"baseline": (baseline, variables), "candidate": (target, {})}


def _show(about: Mapping[str, Any], rows: Mapping[tuple[str, str], paired.Paired]) -> None:
    for name, side in about.items():
        print(f"\nThe {name} is {side['server']}. Active: {side['patches']}")
        print(f"  Answers cut off by --max-tokens: {side['cut_off']}. Empty: {side['empty']}.")
        if side["synthetic"]:
            print("  Its weights are synthetic, so its score means nothing.")
        if side["left_out"]:
            print(
                f"  No mean over questions, so left out: {printable(', '.join(side['left_out']))}"
            )
    for (task, metric), row in rows.items():
        print(
            f"\n{printable(f'{task} {metric}')}, on {row.questions:,} questions: "
            f"baseline {row.baseline:.2%}, candidate {row.candidate:.2%}\n"
            f"  Difference: {100 * row.difference:+.2f} points ({paired.CONFIDENCE:.0%} interval "
            f"{100 * row.low:+.2f} to {100 * row.high:+.2f}), higher on {row.higher} and lower on "
            f"{row.lower}. That is {'no' if row.low <= 0 <= row.high else 'a'} clear difference."
        )
