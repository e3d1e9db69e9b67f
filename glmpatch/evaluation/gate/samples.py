"""Asks as users do, with no log-probabilities, and then has the server score what it wrote.

Only such requests reach a replayed sampler. Their tokens part from the reference's at the first
near-tie or random draw, but their scores come from prefill, which is compared with the reference.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from glmpatch.evaluation import texts
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate.recorder import TOP, answer_in, asking
from glmpatch.evaluation.gate.recording import Recording, Sample

# A step is replayed from the second with the same requests, and may yield eight tokens each.
_NEW_TOKENS = 40
_GREEDY, _CHAT = Sample("greedy"), Sample("chat")
_NUCLEUS = Sample("sampled at temperature 0.6 and top-p 0.8", temperature=0.6, top_p=0.8)
# Each kind of sampling has its graph, and eight requests have graphs at every draft length.
_BATCHES = (
    (*[Sample("sampled at temperature 1", temperature=1.0)] * 4, _GREEDY, _GREEDY, _CHAT, _CHAT),
    (*[_NUCLEUS] * 4, _GREEDY, _GREEDY, _CHAT, _CHAT),
)
# A checkpoint's generation config may set others, which no graph serves.
_NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}


def with_samples(client: Client, recording: Recording) -> Recording:
    """It gets none if the server does not say which tokens it wrote, or scores no prompt."""
    return recording.model_copy(update={"samples": _take(client) if recording.token_ids else []})


def _take(client: Client) -> list[Sample]:
    samples: list[Sample] = []
    with asking("with no log-probabilities"):
        for number, batch in enumerate(_BATCHES):
            with ThreadPoolExecutor(len(batch)) as pool:
                asked = [
                    pool.submit(_ask, client, each, seed, streamed=number == 1)
                    for seed, each in enumerate(batch, len(samples))
                ]
            samples += [each.result() for each in asked]
            if not all(each.prompt for each in samples):
                return []
        return _scored(client, samples)


def _ask(client: Client, kind: Sample, seed: int, *, streamed: bool) -> Sample:
    text = texts.write(texts.sentence, random.Random(seed), 120).rstrip()
    path, body = "/v1/completions", dict[str, Any](prompt=text)
    if kind is _CHAT:
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
        if seed % 2:
            # Where the template has no switch, `turns` would lower an effort that is not given.
            body["chat_template_kwargs"] = {"enable_thinking": False, "reasoning_effort": "max"}
    body |= {"max_tokens": _NEW_TOKENS, "temperature": kind.temperature, "top_p": kind.top_p}
    body |= _NEUTRAL | {"ignore_eos": True, "return_token_ids": True}
    choice = client.choice(path, body, streamed=streamed)
    if choice["prompt_token_ids"] and len(choice["token_ids"]) != _NEW_TOKENS:
        raise ServerError(f"{len(choice['token_ids'])} tokens came, not {_NEW_TOKENS}.")
    return replace(
        kind,
        prompt=choice["prompt_token_ids"],
        tokens=choice["token_ids"],
        fields={name: choice[name] for name in ("text", "reasoning", "content") if choice[name]},
        spelling=client.optional("/detokenize", {"tokens": choice["token_ids"]}).get("prompt"),
    )


def _scored(client: Client, samples: list[Sample]) -> list[Sample]:
    prompts = [each.prompt + each.tokens for each in samples]
    body = {"prompt": prompts, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": TOP}
    choices = client.json("/v1/completions", body | {"return_tokens_as_token_ids": True})["choices"]
    scored = []
    for each, choice in zip(samples, sorted(choices, key=lambda c: c["index"]), strict=True):
        start, end = len(each.prompt), len(each.prompt) + len(each.tokens)
        if not (echoed := answer_in(choice["logprobs"], end).echoed):
            return []
        top = [list(listed.values()) for listed in echoed[start - 1 :]]
        scored.append(
            replace(each, logprobs=choice["logprobs"]["token_logprobs"][start:end], top=top)
        )
    return scored
