"""Deep copies of a model in which some objects are replaced."""

import collections
import copy
import functools
import types
import weakref
from collections.abc import Container
from typing import Any, TypeVar

from torch import Tensor, nn

from .references import Named, inside, is_a, parts, reachable, replace

Model = TypeVar("Model", bound=nn.Module)
_Part = TypeVar("_Part")
_CARRIERS = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    collections.deque,
    functools.partial,
    types.MethodType,
    types.FunctionType,
    types.CellType,
)


def copy_with(model: Model, replacements: dict[int, Any]) -> Model:
    """A deep copy, in which each object whose id is listed gives way to its replacement.

    `copy.deepcopy` shares functions and weak references, through which the copy would run the
    original's layers. Here they lead to the copy's own.
    """
    owned = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    # The members of a stacked Ensemble are its items, but not its children.
    items = [item for m in model.modules() if isinstance(m, nn.ModuleList) for item in m]
    owned |= {id(module) for item in items if item is not None for module in item.modules()}
    return copy_of_part(model, replacements, owned)


def leads_to(value: object, owned: Container[int]) -> bool:
    """Whether it does so through containers and functions alone."""
    return any(id(part) in owned for _, part in reachable([("", value)], _carried))


def copy_of_part(whole: _Part, replacements: dict[int, Any], owned: Container[int]) -> _Part:
    """`copy_with` for what a model holds. `owned` has the ids of its modules and tensors."""
    memo = dict(replacements)
    leads_into_the_model = functools.partial(leads_to, owned=owned)

    def copied(value: object) -> object:
        return copy.deepcopy(value, memo) if leads_into_the_model(value) else value

    held = inside(whole, memo)
    # `deepcopy` refuses a tensor with a history, such as a state that an earlier call has left.
    memo = {id(t): t.detach().clone() for t in held if _has_a_history(t, memo)} | memo
    for method in (value for value in held if type(value) is types.MethodType):
        if id(method.__self__) in replacements:  # the replacement has another class
            memo[id(method)] = getattr(memo[id(method.__self__)], method.__name__, method)
    # A closure may hold the model itself, so the new cells stay empty until that has been copied.
    functions = [f for f in held if type(f) is types.FunctionType and leads_into_the_model(f)]
    cells = [c for f in functions for c in f.__closure__ or () if leads_into_the_model(c)]
    memo |= {id(cell): types.CellType() for cell in cells}
    for old in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in old.__closure__ or ())
        memo[id(old)] = types.FunctionType(old.__code__, old.__globals__, closure=closure)

    result = copy.deepcopy(whole, memo)
    for cell in cells:
        memo[id(cell)].cell_contents = copied(cell.cell_contents)
    for old in functions:
        new = memo[id(old)]
        new.__defaults__, new.__kwdefaults__ = copied(old.__defaults__), copied(old.__kwdefaults__)
        vars(new).update(vars(old))
    weak = [value for value in held if type(value) is weakref.ref and id(value()) in owned]
    copies = [new for key, new in memo.items() if key not in replacements and key != id(memo)]
    replace(copies, {id(old): weakref.ref(copied(old())) for old in weak})
    return result


def _has_a_history(value: Any, replaced: Container[int]) -> bool:
    if not is_a(value, Tensor) or id(value) in replaced or isinstance(value, nn.Parameter):
        return False
    return value.grad_fn is not None


def _carried(path: str, value: object) -> list[Named]:
    return parts(path, value) if is_a(value, _CARRIERS) else []
