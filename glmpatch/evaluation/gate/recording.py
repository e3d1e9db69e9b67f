"""What a server answered to the gate's prompts, and the file that stores it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.gate.acceptance import Acceptance
from glmpatch.evaluation.gate.prompts import PromptSet
from glmpatch.host.files import read_stored, write_atomically

FILE = "reference.json"

Distribution = Annotated[dict[str, FiniteFloat], Field(min_length=1)]
"""The likeliest tokens at one position, with their log-probabilities."""


@dataclass(frozen=True)
class Answer:
    """`top[i]` is what `tokens[i]` was chosen from; `echoed[i]` predicts prompt token i + 1."""

    tokens: list[str]
    top: list[Distribution]
    echoed: list[Distribution]


Answers = list[list[Answer]]
"""One answer for each prompt of each batch."""


@dataclass(frozen=True)
class Calibration:
    """The answers of a second correct configuration, which show how far correct ones differ."""

    source: str
    answers: Answers


@dataclass(frozen=True)
class Sample:
    """An answer to a request with no log-probabilities, which its server then scored as a prompt.

    `logprobs[i]` is that of `tokens[i]`, and `top[i]` are the largest at its position. `fields`
    holds the answer's texts by name, and `spelling` what its tokens spell, if the server says.
    """

    kind: str
    temperature: Annotated[float, Field(ge=0, le=1)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    spelling: str | None = None
    logprobs: list[FiniteFloat] = field(default_factory=list)
    top: list[list[FiniteFloat]] = field(default_factory=list)


class Recording(BaseModel):
    """With `token_ids`, tokens are spelt "token_id:17"; otherwise they are text.

    `acceptance` is None with no MTP; `long_acceptance` counts the long contexts apart. `patches`
    are the active ones, or None where nobody could tell.
    """

    # The first has no `arrival` in its batches, and only the third has `samples`.
    format: Literal["glmpatch-recording/1", "glmpatch-recording/2", "glmpatch-recording/3"] = (
        "glmpatch-recording/3"
    )
    source: str
    token_ids: bool
    bf16: bool = False
    prompt_set: PromptSet
    answers: Answers
    calibration: Calibration | None = None
    acceptance: Acceptance | None = None
    long_acceptance: Acceptance | None = None
    patches: list[str] | None = None
    samples: list[Sample] = []

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        batches, known = self.prompt_set.batches, self.prompt_set.texts
        sizes = [len(batch.prompts) for batch in batches]
        if not sizes or any(name not in known for b in batches for name, _ in b.prompts):
            raise ValueError("prompts are missing")
        for answers in (self.answers, *([self.calibration.answers] if self.calibration else [])):
            whole = all(0 < len(a.tokens) == len(a.top) for batch in answers for a in batch)
            if not whole or [len(batch) for batch in answers] != sizes or 0 in sizes:
                raise ValueError("answers are missing")
        if not all(len(each.logprobs) == len(each.top) and all(each.top) for each in self.samples):
            raise ValueError("scores are missing")
        drafts = [*(self.acceptance or ()), *(self.long_acceptance or ())]
        if not all(0 <= each.accepted <= each.verified and each.verified for each in drafts):
            raise ValueError("the counts of drafts are impossible")
        return self

    def calibrated_by(self, other: "Recording") -> "Recording":
        """Return this recording with `other` as its second correct configuration."""
        self.check_comparable(other)
        return self.model_copy(update={"calibration": Calibration(other.source, other.answers)})

    def check_comparable(self, other: "Recording") -> None:
        if (self.prompt_set, self.token_ids) != (other.prompt_set, other.token_ids):
            raise GlmpatchError(
                f"{printable(self.source)} and {printable(other.source)} were recorded with "
                "different prompts, tokenizers or context lengths, so they cannot be compared."
            )

    def save(self, path: Path) -> None:
        """Private, since it may hold the user's prompts."""
        write_atomically(path, self.model_dump_json(), private=True)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        return read_stored(cls, path, "recording", FILE)
