"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from importlib.util import resolve_name

from .support import ROOT

SOURCE = ROOT / "src"
PARTS = [
    "_interop",
    "_ensemble",
    "_known",
    "_layers",
    "functional",
    "_arguments",
    "_core",
    "_backends",
    "_op",
    "_torch",
]


def _imports():
    """Each module, and those of the package that it imports."""
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    found = {}
    for name, path in paths.items():
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found[name] |= {base, *(f"{base}.{alias.name}" for alias in node.names)} & {*paths}
    del found["linstack.__init__"]
    return found


def _depth(module):
    return PARTS.index(module.split(".")[1])


def test_imports_point_down_and_form_no_cycle():
    imports = _imports()
    assert "linstack._core.run" in imports["linstack.functional"]
    upward = [(a, b) for a in imports for b in imports[a] if _depth(b) < _depth(a)]
    assert upward == []
    graphlib.TopologicalSorter(imports).prepare()
