"""Reads the source of a function, and makes sure that it is the code which runs."""

import __future__

import ast
import inspect
import linecache
from types import CodeType, FunctionType


class UnreadableError(Exception):
    """Its message says why the source of a function cannot be had."""


def syntax_of(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    if not lines:
        raise UnreadableError(
            f"the source of its {code.co_name} is in no file or notebook; define it in one"
        )
    try:
        # Inside a class, an indented method parses as it is, and `super()` compiles as it did.
        text = "class _:\n" * lines[0][:1].isspace() + "".join(inspect.getblock(lines))
        tree = ast.parse(text)
        node = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        flags = code.co_flags & __future__.annotations.compiler_flag
        again = _code_named(node.name, compile(tree, code.co_filename, "exec", flags))
    except Exception:  # The file now has something else in this place.
        again = None
    # Pytest rewrites the asserts of a test file, so there the two always differ.
    if again is None or (_words(again) != _words(code) and "@pytest_ar" not in code.co_names):
        raise UnreadableError(
            f"its {code.co_name} is not the def that {code.co_filename} has at line "
            f"{code.co_firstlineno}; if the file has changed, restart Python"
        )
    return node


def _code_named(name: str, code: CodeType) -> CodeType | None:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    found = (each if each.co_name == name else _code_named(name, each) for each in inner)
    return next(filter(None, found), None)


def _words(code: CodeType) -> set[object]:
    """Its names and numbers. The bytecode itself depends on what was compiled along with it."""
    found: set[object] = {*code.co_names, *code.co_varnames, *code.co_freevars}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= _words(constant)
        elif isinstance(constant, (int, float)):
            found.add(constant)
    return found
