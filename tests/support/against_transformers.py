"""How far a server's recording is from transformers' own GLM model."""

from collections import defaultdict
from functools import cache

from glmpatch.checkpoint import reference
from glmpatch.evaluation.gate.measures import Group, distance
from glmpatch.evaluation.gate.prompts import SPARSE_BEYOND

# transformers' indexer needs memory by the square of the length.
_LONGEST = 2560


def distances_from_transformers(folder, recordings):
    """For each recording, the distances in each group, on that server's own greedy path."""
    model = reference.build_model(folder)

    @cache
    def truth(tokens):
        return reference.log_probabilities(model, tokens)

    return {name: _distances(recording, truth) for name, recording in recordings.items()}


def _distances(recording, truth):
    groups = defaultdict(list)
    prompt_set = recording.prompt_set
    for batch, answers in zip(prompt_set.batches, recording.answers, strict=True):
        # A forward pass for each prompt is slow: take the echoed ones, and one batch size.
        if not batch.echo and len(answers) != 7:
            continue
        for prompt, answer in zip(prompt_set.prompts(batch), answers, strict=True):
            if len(prompt) > _LONGEST:
                continue
            rows = truth((*prompt, *map(_id, answer.tokens[:-1])))
            for context, top in (*enumerate(answer.echoed, 1), *enumerate(answer.top, len(prompt))):
                row = rows[context - 1]
                listed = [*map(_id, top), int(row.argmax())]
                true = dict(
                    zip((f"token_id:{t}" for t in listed), row[listed].tolist(), strict=True)
                )
                group = Group(
                    context > SPARSE_BEYOND, "decode" if context > len(prompt) else "prefill"
                )
                groups[group].append(distance(top, true))
    return dict(sorted(groups.items()))


def _id(token):
    return int(token.removeprefix("token_id:"))
