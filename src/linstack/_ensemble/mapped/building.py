"""Turns the models of an `Ensemble` into one copy whose tensors have a row for each."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._arguments.checks import label
from ..._layers.members import like
from ..._torch.modules import BOOKKEEPING, children_table, hooks_by_table, tables
from ..copies import copy_of_part, copy_with
from ..references import inside
from ..shards import check_not_sharded
from ..watch import containers_among, is_array, is_generator
from .comparison import Comparison, check_equal
from .storage import ATTRIBUTES, Key, State, Storage


def stacked_models(models: Sequence[nn.Module]) -> tuple[nn.Module, Storage]:
    for model in models:
        _check_supported(model)
    walk = _Walk()
    walk.modules("", models)
    walk.objects()
    walk.check_nothing_is_half_shared()
    shared = walk.comparison.shared
    if id(models[0]) in shared:
        warnings.warn(
            f"all the models are one {type(models[0]).__name__}, so the members share everything "
            "and differ only in their dropout: build each model anew",
            stacklevel=3,
        )

    stacked_tensors = {id(tensors[0]): _stacked(tensors) for tensors in walk.tensors.values()}
    stacked = copy_with(models[0], shared | stacked_tensors)
    for held in inside(stacked, shared):
        if isinstance(held, torch.optim.Optimizer) and id(held) not in shared:
            held.state.clear()  # It was that of model 0 alone.
    own: list[State] = [{} for _ in models]
    for member, model in enumerate(models) if walk.own_state else ():
        homes: dict[int, object] = {
            id(m): stacked.get_submodule(path) for path, m in model.named_modules()
        }
        homes |= {id(ts[member]): stacked_tensors[id(ts[0])] for ts in walk.tensors.values()}
        state = {key: values[member] for key, values in walk.own_state.items()}
        own[member] = copy_of_part(state, shared | homes, homes)
    lasting = [thing for thing in shared.values() if _can_change(thing)]
    return stacked, Storage(lasting, walk.shared_tensors, own)


def _check_supported(model: nn.Module) -> None:
    check_not_sharded(model)
    for name, module in model.named_modules():
        own = [tensor for table in tables(module)[:2] for tensor in table.values()]
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in children_table(module):
            problem = "it is compiled. Pass the plain models, and compile the Ensemble"
        elif any(map(nn.parameter.is_lazy, own)):
            problem = "it has no weights yet. Call each model once first"
        elif isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            problem = "a stacked table has no sparse gradient. Set sparse=False"
        else:
            continue
        raise ValueError(f"cannot make an Ensemble of {label(name, module)}: {problem}")


class _Attribute(NamedTuple):
    key: Key
    where: str
    values: list[Any]


class _Walk:
    def __init__(self) -> None:
        self.comparison = Comparison()
        self.tensors: dict[str, Sequence[Tensor]] = {}
        self.shared_tensors: set[tuple[str, str]] = set()
        self.own_state: dict[Key, list[Any]] = {}
        self._attributes: list[_Attribute] = []

    def modules(self, path: str, modules: Sequence[Any]) -> None:
        what = path or "the model"
        check_equal(what, ["absent" if m is None else type(m).__qualname__ for m in modules])
        if modules[0] is None or not self.comparison.is_new(what, modules):
            return
        if self.comparison.is_shared(modules):
            return
        where = f" of {label(path, modules[0])}"
        held = [_held_by(module) for module in modules]
        for table, name in {key: None for own in held for key in own}:
            values = [own.get((table, name), "absent") for own in held]
            if any(isinstance(value, Tensor) for value in values):
                self._tensors(path, name, where, values)
            else:
                self._attributes.append(_Attribute((path, table, name), where, values))
        children = [children_table(module) for module in modules]
        for name in {name: None for own in children for name in own}:
            self.modules(f"{path}.{name}" if path else name, [own.get(name) for own in children])
        check_equal(f"the order of the layers{where}", [list(own) for own in children])

    def _tensors(self, path: str, name: str, where: str, tensors: list[Any]) -> None:
        check_equal(name + where, list(map(_description, tensors)))
        if self.comparison.is_shared(tensors):
            self.shared_tensors.add((path, name))
        elif self.comparison.is_new(name + where, tensors):
            self.tensors[name + where] = tensors

    def objects(self) -> None:
        """These come after all the modules and tensors, to which they may lead."""
        for key, where, values in self._attributes:
            if not self.comparison.have_equal_state(name := key[-1], values, where):
                if name in BOOKKEEPING:
                    raise ValueError(f"the hooks{where} hold values that differ among the models")
                self.own_state[key] = values

    def check_nothing_is_half_shared(self) -> None:
        """A frozen part may be, for its copies stay equal."""
        owners: dict[Tensor, int] = {}
        for what, tensors in self.tensors.items():
            for position, tensor in enumerate(tensors):
                if owners.setdefault(tensor, position) != position and tensor.requires_grad:
                    raise ValueError(
                        f"model {position} shares {what} with model {owners[tensor]}. What trains "
                        "must be shared by all the models in the same place, or by none"
                    )


def _held_by(module: nn.Module) -> dict[tuple[int, str], object]:
    held = {(at, name): v for at, table in enumerate(tables(module)) for name, v in table.items()}
    held = {key: v for key, v in held.items() if key[1] not in BOOKKEEPING or key[1] == "training"}
    return held | {
        (ATTRIBUTES, name): list(hooks.values()) for name, hooks in hooks_by_table(module)
    }


def _description(tensor: object) -> str:
    if not isinstance(tensor, Tensor):
        return str(tensor)
    state = "trainable" if tensor.requires_grad and tensor.is_leaf else "frozen"
    return f"{tuple(tensor.shape)} {tensor.dtype} {tensor.device} {state}"


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    values = torch.stack([tensor.detach() for tensor in tensors])
    return like(tensors[0], values.requires_grad_(tensors[0].requires_grad and tensors[0].is_leaf))


def _can_change(thing: object) -> bool:
    has_values = isinstance(thing, Tensor) or is_array(thing) or is_generator(thing)
    return has_values or bool(containers_among([thing]))
