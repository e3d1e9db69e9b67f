import os
import stat
import subprocess
import sys

import pytest

from glmpatch.host.files import (
    MissingFileError,
    UnreadableFileError,
    read_json,
    replace_file,
    write_json,
)


def test_a_write_that_breaks_off_leaves_only_the_old_file(tmp_path):
    def cut_off():
        yield b"half"
        raise KeyboardInterrupt

    (path := tmp_path / "results").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        replace_file(path, cut_off())
    assert (os.listdir(tmp_path), path.read_bytes()) == (["results"], b"old")


def test_a_link_stays_a_link_and_the_longest_name_works(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / ("x" * 255))
    replace_file(link, [b"a", b"b"])
    assert link.is_symlink()
    assert target.read_bytes() == b"ab"


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return sorted(stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir())


def test_a_private_file_is_so_before_its_first_byte(tmp_path, open_umask):
    def chunks():
        assert modes(tmp_path) == [0o600]
        yield b"a prompt"

    replace_file(tmp_path / "prompts", chunks(), private=True)
    assert (modes(tmp_path), (tmp_path / "prompts").read_bytes()) == ([0o600], b"a prompt")


def test_a_private_file_does_not_inherit_from_the_one_it_replaces(tmp_path, open_umask):
    write_json(tmp_path / "a.json", {})
    assert modes(tmp_path) == [0o666]
    write_json(tmp_path / "a.json", {}, private=True)
    assert modes(tmp_path) == [0o600]


def test_a_start_can_use_the_module_without_pydantic():
    code = "import sys, glmpatch.host.files; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_form_is_read_unless_vllm_must_read_it_too(tmp_path, encoding):
    (path := tmp_path / "a.json").write_bytes('{\r\n"a": "é"}'.encode(encoding))
    assert read_json(path, "plan") == {"a": "é"}
    with pytest.raises(UnreadableFileError, match="UTF-8 with no byte order mark, as vLLM needs"):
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
