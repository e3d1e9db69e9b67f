"""Sends the gate's prompts to a server and checks that each answer is whole."""

import math
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate import acceptance
from glmpatch.evaluation.gate.prompts import Batch, LongContext, PromptSet, build
from glmpatch.evaluation.gate.recording import Answer, Calibration, Distribution, Recording
from glmpatch.evaluation.prompt_layouts import Own

TOP = 5  # The most that OpenAI's completions API allows.
_IMPOSSIBLE = -9999.0  # How that API spells minus infinity.
_REPEAT_THREADS, _USERS = 6, 4


def record(
    client: Client, source: str, own: Own = (), long_context: LongContext = None
) -> Recording:
    """Record the server on the gate's prompts and the user's `own`."""
    return record_prompts(client, source, build(client, own, long_context))


def record_like(client: Client, source: str, reference: Recording) -> Recording:
    """Record the server on the prompts that `reference` was given."""
    return record_prompts(client, source, reference.prompt_set, reference.token_ids)


def record_prompts(
    client: Client, source: str, prompt_set: PromptSet, token_ids: bool | None = None
) -> Recording:
    """Send one batch at a time, or a few that overlap.

    Tokens are ids if the server can, unless `token_ids` says.
    """
    if client.context is not None and prompt_set.context_needed > client.context:
        raise GlmpatchError(
            f"The reference needs a context of {prompt_set.context_needed:,} tokens, but "
            f"{client.url} takes {client.context:,}. Give both servers the same --max-model-len."
        )
    session = _Session(client, prompt_set, token_ids)
    answers: dict[int, list[Answer]] = {}
    drafts = {}
    for long in sorted({batch.is_long for batch in prompt_set.batches}):
        before = acceptance.read_counters(client)
        due = {n: batch for n, batch in enumerate(prompt_set.batches) if batch.is_long == long}
        overlapping = {n: batch for n, batch in due.items() if batch.arrival == "overlapping"}
        answers |= {n: session.ask(batch) for n, batch in due.items() if n not in overlapping}
        answers |= zip(overlapping, session.ask_at_once(overlapping.values(), _USERS), strict=True)
        drafts[long] = acceptance.between(before, acceptance.read_counters(client))
    return Recording(
        source=source,
        token_ids=session.token_ids,
        prompt_set=prompt_set,
        answers=[answers[number] for number in sorted(answers)],
        acceptance=drafts.get(False),
        long_acceptance=drafts.get(True),
    )


def with_repeat(client: Client, recording: Recording) -> Recording:
    """Calibrate with no restart: overlapping batches change the kernels' sizes and sums."""
    session = _Session(client, recording.prompt_set, recording.token_ids)
    answers = session.ask_at_once(recording.prompt_set.batches, _REPEAT_THREADS)
    calibration = Calibration("the same server, batched differently", answers)
    return recording.model_copy(update={"calibration": calibration})


class _Session:
    """One pass over the prompts, using whichever of vLLM's extensions the server takes."""

    def __init__(self, client: Client, prompt_set: PromptSet, token_ids: bool | None) -> None:
        self._client, self._prompt_set = client, prompt_set
        self._options: dict[str, Any] = {
            "ignore_eos": True,
            "repetition_penalty": 1.0,  # A checkpoint's generation config may set another.
            "cache_salt": secrets.token_hex(16),  # Earlier traffic must not answer for this pass.
            "return_tokens_as_token_ids": token_ids is not False,
        }
        probe = Batch("first request", [(prompt_set.batches[0].prompts[0][0], 2)], 1)
        try:
            (answer,) = self.ask(probe)
        except ServerError as error:
            if error.status not in (400, 422):
                raise
            self._options = {}
            (answer,) = self.ask(probe)
        self.token_ids = answer.tokens[0].startswith("token_id:")
        if token_ids and not self.token_ids:
            raise GlmpatchError(
                f"The reference names tokens by id, and {client.url} only by text. "
                "Record this server as the reference, and compare the other with it."
            )

    def ask_at_once(self, batches: Iterable[Batch], threads: int) -> list[list[Answer]]:
        pool = ThreadPoolExecutor(threads)
        try:
            return list(pool.map(self.ask, batches))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(self, batch: Batch) -> list[Answer]:
        prompts = self._prompt_set.prompts(batch)
        body = {
            "prompt": prompts if len(prompts) > 1 else prompts[0],
            "max_tokens": batch.new_tokens,
            "temperature": 0,
            "logprobs": TOP,
            "echo": batch.echo,
        }
        body |= self._options
        if batch.arrival == "alone" and "cache_salt" in body:
            body["cache_salt"] = secrets.token_hex(16)
        with asking(f'"{batch.name}"'):
            reply = self._client.json("/v1/completions", body)
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            if len(choices) != len(prompts):
                raise ServerError(f"{len(choices)} answers came for {len(prompts)} prompts.")
            # An echoed prompt is alone in its request, so the usage tells its length.
            echoed = reply["usage"]["prompt_tokens"] if batch.echo else 0
            return [answer_in(choice["logprobs"], echoed) for choice in choices]


@contextmanager
def asking(name: str) -> Iterator[None]:
    """Names the request in any error, and takes an answer of another shape for one."""
    try:
        yield
    except ServerError as error:
        raise ServerError(f"Prompt {name}: {error}", error.status) from error
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        problem = f"the answer is not in OpenAI's format ({printable(repr(error))})."
        raise ServerError(f"Prompt {name}: {problem}") from error


def answer_in(logprobs: dict[str, Any] | None, echoed: int) -> Answer:
    if logprobs is None:
        raise ServerError("the log-probabilities are null.")
    tokens, chosen, top = (logprobs[key] for key in ("tokens", "token_logprobs", "top_logprobs"))
    if len(tokens) < echoed:
        echoed = 0  # This server ignores `echo`.
    if len(tokens) == echoed:
        raise ServerError("the output is empty.")
    if not len(tokens) == len(chosen) == len(top):
        raise ServerError("some tokens have no log-probabilities.")
    # Nothing predicts the first token of a prompt.
    for position in range(1 if echoed else 0, len(tokens)):
        values = [chosen[position], *(top[position] or {"": None}).values()]
        if None in values:
            raise ServerError(f"a log-probability is null at position {position}.")
        if not all(map(math.isfinite, values)) or max(values) <= _IMPOSSIBLE:
            raise ServerError(f"a log-probability is NaN or infinite at position {position}.")
    generated, prompt = ([_trim(t) for t in part] for part in (top[echoed:], top[1:echoed]))
    return Answer(tokens[echoed:], generated, prompt)


def _trim(listed: Distribution) -> Distribution:
    """Servers also list a prompt's own token, however unlikely it is."""
    return dict(sorted(listed.items(), key=lambda item: -item[1])[:TOP])
