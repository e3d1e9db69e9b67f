import json

import pytest

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.prompt_file import read_prompts

PROMPTS = ["Café, “quoted”", "渡船 \u2028 goes on", "  indented {x}"]
FORMS = {
    "p.txt": "\n\n".join(PROMPTS),
    "p.jsonl": "\n".join(json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS),
    "p.jsonl.txt": "\n".join(json.dumps({"Text": p, "id": 1}) for p in PROMPTS) + "\n\n",
    "p.json": json.dumps(PROMPTS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, newline, encoding):
    path = tmp_path / name
    path.write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize("padding", range(1, 5))
def test_padding_with_nul_is_not_taken_for_utf_16(tmp_path, padding):
    path = tmp_path / "p.txt"
    path.write_bytes(FORMS["p.txt"].replace("\n", "\0" * padding + "\n", 1).encode())
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Hello", "Привет, мир\n", "你好\n世界\n"])
def test_short_utf_16_needs_no_mark(tmp_path, text, encoding):
    path = tmp_path / "p.txt"
    path.write_bytes(text.encode(encoding))
    assert read_prompts(path) == text.splitlines()


def test_windows_1252_is_read_and_announced(tmp_path, capsys):
    path = tmp_path / "p.txt"
    path.write_bytes(PROMPTS[0].encode("cp1252"))
    assert read_prompts(path) == PROMPTS[:1]
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"question": "b"}', "line 2: expected a string"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b"PK\x03\x04\0\0\0\0", "not a text file"),
        (b'"one prompt"\n"and a\0 next"', "line 2 holds a NUL"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    path = tmp_path / "p.jsonl"
    path.write_bytes(content)
    with pytest.raises(GlmpatchError, match=message):
        read_prompts(path)
