"""The passes as operators, so that a compiled graph keeps the kernels.

Each function here stands for the one of its name in `passes`. In place of a kernel it takes the
name of a backend, and "auto" is settled when the graph runs and the sizes are known.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _operators
from .._groups import Groups
from . import passes
from .selection import backend_named, kernel_of, reducer_of


def _taking_groups(
    define: Callable[..., Any], name: str, schema: str, *functions: Callable[..., Any]
) -> Callable[..., Any]:
    """An operator from functions of (backend, groups, x, weight, ...). No schema has tuples."""

    def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda backend, size, run, index, *rest: function(
            backend, Groups(size, run, index), *rest
        )

    common = "(str backend, SymInt groups, SymInt run, Tensor? index, Tensor x, Tensor weight, "
    operator = define(name, common + schema, *map(flattened, functions))
    return lambda backend, groups, *rest: operator(
        backend, groups.size, groups.run, groups.index, *rest
    )


def entry(name: str, schema: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` as the one step that Dynamo sees of an op. It then runs on symbolic sizes."""
    return _taking_groups(_operators.composite, name, schema, function)


def _operator(run: Callable[..., Any], choose: Callable[..., Any], schema: str) -> Any:
    return _taking_groups(
        _operators.opaque,
        run.__name__,
        schema,
        lambda backend, groups, *rest: run(*choose(backend, groups, *rest), *rest),
        lambda backend, groups, *rest: run(None, groups, *rest),
    )


def _kernel(name: str, groups: Groups, x: Tensor, weight: Tensor, *_: Any) -> tuple[Any, Groups]:
    kernel = kernel_of(backend_named(name, groups, x, weight))
    return kernel, groups if groups.index is None else kernel.prepare(groups)


def _reducer(
    name: str, groups: Groups, x: Tensor, weight: Tensor, logsumexp: bool, *_: Any
) -> tuple[Any, Groups]:
    return reducer_of(backend_named(name, groups, x, weight, logsumexp), groups), groups


linear = _operator(passes.linear, _kernel, "Tensor? r, Tensor? s, Tensor? bias) -> Tensor")
linear_backward = _operator(
    passes.linear_backward,
    _kernel,
    "Tensor? r, Tensor? s, Tensor dy, bool[] needed, bool x_is_stack_major, "
    "bool weight_is_transposed) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
reduction = _operator(
    passes.reduction, _reducer, "bool logsumexp, Tensor? bias, SymInt results) -> Tensor"
)
reduction_backward = _operator(
    passes.reduction_backward,
    _reducer,
    "bool logsumexp, Tensor? bias, Tensor y, Tensor dy, bool[] needed) -> (Tensor, Tensor, Tensor)",
)
