"""Finds definitions in a module's source without importing it.

Importing vLLM's model code takes tens of seconds and can start CUDA, so targets are checked here.
"""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Definition(NamedTuple):
    module: str
    node: ast.stmt


def source_file(module: str) -> Path | None:
    top, *parts = module.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None:
        return None
    candidates = [] if parts or not spec.origin else [Path(spec.origin)]
    for root in spec.submodule_search_locations or ():
        stem = Path(root, *parts)
        candidates += [stem / "__init__.py", stem.with_suffix(".py")]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


def parameter_names(function: Function) -> tuple[str, ...]:
    args = function.args
    listed = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return tuple(arg.arg for arg in listed if arg)


class SourceIndex:
    """Looks names up, through `from` imports and base classes. Each file is parsed once."""

    def __init__(self) -> None:
        self._modules: dict[str, tuple[str, list[ast.stmt]]] = {}

    def find(self, module: str, attribute: str) -> ast.stmt | None:
        """The statement that defines "name" or "Class.name" for that module."""
        name, *members = attribute.split(".")
        found = self._global(module, name, frozenset())
        for member in members:
            found = found and self._member(found, member)
        return found.node if found else None

    def _parse(self, module: str) -> tuple[str, list[ast.stmt]]:
        """The package that relative imports start from, and the module's statements."""
        if module not in self._modules:
            path = source_file(module)
            package = module if path and path.stem == "__init__" else module.rpartition(".")[0]
            self._modules[module] = package, ast.parse(path.read_bytes()).body if path else []
        return self._modules[module]

    def _global(self, module: str, name: str, seen: frozenset[str]) -> _Definition | None:
        if (key := f"{module}:{name}") in seen:
            return None
        package, body = self._parse(module)
        node = _last_binding(body, name)
        if isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            real_name = next(alias.name for alias in node.names if _bound_name(alias) == name)
            return self._global(origin, real_name, seen | {key})
        return _Definition(module, node) if node else None

    def _member(self, owner: _Definition, name: str) -> _Definition | None:
        if not isinstance(owner.node, ast.ClassDef):
            return None
        if node := _last_binding(owner.node.body, name):
            return _Definition(owner.module, node)
        for base in owner.node.bases:
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name):
                parent = self._global(owner.module, base.id, frozenset())
                if parent and parent != owner and (found := self._member(parent, name)):
                    return found
        return None


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.ImportFrom):
        return [_bound_name(alias) for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            # The main branch comes last, so that it wins over a fallback.
            yield from _statements([*node.orelse, *node.body])
        else:
            yield node


def _last_binding(body: list[ast.stmt], name: str) -> ast.stmt | None:
    bindings = [node for node in _statements(body) if name in _bound_names(node)]
    return bindings[-1] if bindings else None
