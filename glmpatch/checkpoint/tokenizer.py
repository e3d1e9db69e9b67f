"""A byte-level tokenizer of any size, with GLM's special tokens and chat format."""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_END = "<|endoftext|>"
_STOPS = (_END, "<|user|>", "<|observation|>")
_CONTROL = (*_STOPS, "<|system|>", "<|assistant|>", "[gMASK]", "<sop>")
# The reasoning and tool parsers read these from the text, so decoding must not skip them.
_MARKUP = tuple(
    f"<{slash}{tag}>"
    for tag in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
)
_BYTES = 256
_SPACE = "Ġ"  # how byte-level BPE spells a space

_CHAT_TEMPLATE = """\
{{- '[gMASK]<sop>' -}}
{%- if tools -%}
  {{- '<|system|>You may call these tools:\\n' -}}
  {%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|observation|><tool_response>' ~ message.content ~ '</tool_response>' -}}
  {%- else -%}
    {{- '<|' ~ message.role ~ '|>' ~ (message.content or '') -}}
    {%- for call in message.tool_calls or [] -%}
      {{- '<tool_call>' ~ call.function.name -}}
      {%- for key, value in call.function.arguments.items() -%}
        {{- '<arg_key>' ~ key ~ '</arg_key><arg_value>' ~ value ~ '</arg_value>' -}}
      {%- endfor -%}
      {{- '</tool_call>' -}}
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|assistant|>' ~ ('</think>' if enable_thinking is false else '<think>') -}}
{%- endif -%}
"""


def word_ids(vocab_size: int) -> range:
    """The ids that decode to letters. Single bytes come before them and special tokens after."""
    return range(_BYTES, vocab_size - len(_CONTROL) - len(_MARKUP))


def special_ids(vocab_size: int) -> dict[str, Any]:
    """The token ids that config.json and generation_config.json name."""
    first = word_ids(vocab_size).stop
    return {"eos_token_id": list(range(first, first + len(_STOPS))), "pad_token_id": first}


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Write a tokenizer that encodes any text and decodes every id below `vocab_size`."""
    # Imported here because activation imports this module and has to stay quick.
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    merges = list(itertools.islice(_merges(), len(word_ids(vocab_size))))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    built = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(list(_CONTROL))
    built.add_tokens([AddedToken(tag, normalized=False) for tag in _MARKUP])
    built.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _END,
        "model_max_length": 1048576,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def _merges() -> Iterator[tuple[str, str]]:
    """Every run of letters, with and without a leading space, shortest first."""
    stems = [_SPACE, *string.ascii_lowercase]
    while True:
        longer = list(itertools.product(stems, string.ascii_lowercase))
        yield from longer
        stems = [stem + letter for stem, letter in longer]
