"""Imports point one way, and torch's private names stay in one folder."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import torch

from tests.support import ROOT

SOURCE = ROOT / "src"
PARTS = """optim _accelerate _batch_ensemble _convert _ensemble _members _stored _objects
    _other_packages _layers functional _arguments _fusing _backends _op _torch
""".split()  # noqa: SIM905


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
    assert "linstack._arguments.stacked" in imports["linstack.functional"]
    upward = [(a, b) for a in imports for b in imports[a] if _depth(b) < _depth(a)]
    assert upward == []
    graphlib.TopologicalSorter(imports).prepare()


def _private_names_of(*owners):
    return {name for owner in owners for name in dir(owner) if re.match(r"_[a-z]|_C$", name)}


def test_private_names_of_torch_are_used_only_in_one_folder():
    of_modules = _private_names_of(torch.nn.MultiheadAttention(2, 1))
    # Torch's manual tells a subclass to override these two.
    of_modules -= {"_load_from_state_dict", "_save_to_state_dict"}
    of_torch = _private_names_of(torch, torch.Tensor)
    found = set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
            # Our own objects may happen to have an attribute of the same name as a tensor's.
            is_ours = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
            if name in of_modules or (name in of_torch and not is_ours):
                found.add("_torch" if path.parent.name == "_torch" else f"{path}: {name}")
    assert found == {"_torch"}
