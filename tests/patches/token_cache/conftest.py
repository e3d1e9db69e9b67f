"""Real tokenizers with chat templates, each in a folder that vLLM's front end can load."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig

from glmpatch.checkpoint.tokenizer import write_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Words, up to three digits, punctuation with its line ends, and runs of space: GLM's kind of split.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }} {{ eos_token }} {% endfor %}"
)
# As GLM's does, this shows reasoning only since the user's last message.
DROP_REASONING = """\
{%- set last = namespace(user=0) -%}
{%- for m in messages -%}{%- if m.role == 'user' -%}{%- set last.user = loop.index -%}{%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- if message.reasoning and loop.index > last.user -%}
    {{- '<think>' ~ message.reasoning ~ '</think>' -}}
  {%- endif -%}
"""


def from_hub(name):
    """The only download in the tests: a few megabytes, once."""
    with pytest.MonkeyPatch.context() as online:
        online.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            folder = huggingface_hub.snapshot_download(name, allow_patterns=["tokenizer*"])
        except OSError as error:
            pytest.skip(f"cannot get {name}: {error}")
    return AutoTokenizer.from_pretrained(folder)


def with_glms_format(folder):
    """SmolLM2's vocabulary, under the added tokens and the template of our synthetic GLM."""
    write_tokenizer(folder, 1000)
    glm, tokenizer = AutoTokenizer.from_pretrained(folder), from_hub(SMOL)
    backend = tokenizer.backend_tokenizer
    backend.add_tokens(list(glm.added_tokens_decoder.values()))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.save(str(folder / "tokenizer.json"))
    template = glm.chat_template.replace("{%- for message in messages -%}\n", DROP_REASONING)
    (folder / "chat_template.jinja").write_text(template)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    def build(name):
        folder = tmp_path_factory.mktemp("model")
        if name == "synthetic":
            write_tokenizer(folder, 2000)
        elif name == "GLM's format":
            with_glms_format(folder)
        elif name == "MODEL_PATH":
            source = Path(os.environ.get(name) or pytest.skip("MODEL_PATH is not set"))
            for path in (*source.glob("tokenizer*"), *source.glob("chat_template*")):
                shutil.copy(path, folder)
        else:
            tokenizer = from_hub(name)
            tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
            tokenizer.save_pretrained(folder)
        LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=200_000).save_pretrained(folder)
        return str(folder)

    return build
