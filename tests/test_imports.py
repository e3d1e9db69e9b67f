"""Imports point one way. Patch records and trials name code by strings, so those count too."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package imports only from the rows below its own.
LAYERS = [
    "cli",
    "cloud",
    "evaluation metrics",
    "serving",
    "tuning",
    "patches",
    "ops",
    "plan",
    "patching",
    "checkpoint",
    "host",
    "envs",
    "errors",
]
ROW = {package: row for row, packages in enumerate(LAYERS) for package in packages.split()}
_MODULE_STRING = re.compile(r"(glmpatch(?:_kernels)?(?:\.\w+)+)(?::[\w.]+)?")


def imports(source):
    """Dotted names, down to the imported attribute."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "write the whole name"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and (name := _MODULE_STRING.fullmatch(str(node.value))):
            yield name[1]


def violations(module, source):
    own = module.split(".")
    for name in imports(source):
        top, package, *_ = parts = [*name.split("."), ""]
        if own[0] == "glmpatch_kernels" and top in ("vllm", "glmpatch"):
            yield f"{module} imports {name}: the kernels stand alone"
        if top not in ("glmpatch", "glmpatch_kernels"):
            continue
        private = next((i for i, part in enumerate(parts) if re.match("_(?!_)", part)), None)
        if private and own[:private] != parts[:private]:
            yield f"{module} imports {name}, which is private to its package"
        known = top == own[0] == "glmpatch" and package in ROW and own[1] in ROW
        if known and package != own[1] and ROW[package] <= ROW[own[1]]:
            yield f"{module} imports {name}, which is not below it"


def test_the_project_keeps_the_rules():
    found = []
    for folder in (ROOT / "glmpatch", ROOT / "kernels/glmpatch_kernels", ROOT / "bench"):
        for path in folder.rglob("*.py"):
            module = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            found += violations(module, path.read_bytes())
    assert not found, "\n".join(found)


def test_every_package_has_its_row():
    present = {path.parent.name for path in ROOT.glob("glmpatch/*/__init__.py")}
    assert present | {path.stem for path in ROOT.glob("glmpatch/[!_]*.py")} <= ROW.keys()


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("glmpatch.plan.store", "def f():\n    from glmpatch import tuning"),
        ("glmpatch.ops.moe.adapter", "TRIAL = 'glmpatch.serving.flags:integer'"),
        ("glmpatch.metrics.collector", "import glmpatch.evaluation.client"),
        ("glmpatch.ops.moe.trial", "from glmpatch_kernels.nvfp4_moe import _decode"),
        ("glmpatch.serving.status", "from glmpatch.plan.store import _SHIPPED"),
        ("glmpatch_kernels.indexer.op", "import vllm"),
    ],
)
def test_a_breach_is_found(module, source):
    assert len(list(violations(module, source))) == 1
