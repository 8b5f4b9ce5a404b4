"""Finds children whose parent uses their weight without calling them, from its bytecode."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

_ABOUT_A_TENSOR = {"dtype", "device", "shape", "size", "dim", "ndim", "is_cuda", "requires_grad"}


@functools.cache
def bypassed_children(cls: Any) -> set[str]:
    """The paths, like "out_proj", that `forward` only ever follows on to `.weight` or `.bias`.

    It follows `self` into other methods, but no alias or loop variable. `BatchEnsemble` catches
    those as the model runs.
    """
    chains, methods = set(), ["forward"]
    for name in methods:
        for chain in _attribute_chains(inspect.unwrap(getattr(cls, name))):
            chains.add(chain)
            if chain[0] not in methods and inspect.isfunction(getattr(cls, chain[0], None)):
                methods.append(chain[0])
    read = {
        chain[:at]
        for chain in chains
        for at, name in enumerate(chain)
        if at and name == "weight" and not _ABOUT_A_TENSOR.intersection(chain[at + 1 : at + 2])
    }
    return {".".join(path) for path in read - chains}


def _attribute_chains(method: Any) -> Iterator[tuple[str, ...]]:
    """("a", "b") for each `self.a.b`."""
    code = getattr(method, "__code__", None)
    if code is None or not code.co_argcount:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        # From Python 3.13 on, one instruction may name two variables.
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        if (
            "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        ) and loaded == code.co_varnames[0]:
            attributes = itertools.takewhile(
                lambda following: following.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :]
            )
            if chain := tuple(attribute.argval for attribute in attributes):
                yield chain
