import os

import pytest

from glmpatch.host.atomic import replace_file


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
