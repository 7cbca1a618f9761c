"""Digests of the source code that determines each kind of cached result."""

import ast
import inspect
import sys
from fnmatch import fnmatch
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from hgr_lightning.utils.components import iter_targets, resolve_target
from hgr_lightning.utils.files import compute_digest

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PACKAGE = "hgr_lightning"
# A kind's code is its entry modules and everything that they import from this package.
ENTRY_MODULES = {
    "validation": ("data.validation", "data.formats.ccp"),
    "figures": ("data.formats.figures",),
    "features": ("models.rnet",),
    "initialize": ("models.serialization",),
    "train": ("training.fit",),
    "predict": ("inference.mask_files", "inference.predictor"),
    "score": ("evaluation.scoring",),
    "ranking": ("selftraining.ranking",),
    "saliency": ("inference.saliency",),
}
# Modules that only report, validate settings or do I/O. Their imports are not followed either.
_EXCLUDED_MODULES = ("errors", "config.*", "reporting.*", "distributed.*", "models.sources")
_EXCLUDED_UTILITIES = ("utils.progress", "utils.files", "utils.file_types", "utils.threads", "utils.code_digest")
# Training only logs metrics, and gets its data already split, with the contents in its key.
_EXCLUDED_BY_KIND = {
    "train": (
        *("evaluation.metrics", "training.callbacks", "training.logger", "training.confusion_matrix"),
        *("data.formats.*", "data.preparation", "data.history", "data.training_record"),
    )
}


class _Normalizer(ast.NodeTransformer):
    """Removes docstrings and error messages. The parser has already removed comments and formatting."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()


def _locate_module(name: str) -> Path:
    return PACKAGE_DIRECTORY.joinpath(*name.split(".")).with_suffix(".py")


def _list_absolute_imports(package: str, path: Path) -> set[str]:
    """Return every dotted name that the module at `path`, a member of `package`, may import as a module."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    return names


def _compute_source_digest(path: Path) -> str:
    return compute_digest(ast.unparse(_Normalizer().visit(ast.parse(path.read_bytes()))))


@cache
def _parse_module(name: str) -> tuple[str, set[str]]:
    """Return the digest of one of this package's modules, and the others that it imports."""
    path = _locate_module(name)
    imports = _list_absolute_imports(f"{_PACKAGE}.{name}".rpartition(".")[0], path)
    own_imports = {other.removeprefix(f"{_PACKAGE}.") for other in imports if other.startswith(f"{_PACKAGE}.")}
    return _compute_source_digest(path), {other for other in own_imports if _locate_module(other).is_file()}


def list_modules(kind: str) -> list[str]:
    """Return the modules whose code determines results of `kind`."""
    excluded = (*_EXCLUDED_MODULES, *_EXCLUDED_UTILITIES, *_EXCLUDED_BY_KIND.get(kind, ()))
    found, pending = set(ENTRY_MODULES[kind]), list(ENTRY_MODULES[kind])
    while pending:
        imports = _parse_module(pending.pop())[1] - found
        pending += [name for name in imports if not any(fnmatch(name, pattern) for pattern in excluded)]
        found.update(pending)
    return sorted(found)


@cache
def compute_code_digest(kind: str) -> str:
    """Return the digest for a key of ENTRY_MODULES. Like imported code, it is fixed at its first use in a process."""
    return compute_digest([_parse_module(name)[0] for name in list_modules(kind)])[:8]


def _is_user_module(module: ModuleType) -> bool:
    """Return whether `module` is Python source outside this package, the standard library and site-packages."""
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = any(path.is_relative_to(prefix) for prefix in (sys.prefix, sys.base_prefix, PACKAGE_DIRECTORY))
    return path.suffix == ".py" and not is_installed and "site-packages" not in path.parts


def compute_component_digest(config: Any) -> str:
    """Return a digest of the modules that define the `_target_`s in `config`, and of the user modules they use."""
    pending = [inspect.getmodule(resolve_target(target)) for target in iter_targets(config)]
    digests: dict[str, str] = {}
    while pending:
        module = pending.pop()
        if module is None or module.__name__ in digests or not str(getattr(module, "__file__", "")).endswith(".py"):
            continue
        path = Path(str(module.__file__))
        digests[module.__name__] = _compute_source_digest(path)
        if _is_user_module(module):
            imported = (sys.modules.get(name) for name in _list_absolute_imports(module.__package__ or "", path))
            pending += [other for other in imported if other and _is_user_module(other)]
    return compute_digest(digests)[:8]
