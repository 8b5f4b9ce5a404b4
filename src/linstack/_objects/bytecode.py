"""Finds in the bytecode of a `forward` where it uses the weight of a child.

`convert` and `unstack` have no inputs to run the model on. `BatchEnsemble` has, and watches it run.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import NamedTuple

from .references import code_within, globals_read_by

# To read one of these is not to use a tensor's values.
ABOUT_A_TENSOR = {"dtype", "device", "shape", "size", "dim", "ndim", "is_cuda", "requires_grad"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class _Chain(NamedTuple):
    """The attributes that one expression reads in a row: ("a", "b") for `self.a.b`."""

    names: tuple[str, ...]
    starts_at_self: bool
    is_in_a_type_test: bool

    def weight_owners(self) -> Iterator[tuple[str, ...]]:
        for at, name in enumerate(self.names):
            if name == "weight" and not ABOUT_A_TENSOR.intersection(self.names[at + 1 : at + 2]):
                yield self.names[:at]


@functools.cache
def methods_of_forward(cls: type) -> list[types.FunctionType]:
    """`forward`, and the methods that it reaches through `self`."""
    names, methods = ["forward"], []
    for name in names:
        method = inspect.unwrap(inspect.getattr_static(cls, name, None))
        if inspect.isfunction(method) and method.__code__.co_argcount:
            methods.append(method)
            called = (chain.names[0] for chain in _chains(method) if chain.starts_at_self)
            names += [name for name in dict.fromkeys(called) if name not in names]
    return methods


@functools.cache
def bypassed_children(cls: type) -> set[str]:
    """The paths, like "out_proj", that `forward` only ever follows on to `.weight` or `.bias`.

    It follows no alias or loop variable, and does not look into lambdas and comprehensions.
    """
    chains = [
        chain
        for method in methods_of_forward(cls)
        for chain in _chains(method)
        if chain.starts_at_self
    ]
    read = {owner for chain in chains for owner in chain.weight_owners() if owner}
    return {".".join(path) for path in read - {chain.names for chain in chains}}


@functools.cache
def uses_of_weights(cls: type) -> set[str | None]:
    """The paths of the children whose weight `forward` uses, and None for any without a path."""
    methods = methods_of_forward(cls)
    helpers = [
        function
        for method in methods
        for _, function in globals_read_by(method)
        if inspect.isfunction(function) and function.__module__ == method.__module__
    ]
    return {
        ".".join(owner) if chain.starts_at_self and function in methods else None
        for function in (*methods, *helpers)
        for code in code_within(function.__code__)
        for chain in _chains(function, code)
        if not chain.is_in_a_type_test
        for owner in chain.weight_owners()
    }


def may_read(cls: type, path: tuple[str, ...]) -> bool:
    """Whether `forward` follows this path from `self`, or its last name from a variable."""
    return any(
        chain.names[: len(path)] == path if chain.starts_at_self else path[-1] in chain.names
        for method in methods_of_forward(cls)
        for code in code_within(method.__code__)
        for chain in _chains(method, code)
    )


def _chains(method: types.FunctionType, code: types.CodeType | None = None) -> Iterator[_Chain]:
    steps = dis.get_instructions(code or method.__code__)
    runs = itertools.groupby(
        (step for step in steps if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")),
        lambda step: step.opname in _ATTRIBUTE_LOADS,
    )
    before: list[dis.Instruction] = []
    for is_a_chain, run in runs:
        if not is_a_chain:
            before = list(run)
            continue
        start = before[-1]
        # From Python 3.13 on, one instruction may name two variables.
        loaded = (
            start.argval[-1] if isinstance(start.argval, tuple) and start.argval else start.argval
        )
        is_variable = "LOAD_FAST" in start.opname or start.opname == "LOAD_DEREF"
        yield _Chain(
            tuple(step.argval for step in run),
            starts_at_self=is_variable and (loaded,) == method.__code__.co_varnames[:1],
            is_in_a_type_test=any(step.argval in ("isinstance", "type") for step in before[-2:-1]),
        )
