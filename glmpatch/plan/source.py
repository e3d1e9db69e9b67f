"""A hash of an op's kernels that changes with their code, and with nothing else."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

_ENTRY_MODULES = ("op", "config")


def source_hash(packages: Sequence[str]) -> str:
    """Hashes the packages' `op` and `config`, and what they import from their top-level package.

    It follows import statements, also inside functions, and runs none.
    """
    trees: dict[str, ast.Module] = {}
    waiting = [f"{package}.{module}" for package in packages for module in _ENTRY_MODULES]
    while waiting:
        name = waiting.pop()
        if name in trees or not (path := _file_of(name)):
            continue
        trees[name] = ast.parse(path.read_bytes(), path)
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        top = f"{name.partition('.')[0]}."
        waiting += (each for each in _imports(trees[name], package) if each.startswith(top))
    digest = hashlib.sha256()
    for name in sorted(trees):
        digest.update(ascii([name, *_flatten(trees[name])]).encode())
    return digest.hexdigest()[:16]


def _file_of(module: str) -> Path | None:
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top)
    places = [Path(root, *below) for root in (spec and spec.submodule_search_locations) or ()]
    files = (file for at in places for file in (at.with_suffix(".py"), at / "__init__.py"))
    return next(filter(Path.is_file, files), None)


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Every dotted name that might be an imported module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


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
