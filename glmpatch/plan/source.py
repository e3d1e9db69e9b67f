"""A hash of an op's kernels that changes with their code, and with nothing else."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path


def source_hash(packages: Sequence[str]) -> str:
    """Hashes the packages, and the modules directly in their top-level package. Imports none."""
    files: dict[str, Path] = {}
    for package in packages:
        top, *below = package.split(".")
        spec = importlib.util.find_spec(top)
        for root in map(Path, (spec and spec.submodule_search_locations) or ()):
            for path in (*root.glob("*.py"), *root.joinpath(*below).rglob("*.py")):
                files[f"{top}/{path.relative_to(root).as_posix()}"] = path
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(ascii([name, *_flatten(ast.parse(path.read_bytes(), name))]).encode())
    return digest.hexdigest()[:16]


def _flatten(node: object) -> Iterator[object]:
    """Stands in for `ast.dump`, whose text differs between Python versions."""
    if isinstance(node, ast.Constant):
        yield [node.value]
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in sorted(ast.iter_fields(node)):
            if isinstance(value, list):
                value = [item for item in value if not _is_inert(item, node)]
            # Newer versions add fields, which are empty in code that older ones can parse.
            if value is not None and value != []:
                yield field
                yield from _flatten(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            yield from _flatten(item)
    else:
        yield node


def _is_inert(node: object, parent: ast.AST) -> bool:
    """Docstrings, and the empty strings that some versions put between an f-string's parts."""
    if isinstance(parent, ast.JoinedStr):
        return isinstance(node, ast.Constant) and node.value == ""
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )
