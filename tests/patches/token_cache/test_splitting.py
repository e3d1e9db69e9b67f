"""Whatever its added tokens and its pipeline, a tokenizer is either declined or split exactly."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, TokenizersBackend

from glmpatch.patches.token_cache import splitting
from glmpatch.patches.token_cache.splitting import InexactSplitError, Splitter

LETTERS = "abA<> "
MERGES = [("a", "b"), ("▁", "a"), (" ", " "), ("b", "<"), (">", "a"), ("ab", "ab")]
PIPELINES = [
    (None, None),
    (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    (normalizers.Lowercase(), pre_tokenizers.Whitespace()),
    (normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")]), None),
]


def tokenizer_with(added, pipeline=(None, None), dropout=None, kind=TokenizersBackend, **options):
    vocabulary = [*LETTERS, "▁", *map("".join, MERGES)]
    backend = Tokenizer(
        models.BPE({text: i for i, text in enumerate(vocabulary)}, MERGES, dropout=dropout)
    )
    backend.normalizer, backend.pre_tokenizer = pipeline
    backend.add_tokens(added)
    return kind(tokenizer_object=backend, **options)


added_tokens = st.builds(
    AddedToken,
    st.text(LETTERS, min_size=1, max_size=3) | st.sampled_from(["<a>", "<b>", "<A>", "<a>b"]),
    **dict.fromkeys(("lstrip", "rstrip", "normalized", "special"), st.booleans()),
).filter(lambda token: token.content.strip())


@settings(max_examples=200, deadline=None)
@given(
    st.lists(added_tokens, min_size=1, max_size=3, unique_by=lambda token: token.content.lower()),
    st.sampled_from(PIPELINES),
    st.data(),
)
def test_the_pieces_ids_join_to_those_of_the_whole(added, pipeline, data):
    tokenizer = tokenizer_with(added, pipeline)
    try:
        splitter = Splitter(tokenizer)
    except InexactSplitError:
        return
    words = st.sampled_from([*LETTERS, *(token.content for token in added)])
    text = "".join(data.draw(st.lists(words, min_size=10, max_size=40)))
    with pytest.MonkeyPatch.context() as short:
        short.setattr(splitting, "MIN_PIECE", data.draw(st.integers(1, 4)))
        pieces = list(splitter.pieces(text))
    assert "".join(pieces) == text
    assert [i for piece in pieces for i in tokenizer.encode(piece)] == tokenizer.encode(text)


def test_a_cut_falls_before_an_added_token_once_the_piece_is_long_enough():
    short, long = "<a>b", "<a>" + "b" * splitting.MIN_PIECE
    pieces = Splitter(tokenizer_with(["<a>"])).pieces(short + long + long + short + short)
    assert list(pieces) == [short + long, long, short + short]


class Reversing(TokenizersBackend):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text[::-1], **options)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tokenizer_with([]), "no added token"),
        (lambda: tokenizer_with(["aba"]), "no added token"),
        (lambda: tokenizer_with([AddedToken("<a>", lstrip=True)]), "no added token"),
        (lambda: tokenizer_with(["<a>", AddedToken("bA", single_word=True)]), "around it"),
        (lambda: tokenizer_with(["<a>"], dropout=0.1), "at random"),
        (lambda: tokenizer_with(["<a>"], split_special_tokens=True), "as plain text"),
        (lambda: tokenizer_with(["<a>"], kind=Reversing), "Reversing encodes with code"),
        (ByT5Tokenizer, "does not run on"),
    ],
)
def test_an_inexact_split_is_declined_with_its_reason(build, reason):
    with pytest.raises(InexactSplitError, match=reason):
        Splitter(build())
