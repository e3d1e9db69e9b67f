import pytest

from glmpatch.plan.source import source_hash

KERNEL = """
@jit
def scale(x, factor: int = 2, *, name=None):
    assert x, f"{name!r:>{factor}} is {x:.3f}" "!"
    return {**x, "y": x[1:] * factor}
class Launcher: ...
"""


@pytest.fixture
def hash_with(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write_and_hash(changes):
        files = {"__init__.py": "raise SystemExit", "op/kernel.py": KERNEL, "other/kernel.py": ""}
        for name, text in (files | changes).items():
            path = tmp_path / "some_kernels" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return source_hash(["some_kernels.op"])

    return write_and_hash


def test_the_hash_is_the_same_on_every_python(hash_with):
    assert hash_with({}) == "6eb4357c7b667e43"


def test_comments_docstrings_layout_and_other_ops_do_not_count(hash_with):
    restyled = '\ufeff"""Doc."""' + KERNEL.replace("None):", "None,\n):  # why\n    'Doc.'")
    restyled = restyled.replace('"y"', "'y'").replace("\n", "\r\n")
    assert hash_with({}) == hash_with({"op/kernel.py": restyled, "other/kernel.py": "x = 1"})


@pytest.mark.parametrize(
    "changes",
    [
        {"op/kernel.py": KERNEL.replace("= 2", "= 2.0")},
        {"op/kernel.py": KERNEL.replace("[1:]", "[:1]")},
        {"op/kernel.py": KERNEL.replace("* factor", "+ factor")},
        {"op/deep/new.py": "x = 1"},
        {"shared.py": "x = 1"},
    ],
)
def test_code_counts(hash_with, changes):
    assert hash_with({}) != hash_with(changes)
