from pathlib import Path

import pytest

from glmpatch.ops import OPS
from glmpatch.plan.source import source_hash

KERNEL = """
@jit
def scale(x, factor: int = 2, *, name=None):
    assert x, f"{name!r:>{factor}} is {x:.3f}" "!"
    return {**x, "y": x[1:] * factor}
class Launcher: ...
"""
FILES = {
    "__init__.py": "raise SystemExit",
    "op/op.py": "import torch\nfrom some_kernels.op import kernel\ndef f(): from . import late",
    "op/config.py": "from some_kernels.other.layout import PAGE",
    "op/kernel.py": KERNEL,
    "op/late.py": "",
    "other/layout.py": "PAGE = 64",
    **dict.fromkeys(("op/reference.py", "other/op.py", "selfcheck.py"), ""),
}


@pytest.fixture
def hash_with(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write_and_hash(changes):
        for name, text in (FILES | changes).items():
            path = tmp_path / "some_kernels" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return source_hash(["some_kernels.op"])

    return write_and_hash


def test_the_hash_is_the_same_on_every_python(hash_with):
    assert hash_with({}) == "6197e762e218696a"


def test_comments_docstrings_and_layout_do_not_count(hash_with):
    restyled = '\ufeff"""Doc."""' + KERNEL.replace("None):", "None,\n):  # why\n    'Doc.'")
    restyled = restyled.replace('"y"', "'y'").replace("\n", "\r\n")
    assert hash_with({}) == hash_with({"op/kernel.py": restyled})


@pytest.mark.parametrize("unused", ["op/reference.py", "other/op.py", "selfcheck.py"])
def test_what_the_kernels_do_not_compile_in_does_not_count(hash_with, unused):
    assert hash_with({}) == hash_with({unused: "x = 1"})


@pytest.mark.parametrize(
    "changes",
    [
        {"op/kernel.py": KERNEL.replace("= 2", "= 2.0")},
        {"op/kernel.py": KERNEL.replace("[1:]", "[:1]")},
        {"op/kernel.py": KERNEL.replace("* factor", "+ factor")},
        {"op/late.py": "x = 1"},
        {"other/layout.py": "PAGE = 32"},
    ],
)
def test_code_counts(hash_with, changes):
    assert hash_with({}) != hash_with(changes)


def test_our_ops_hash_what_their_kernels_compile_in(monkeypatch):
    read, hashed_by = Path.read_bytes, {}
    for name, op in OPS.items():

        def recording(path, name=name):
            hashed_by.setdefault(f"{path.parent.name}/{path.stem}", set()).add(name)
            return read(path)

        monkeypatch.setattr(Path, "read_bytes", recording)
        source_hash(op.packages)
    assert hashed_by["nvfp4_moe/_cute"] == {"moe", "all_reduce"}
    assert "projections" in hashed_by["sparse_mla/layout"]
    unused = ("selfcheck", "_interpreter", "reference", "cases")
    assert not [module for module in hashed_by if module.endswith(unused)]
