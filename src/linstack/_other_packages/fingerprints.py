"""The fingerprint of a module's class: a hash of its `forward`, and of all the code that this uses.

It is the same on every Python. It ignores where the class lives, its name, layout, comments,
annotations, error messages, and the names of local variables and imported modules.
"""

import ast
import hashlib
import inspect
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from .._torch.modules import CALL
from .source import UnreadableError, syntax_of

# A function of these packages counts by its name, and its code is not read.
_LIBRARIES = "torch", "einops"
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx", "exc", "cause", "msg"}


class Code(NamedTuple):
    """The fingerprint of a class, and the functions that went into it."""

    fingerprint: str
    methods: tuple[tuple[type, str, object], ...]  # Each comes with its class and name.
    helpers: tuple[tuple[FunctionType, str, object], ...] = ()  # Each comes with its caller.
    trouble: str | None = None  # This says why there is no fingerprint.

    def replaced_function(self) -> str | None:
        """The name of one of those that someone has replaced since."""
        for cls, name, method in self.methods:
            if getattr(cls, name, None) is not method:
                return name
        for caller, name, helper in self.helpers:
            if caller.__globals__.get(name) is not helper:
                return name
        return None

    def places(self, subclass: type) -> list[tuple[object, str, object]]:
        """Where each function must be found, by owner and name. An owner may be a dict."""
        inherited = [(subclass, name, f) for _, name, f in self.methods if name != "forward"]
        helpers = [(caller.__globals__, name, f) for caller, name, f in self.helpers]
        return [*self.methods, *inherited, *helpers]

    def own_method_of(self, module: nn.Module) -> str | None:
        """The name of a helper method in whose place this one module has another."""
        for _, name, method in self.methods:
            if name != "forward" and (
                name in module.__dict__ or getattr(type(module), name, None) is not method
            ):
                return name
        return None


def code_of(cls: type[nn.Module], beginnings: Collection[str] | None = None) -> Code:
    """The first part of a fingerprint is the hash of `forward` alone.

    Unless that is among `beginnings`, no more code is read.
    """
    reader, fingerprint, trouble = _Reader(cls), "", None
    try:
        forward = reader.method(cls, "forward")
        fingerprint = _hash(forward and reader.text_of(forward))
        if beginnings is None or fingerprint in beginnings:
            reader.method(cls, "__call__")
            reader.method(cls, CALL)
            # The list grows as it is read.
            fingerprint += "-" + _hash([reader.text_of(each) for each in reader.functions])
    except UnreadableError as error:
        trouble = str(error)
    return Code(fingerprint, tuple(reader.methods), tuple(reader.helpers), trouble)


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _package_of(function: FunctionType) -> str:
    # `functools.wraps` rewrites `__module__`, and cannot rewrite this.
    return str(function.__globals__.get("__name__")).partition(".")[0]


class _Reader:
    """Turns functions into nested lists of plain values, and collects those that they call."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.functions: list[FunctionType] = []
        self.methods: dict[tuple[type, str, object], None] = {}
        self.helpers: dict[tuple[FunctionType, str, object], None] = {}

    def method(self, cls: type, name: str) -> FunctionType | None:
        """The function behind a method or a property, unless it is torch's own."""
        found = inspect.getattr_static(cls, name, None)
        if found is vars(nn.Module).get(name):  # A profiler may have wrapped it for all modules.
            return None
        function = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
        is_read = isinstance(function, FunctionType) and _package_of(function) not in _LIBRARIES
        # Dynamo cannot compare properties, so a later change of one goes unnoticed.
        if name == "forward" or (is_read and getattr(cls, name) is function):
            self.methods[cls, name, getattr(cls, name, None)] = None
        if not is_read:
            return None
        self._number(function)  # type: ignore[arg-type]
        return function  # type: ignore[return-value]

    def _number(self, function: FunctionType) -> int:
        if function not in self.functions:
            self.functions.append(function)
        return self.functions.index(function)

    def text_of(self, function: FunctionType) -> object:
        if function.__code__.co_name == "<lambda>":  # No known class has one as a method.
            return "lambda"
        tree = syntax_of(function)
        arguments = [node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)]
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        variables = [node.id for node in names if isinstance(node.ctx, ast.Store)]
        # Arguments keep their names, because a caller may use them.
        local: dict[str, object] = {name: variables.index(name) for name in variables}
        local |= {name: name for name in arguments}

        def text(node: Any) -> object:
            if isinstance(node, list):
                return [text(part) for part in node if not _is_a_docstring(part)]
            if not isinstance(node, ast.AST):
                return node
            if isinstance(node, ast.Name):
                return local[node.id] if node.id in local else self._outside(function, node.id)
            if isinstance(node, ast.Attribute) and (used := self._used_method(function, node)):
                return used
            # Each new Python adds fields, which are empty in code that does not use them.
            fields = [
                (name, text(value))
                for name, value in sorted(ast.iter_fields(node))
                if name not in _IGNORED_FIELDS and value is not None and value != []
            ]
            return type(node).__name__, fields

        return text([tree.args, tree.body])

    def _used_method(self, function: FunctionType, node: ast.Attribute) -> object:
        """The text of `self.name` or `super().name`, if that is a method."""
        holder, cls = ast.unparse(node.value), self.cls
        if holder == "super()":
            owner = inspect.getclosurevars(function).nonlocals.get("__class__")
            later = cls.__mro__[cls.__mro__.index(owner) + 1 :] if owner in cls.__mro__ else ()
            cls = next((base for base in later if node.attr in vars(base)), object)
        elif holder != "self":
            return None
        if found := self.method(cls, node.attr):
            return "method", node.attr, self._number(found)
        return None if holder == "self" else ("inherited", cls.__name__, node.attr)

    def _outside(self, function: FunctionType, name: str) -> object:
        """The text of a name that the function does not bind."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name not in cells and name not in function.__globals__:
            return "builtin", name
        value = cells[name].cell_contents if name in cells else function.__globals__[name]
        if isinstance(value, FunctionType):
            if _package_of(value) in _LIBRARIES:
                return _package_of(value), value.__name__
            if name not in cells:
                self.helpers[function, name, value] = None
            return "function", self._number(value)
        if isinstance(value, (int, float, str)):
            return "constant", value
        return value.__name__ if isinstance(value, (ModuleType, type)) else type(value).__name__


def _is_a_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
