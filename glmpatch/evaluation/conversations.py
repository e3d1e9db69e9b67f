"""Puts a file's requests together into conversations, and gives the whole body of each turn."""

import itertools
import random
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from glmpatch.evaluation import texts
from glmpatch.evaluation.prompt_layouts import BLOCK_TOKENS, Prompt
from glmpatch.evaluation.request_bodies import Json, texts_in

ANSWER_TOKENS = 512
"""For a request that names no length."""


def grouped(requests: Iterable[tuple[Prompt, list[Json]]]) -> list[Prompt]:
    """The last turn of each conversation, in the order in which they began.

    A request belongs to the session that it names, or else to a request whose messages it extends.
    """
    marked = [(prompt, _marks(messages)) for prompt, messages in requests]
    if all(prompt.start_s is not None for prompt, _ in marked):
        # A clock may count whole seconds, and then the shorter history came first.
        marked.sort(key=lambda pair: (pair[0].start_s, 0 if pair[0].is_addition else len(pair[1])))
    conversations: list[list[Prompt]] = []
    sessions: dict[str, tuple[list[Prompt], int]] = {}
    ending_in: dict[int, list[list[Prompt]]] = defaultdict(list)
    for prompt, marks in marked:
        turns, mark = sessions.get(prompt.session or "", ([], 0))
        if prompt.session is None or (turns and _overlaps(prompt, turns[-1])):
            known = next(filter(None, map(ending_in.get, reversed(marks[:-1]))), None)
            turns, extends = known.pop() if known else [], True
            ending_in[marks[-1]].append(turns)
        else:
            extends = prompt.is_addition or mark in marks
            sessions[prompt.session] = turns, marks[-1]
        if not turns:
            conversations.append(turns)
        elif extends:
            turns[-1] = replace(turns[-1], is_continued=True)
        turns.append(prompt)
    return [replace(last, earlier=tuple(earlier)) for *earlier, last in conversations]


def _overlaps(prompt: Prompt, before: Prompt) -> bool:
    """An agent's helpers share its session, and do not wait for each other."""
    if prompt.is_addition or prompt.start_s is None or before.end_s is None:
        return False
    return prompt.start_s < before.end_s


def _marks(messages: list[Json]) -> Sequence[int]:
    """A hash of each beginning. It is of the text alone, since clients move their cache marks."""
    chain = itertools.accumulate(messages, lambda mark, m: hash((mark, *texts_in(m))), initial=0)
    return array("q", chain)[1:]


def whole_body(turns: Sequence[Prompt], characters_per_token: float) -> Json:
    """That of the last turn. Prose stands in for text that the file gives only a length of.

    So it does for earlier answers: every server is asked the same, whatever it answers.
    """

    def prose(seed: object, tokens: int) -> str:
        characters = int(tokens * characters_per_token)
        text = texts.write(texts.sentence, random.Random(str(seed)), characters)
        return text[:characters]

    def filled(prompt: Prompt) -> Json:
        body = prompt.body()
        if prompt.blocks:
            text = "".join(prose(block, BLOCK_TOKENS) for block in prompt.blocks)
            body["messages"][-1]["content"] = text[
                : int(prompt.input_tokens * characters_per_token)
            ]
        return body

    body = filled(turns[-1])
    for before, turn in reversed([*itertools.pairwise(turns)]):
        if not turn.is_addition or before.route != turn.route:
            break
        answer = prose(zlib.crc32(before.packed), before.output_tokens or ANSWER_TOKENS)
        body["messages"][:0] = [
            *filled(before)["messages"],
            {"role": "assistant", "content": answer},
        ]
    return body
