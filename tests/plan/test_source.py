import pytest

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
    "op/config.py": "from some_kernels.other.layout import PAGE\nimport some_kernels._interpreter",
    "op/kernel.py": KERNEL,
    "op/late.py": "",
    "other/layout.py": "PAGE = 64",
    **dict.fromkeys(("op/reference.py", "other/op.py", "selfcheck.py", "_interpreter.py"), ""),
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
    assert hash_with({}) == "0b10f15a93bd71c8"


def test_comments_docstrings_and_layout_do_not_count(hash_with):
    restyled = '\ufeff"""Doc."""' + KERNEL.replace("None):", "None,\n):  # why\n    'Doc.'")
    restyled = restyled.replace('"y"', "'y'").replace("\n", "\r\n")
    assert hash_with({}) == hash_with({"op/kernel.py": restyled})


@pytest.mark.parametrize(
    "unused", ["op/reference.py", "other/op.py", "selfcheck.py", "_interpreter.py"]
)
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
