"""Fingerprints of the user's own code that decides what a run learns."""

import ast
import inspect
import sys
import sysconfig
import textwrap
from contextlib import suppress
from typing import Any

from vitscale.config import Config
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import chosen
from vitscale.store.json_files import text_checksum

_SEAMS = "objective.name", "model.head", "optim.name", "augment.transform"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_fingerprints(config: Config) -> dict[str, str]:
    """Fingerprint each plug-in whose source can be read. Comments and layout don't count."""
    fingerprints = {}
    for seam in _SEAMS:
        for name, plugin in chosen(config, seam).items():
            sources: dict[Any, str] = {}
            if name not in BUILT_IN[seam]:
                is_object = not (inspect.isclass(plugin) or inspect.isfunction(plugin))
                _gather(type(plugin) if is_object else plugin, sources)
            if any(sources.values()):
                text = "\n".join(sources.values())
                fingerprints[f"the code of {seam}"] = text_checksum(text.encode())
    return fingerprints


def _gather(definition: Any, sources: dict[Any, str]) -> None:
    """Add a class or function, with the user's definitions and constants that it names."""
    module = sys.modules.get(definition.__module__)
    file = getattr(module, "__file__", None) or ""
    is_library = definition.__module__.partition(".")[0] == "vitscale" or not file
    if definition in sources or is_library or (sources and file.startswith(_INSTALLED)):
        return
    sources[definition] = ""
    # Code that was typed at a prompt has no source.
    with suppress(OSError, TypeError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
        sources[definition] = ast.unparse(_WithoutDocstrings().visit(tree))
        for node in ast.walk(tree):
            value = _value_of(node, module)
            if inspect.isclass(value) or inspect.isfunction(value):
                _gather(value, sources)
            elif isinstance(value, int | float) and ast.unparse(node).isupper():
                sources[definition] += f" {value}"


def _value_of(node: ast.AST, module: Any) -> Any:
    if isinstance(node, ast.Attribute) and inspect.ismodule(owner := _value_of(node.value, module)):
        return vars(owner).get(node.attr)
    return vars(module).get(node.id) if isinstance(node, ast.Name) else None


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
