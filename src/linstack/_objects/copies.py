"""Deep copies of a model in which some objects are replaced.

`copy.deepcopy` shares functions and weak references, through which a copy would run the original's
layers. Here they lead to the copy's own.
"""

import collections
import copy
import functools
import types
import weakref
from collections.abc import Callable, Container
from typing import Any, TypeVar

from torch import Tensor, nn

from .references import Named, inside, is_a, parts, reachable, replace

Model = TypeVar("Model", bound=nn.Module)
_Part = TypeVar("_Part")
_CONTAINERS_AND_FUNCTIONS = (
    *(dict, list, tuple, set, frozenset, collections.deque),
    *(functools.partial, types.MethodType, types.FunctionType, types.CellType),
)


def copy_with(model: Model, replacements: dict[int, Any]) -> Model:
    """A deep copy, in which each object whose id is listed gives way to its replacement."""
    owned = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    # The members of a stacked Ensemble are its items, but not its children.
    items = [item for m in model.modules() if isinstance(m, nn.ModuleList) for item in m]
    owned |= {id(module) for item in items if item is not None for module in item.modules()}
    return copy_of_part(model, replacements, owned)


def copy_of_part(part: _Part, replacements: dict[int, Any], owned: Container[int]) -> _Part:
    """`copy_with` for what a model holds. `owned` has the ids of its modules and tensors."""
    held = inside(part, replacements)
    # `deepcopy` takes whatever its memo has under an object's id for the copy of that object.
    memo = _tensors_without_history(held) | replacements | _rebound_methods(held, replacements)
    finish_functions = _start_functions(held, memo, owned)
    result = copy.deepcopy(part, memo)
    finish_functions()

    weak = [value for value in held if type(value) is weakref.ref and id(value()) in owned]
    copies = [new for key, new in memo.items() if key not in replacements and key != id(memo)]
    replace(copies, {id(old): weakref.ref(copy.deepcopy(old(), memo)) for old in weak})
    return result


def leads_to(value: object, owned: Container[int]) -> bool:
    """Whether it does so through containers and functions alone."""

    def parts_of(path: str, holder: object) -> list[Named]:
        return parts(path, holder) if is_a(holder, _CONTAINERS_AND_FUNCTIONS) else []

    return any(id(part) in owned for _, part in reachable([("", value)], parts_of))


def _tensors_without_history(held: list[Any]) -> dict[int, Any]:
    """`deepcopy` refuses a tensor with a history, such as a state that an earlier call has left."""
    tensors = (t for t in held if is_a(t, Tensor) and not isinstance(t, nn.Parameter))
    return {id(t): t.detach().clone() for t in tensors if t.grad_fn is not None}


def _rebound_methods(held: list[Any], replacements: dict[int, Any]) -> dict[int, Any]:
    """A replacement has another class, and so other methods."""
    return {
        id(method): getattr(replacements[id(method.__self__)], method.__name__, method)
        for method in held
        if type(method) is types.MethodType and id(method.__self__) in replacements
    }


def _start_functions(
    held: list[Any], memo: dict[int, Any], owned: Container[int]
) -> Callable[[], None]:
    """Give the memo a new function for each that leads into the model.

    A closure may hold the model itself, so the new ones stay empty until the result is called.
    """
    functions = [f for f in held if type(f) is types.FunctionType and leads_to(f, owned)]
    cells = [cell for f in functions for cell in f.__closure__ or () if leads_to(cell, owned)]
    memo |= {id(cell): types.CellType() for cell in cells}
    for old in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in old.__closure__ or ())
        memo[id(old)] = types.FunctionType(old.__code__, old.__globals__, closure=closure)

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if leads_to(value, owned) else value

    def finish() -> None:
        for cell in cells:
            memo[id(cell)].cell_contents = copied(cell.cell_contents)
        for old in functions:
            new = memo[id(old)]
            new.__defaults__, new.__kwdefaults__ = map(
                copied, (old.__defaults__, old.__kwdefaults__)
            )
            vars(new).update(vars(old))

    return finish
