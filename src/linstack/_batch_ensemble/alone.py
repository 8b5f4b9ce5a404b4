"""The definition of a `BatchEnsemble`: each member runs alone, on its own rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._members.axis import counts_of, names_with_members, outer_modules
from .._members.views import modules_of_view
from .._torch.calls import is_exported, is_jit_traced
from .._torch.modules import BOOKKEEPING
from .batch import Batch
from .results import BatchDims, joined

# The attributes that a call has assigned, by the module's position and the attribute's name.
_Assigned = dict[tuple[int, str], object]


def run_view(view: dict[nn.Module, nn.Module], batch: Batch) -> tuple[Any, _Assigned]:
    """`view` has the copy of each module, and starts with that of the whole model."""
    copies = list(view.values())
    before = [dict(vars(module)) for module in copies]
    output = copies[0](*batch.args, **batch.kwargs)
    return output, {
        (at, name): value
        for at, module in enumerate(copies)
        for name, value in vars(module).items()
        if name not in BOOKKEEPING and (name not in before[at] or before[at][name] is not value)
    }


def result_of(output: object, batch: Batch, assigned: _Assigned) -> tuple[Any, Any]:
    """The output, and what else has to be put together from the members' calls."""
    tensors = {key: value for key, value in assigned.items() if isinstance(value, Tensor)}
    return output, (tensors, [vars(each) for each in batch.objects()])


def run_together(model: nn.Module, members: Sequence[int], batch: Batch) -> Any:
    view = modules_of_view(model, members)
    output, assigned = run_view(view, batch)
    _assign(list(view), assigned)
    return output


def run_in_turn(
    model: nn.Module, members: Sequence[int], batch: Batch, batch_dims: BatchDims, is_thorough: bool
) -> Any:
    """The model and the arguments end up with what the members have left in them."""
    shares, results = batch.shares(len(members)), []
    for member, rows in zip(members, shares, strict=True):
        view, part = modules_of_view(model, [member]), batch.part(rows, is_thorough)
        output, assigned = run_view(view, part)
        # A flag may record a change to something that the views share, such as a new hook.
        _assign(list(view), {k: v for k, v in assigned.items() if not isinstance(v, Tensor)})
        results.append(result_of(output, part, assigned))
    output, (tensors, states) = joined(results, shares, batch.is_tiled, batch_dims)
    if not (is_exported() or is_jit_traced()):
        _assign(list(view), tensors)
    for each, state in zip(batch.objects(), states, strict=True):
        vars(each).update(state)
    return output


def _assign(modules: list[nn.Module], assigned: _Assigned) -> None:
    for (at, name), value in assigned.items():
        vars(modules[at])[name] = value


def run_in_a_graph(
    model: nn.Module, members: Tensor, batch: Batch, batch_dims: BatchDims, is_thorough: bool
) -> Any:
    """`run_in_turn` for Dynamo, which cannot make a view."""
    shares, results, modules = batch.shares(len(members)), [], outer_modules(model)
    whole = {
        f"{path}.{name}" if path else name: getattr(module, name)
        for path, module in modules.items()
        for name in names_with_members(path, module) or ()
    }
    with _as_one_member(list(modules.values())):
        for at, rows in enumerate(shares):
            own = {key: t[members[at : at + 1].to(t.device)] for key, t in whole.items()}
            part = batch.part(rows, is_thorough)
            results.append((torch.func.functional_call(model, own, part.args, part.kwargs), ()))
    return joined(results, shares, batch.is_tiled, batch_dims)[0]


@contextlib.contextmanager
def _as_one_member(modules: list[nn.Module]) -> Iterator[None]:
    counts = [(m, name, getattr(m, name)) for m in modules for name in counts_of(m)]
    for module, name, _ in counts:
        setattr(module, name, 1)
    yield
    for module, name, count in counts:
        setattr(module, name, count)
