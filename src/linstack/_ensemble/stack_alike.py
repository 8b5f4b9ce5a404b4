"""Whether models are alike enough to be stacked, and distinct enough to be members."""

import enum
import numbers
import os
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.members import own_tensors
from .._torch.modules import BOOKKEEPING, call_changers
from .hooks import TRY_ENSEMBLE
from .references import is_a, parts

_VALUES = (
    type(None),
    numbers.Number,
    str,
    enum.Enum,
    type,
    os.PathLike,
    range,
    Tensor,
    torch.dtype,
    types.BuiltinFunctionType,
)
_DEEPEST_SETTING = 6


def check_alike(models: Sequence[nn.Module]) -> None:
    first = _description(models[0])
    for position, model in enumerate(models[1:], 1):
        other = _description(model)
        for key in {**first, **other}:
            expected, found = first.get(key, "absent"), other.get(key, "absent")
            if not _same(expected, found):
                raise ValueError(
                    f"expected models of one architecture, but {key} is {expected} in model 0 "
                    f"and {found} in model {position}"
                )
    _warn_of_other_settings(models)
    _warn_of_sharing(models)


def _description(model: nn.Module) -> dict[str, object]:
    """Everything but the values of parameters and buffers."""
    facts: dict[str, object] = {}
    first_names: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if call_changers(module):
            raise ValueError(
                f"cannot stack {label(name, module)}: it has hooks, or is lazy or pruned. "
                f"{TRY_ENSEMBLE}"
            )
        name = name or "the model"
        facts[name] = f"{type(module).__qualname__} {first_names.setdefault(id(module), name)}"
        for key, value in vars(module).items():
            if key not in BOOKKEEPING and _is_a_setting(value):
                facts[f"{key} of {name}"] = getattr(value, "__code__", value)
        for key, tensor in own_tensors(module).items():
            tie = first_names.setdefault(id(tensor), f"{name}.{key}")
            state = "trainable" if tensor.requires_grad else "frozen"
            facts[f"{key} of {name}"] = (
                f"{tie} {tuple(tensor.shape)} {tensor.dtype} {tensor.device} {state}"
            )
    return facts


def _is_a_setting(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_a_setting(item) and not isinstance(item, Tensor) for item in value)
    is_function = type(value).__name__ in ("function", "builtin_function_or_method")
    return value is None or is_function or isinstance(value, (int, float, str, Tensor))


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.device == b.device and (a.is_meta or torch.equal(a, b))
    return not (isinstance(a, Tensor) or isinstance(b, Tensor)) and bool(a is b or a == b)


def _warn_of_other_settings(models: Sequence[nn.Module]) -> None:
    """A difference inside an object is no error, for it may be a name that nothing reads."""
    first, differences = dict(_inner_settings(models[0])), {}
    for position, model in enumerate(models[1:], 1):
        other = dict(_inner_settings(model))
        for key in {**first, **other}:
            expected, found = first.get(key, "absent"), other.get(key, "absent")
            if key not in differences and not _same(expected, found):
                values = f"{expected!s:.40} in model 0 and {found!s:.40} in model {position}"
                differences[key] = f"{key} is {values}"
    if differences:
        listed = ", ".join([*differences.values()][:5])
        warnings.warn(
            f"every member gets the settings of model 0, but {listed}. If forward depends on that, "
            "make it equal, or keep it in a buffer, which is stacked",
            stacklevel=4,
        )


def _inner_settings(model: nn.Module) -> Iterator[tuple[str, object]]:
    """The mode of each module, and each plain value inside the objects that it holds."""
    registered = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}

    def values(path: str, value: Any, within: tuple[int, ...]) -> Iterator[tuple[str, object]]:
        if id(value) in registered or id(value) in within or len(within) > _DEEPEST_SETTING:
            return
        is_a_set = is_a(value, (set, frozenset))  # its items have no order to compare them in
        if is_a(value, _VALUES) or (is_a_set and all(is_a(item, _VALUES) for item in value)):
            yield path, value
        elif hasattr(type(value), "tolist"):  # an array of NumPy's
            yield path, value.tolist()
        else:
            is_function = is_a(value, types.FunctionType)
            yield path, value.__code__ if is_function else type(value).__qualname__
            for position, (inner, part) in enumerate(parts(path, value)):
                # What a closure or a partial holds has no name of its own.
                inner = f"{path}<{position}>" if inner == path else inner
                yield from values(inner, part, (*within, id(value)))

    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if key == "training" or key not in BOOKKEEPING:
                for path, setting in values(key, value, ()):
                    yield f"{path} of {label(name, module)}", setting


def _warn_of_sharing(models: Sequence[nn.Module]) -> None:
    """Of what training would change. A frozen part may be shared, for its copies stay equal."""
    if len(set(map(id, models))) < len(models):
        warnings.warn(
            f"one {type(models[0]).__name__} is among the models more than once, so those members "
            "start identical, and stay so on the same data: build each model anew",
            stacklevel=4,
        )
        return
    owners: dict[Tensor, int] = {}
    shared: dict[str, None] = {}
    for position, model in enumerate(models):
        for name, module in model.named_modules():
            for key, tensor in own_tensors(module).items():
                is_trained = tensor.requires_grad or (key == "running_mean" and module.training)
                if is_trained and owners.setdefault(tensor, position) != position:
                    shared[label(name, module)] = None
    if shared:
        warnings.warn(
            f"the models share {', '.join(shared)}, but each member gets a copy that trains apart: "
            "to keep it shared, use linstack.Ensemble, or stack only the other parts",
            stacklevel=4,
        )
