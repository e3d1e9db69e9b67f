import os

import pytest

from glmpatch.host.json_files import MissingFileError, UnreadableFileError, read_json


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_form_is_read_unless_vllm_must_read_it_too(tmp_path, encoding):
    (path := tmp_path / "a.json").write_bytes('{\r\n"a": "é"}'.encode(encoding))
    assert read_json(path, "plan") == {"a": "é"}
    with pytest.raises(UnreadableFileError, match=f"saved as {encoding}, which vLLM cannot read"):
        read_json(path, "config", utf8_only=True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"a": ', {}, "is damaged"),
        ("[" * 100_000, {}, "is damaged"),
        ("[]", {}, "does not hold a JSON object"),
        ('{"a": NaN}', {"allow_nan": False}, "it holds NaN"),
        ("{}", {"max_bytes": 1}, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, options, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(UnreadableFileError, match=f"The plan {path} .*{message}"):
        read_json(path, "plan", **options)


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnreadableFileError, match="not a regular file"):
        read_json(tmp_path / "pipe", "plan")
    with pytest.raises(MissingFileError, match="is missing"):
        read_json(tmp_path / "absent", "plan")
