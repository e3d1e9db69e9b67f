"""Has lm-evaluation-harness ask and score a task. Importing this imports that optional library."""

import json
import math
import os
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NoReturn

from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.accuracy.paired import Scores
from glmpatch.host import secrets

Ask = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes the body of a chat request, and returns what `Client.choice` does."""

_SEED = 1234  # lm-eval's own for the examples in a prompt, so that those are the usual ones.
_ALL = "all tasks"


@dataclass
class Answers:
    """`cut_off` and `empty` count answers. `left_out` are metrics that are no mean of scores."""

    samples: dict[str, list[dict[str, Any]]]
    cut_off: int
    empty: int
    scores: Scores = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


class _Chat(LM):
    """lm-eval's own client sends the task's stop words, which would end a model's thinking."""

    tokenizer_name = ""

    def __init__(self, ask: Ask, users: int) -> None:
        super().__init__()
        self._ask, self._users = ask, users
        self.choices: list[dict[str, Any]] = []

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise ValueError("it begins the answer (gen_prefix), which leaves no room to think")
        return json.dumps(chat_history)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        with ThreadPool(self._users) as pool:  # Unlike an executor, it lets Ctrl-C end the run.
            answers = pool.imap(self._answer, requests)
            return list(tqdm(answers, total=len(requests), unit="answer", disable=None))

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        raise ValueError("it scores given texts. Choose a task of type generate_until, as gsm8k is")

    loglikelihood_rolling = loglikelihood

    def _answer(self, request: Any) -> str:
        settings = dict(normalize_gen_kwargs(request.args[1]))
        stops = settings.pop("until")
        del settings["do_sample"], settings["max_gen_toks"]
        self.choices.append(
            choice := self._ask({"messages": json.loads(request.args[0])} | settings)
        )
        # A server with no reasoning parser leaves the thoughts in the content.
        end_of_thoughts = None if choice["reasoning"] else "</think>"
        return postprocess_generated_text(choice["content"].lstrip(), stops, end_of_thoughts)


class Benchmark:
    """A task's or a group's name, or a task's YAML file, and how many questions of each to ask."""

    def __init__(self, name: str, limit: int | None) -> None:
        """Scores empty answers once, so that a task which cannot run costs no server's start."""
        self._limit = limit
        try:
            random.seed(0)  # Some tasks shuffle their choices.
            # To list the built-in tasks takes ten seconds.
            self._tasks = TaskManager(include_defaults=not os.path.isfile(name)).load([name])
            blank = self.run(lambda _: {"reasoning": "", "content": "", "finish_reason": "stop"}, 1)
            if not blank.scores:
                raise ValueError("none of its metrics is a mean over its questions")
        except Exception as error:  # A task is others' code and data, and may raise anything.
            cause = secrets.hide(f"{type(error).__name__}: {error}", secrets.known_secrets())
            raise GlmpatchError(
                f"The task {name} cannot be run. {printable(cause, 600)}"
            ) from error

    def run(self, ask: Ask, users: int) -> Answers:
        random.seed(0)
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(_SEED)  # Anew, so that each server gets the same prompts.
        found = evaluate(
            chat := _Chat(ask, users),
            self._tasks,
            limit=self._limit,
            bootstrap_iters=0,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
        )
        answers = Answers(
            found["samples"],
            cut_off=sum(each["finish_reason"] == "length" for each in chat.choices),
            empty=sum(not each["content"].strip() for each in chat.choices),
        )
        for task, samples in answers.samples.items():
            by_metric: dict[str, list[Any]] = {}
            for sample in samples:
                for metric in sample["metrics"]:
                    by_metric.setdefault(f"{metric},{sample['filter']}", []).append(sample[metric])
            for metric, values in by_metric.items():
                if not _is_mean(found["results"][task].get(metric), values):
                    answers.left_out.append(f"{task} {metric}")
                    continue
                answers.scores[task, metric] = list(map(float, values))
        if len(answers.samples) > 1:
            for (_, metric), values in list(answers.scores.items()):
                answers.scores.setdefault((_ALL, metric), []).extend(values)
        return answers


def _is_mean(figure: Any, values: Sequence[Any]) -> bool:
    try:
        return math.isclose(figure, statistics.fmean(values))
    except TypeError:  # BLEU, for one, keeps texts until the end.
        return False
