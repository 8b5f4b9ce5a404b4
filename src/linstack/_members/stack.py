"""Turns models of one architecture, made of torch's own layers, into one of stacked layers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import checked_models, label
from .._layers.members import HasMembers, like, own_tensors
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.stacked_norm import StackedBatchNorm1d, StackedLayerNorm
from .._objects.attributes import SETTINGS
from .._objects.copies import Model, copy_with
from .._other_packages.matching import UNACCELERATED
from .._torch.hooks import call_changers, has_gradient_hooks
from .._torch.modules import BOOKKEEPING, first_inside
from .stack_hooks import _copy_for_every_stack, _feed_every_stack

_ELEMENTWISE = """AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh
    Identity LeakyReLU LogSigmoid Mish ReLU ReLU6 RReLU SELU Sigmoid SiLU Softplus Softshrink
    Softsign Tanh Tanhshrink Threshold"""
_UNCHANGED = {nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict}
_UNCHANGED |= {getattr(nn, name) for name in _ELEMENTWISE.split()}
_ALONG_A_DIM = {nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU}
_TRY_ENSEMBLE = "linstack.Ensemble takes any models"


def stack(models: Iterable[Model]) -> Model:
    """One model that runs copies of all of `models` side by side, as independent members.

    Where a model takes (..., I) and returns (..., O), this one takes (..., S or 1, I) and returns
    (..., S, O). The models must be made of torch's own linear layers, norms, activations, dropout
    and containers. Anything else is a `ValueError`, and `Ensemble` takes it.

    Example:
        >>> nn = torch.nn
        >>> critics = [nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 1)) for _ in range(5)]
        >>> stack(critics)(torch.randn(32, 1, 8)).shape
        torch.Size([32, 5, 1])
    """
    models = checked_models(models)
    for model in models:
        for name, module in model.named_modules():
            if obstacle := _obstacle(module):
                raise ValueError(f"cannot stack {label(name, module)}: {obstacle}. {_TRY_ENSEMBLE}")
    _check_alike(models)
    _check_nothing_shared(models)

    replacements: dict[int, object] = {}
    for name, first in models[0].named_modules():
        if (layer := _stacked_layer(first, len(models))) is None:
            continue
        for key, tensor in own_tensors(first).items():
            values = [getattr(model.get_submodule(name), key).detach() for model in models]
            stacked = replacements.setdefault(id(tensor), like(tensor, torch.stack(values)))
            setattr(layer, key, stacked)
        replacements[id(first)] = layer.train(first.training)
    if not replacements:
        raise ValueError(
            f"found no linear or norm layer to stack in {type(models[0]).__name__}. {_TRY_ENSEMBLE}"
        )
    result = copy_with(models[0], replacements)
    for sequence in dict.fromkeys(_outermost_sequences(result)):
        first_modules = itertools.takewhile(_has_no_members, sequence.modules())
        writes_to_input = any(getattr(module, "inplace", False) for module in first_modules)
        feed = _copy_for_every_stack if writes_to_input else _feed_every_stack
        sequence.register_forward_pre_hook(feed, with_kwargs=True)
    return result


def _has_no_members(module: nn.Module) -> bool:
    return not isinstance(module, HasMembers)


def _outermost_sequences(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, nn.Sequential):
        for child in module.children():
            yield from _outermost_sequences(child)
    elif first_inside(module, HasMembers) is not None:
        yield module


def _torch_class(module: nn.Module) -> type:
    classes = getattr(module, UNACCELERATED, type(module)).__mro__
    return next(cls for cls in classes if cls.__module__.startswith("torch."))


def _obstacle(module: Any) -> str | None:
    if isinstance(module, HasMembers):
        return "it has members already"
    kind, classes = _torch_class(module), getattr(module, UNACCELERATED, type(module)).__mro__
    spaces = [vars(module), *(vars(cls) for cls in classes if cls not in kind.__mro__)]
    for name, value in (item for space in spaces for item in space.items()):
        is_code = callable(value) or isinstance(value, (property, classmethod))
        if is_code and name != "__init__" and name not in BOOKKEEPING:
            return (
                f"its {name} is code of its own, which may mix the members. To route rows, stack "
                "its parts, and call those from your own module"
            )
    if call_changers(module) or any(map(has_gradient_hooks, module.parameters(recurse=False))):
        return "it has hooks, or is lazy or pruned"
    if kind in _ALONG_A_DIM and module.dim != -1:
        return f"dim={module.dim} would mix the members; use dim=-1"
    if (layer := _stacked_layer(module, 1)) is None and kind not in _UNCHANGED | _ALONG_A_DIM:
        return "linstack has no stacked form of it"
    if layer is not None and next(module.children(), None) is not None:
        return "it has modules inside it"
    extra = own_tensors(module).keys() - (() if layer is None else own_tensors(layer))
    return f"it has a tensor of its own, {min(extra)}" if extra else None


def _stacked_layer(module: Any, count: int) -> HasMembers | None:
    """As yet without values."""
    kind = _torch_class(module)
    if kind is nn.Linear:
        sizes = module.weight.shape[::-1]
        return StackedLinearLayer(count, *sizes, module.bias is not None, "meta")  # type: ignore[call-arg]
    if kind is nn.LayerNorm and len(module.normalized_shape) == 1:
        affine = module.eps, module.elementwise_affine, module.bias is not None
        return StackedLayerNorm(count, module.normalized_shape, *affine, "meta")
    if kind is not nn.BatchNorm1d:
        return None
    options = module.eps, module.momentum, module.affine, module.running_mean is not None
    has_bias = module.bias is not None
    layer = StackedBatchNorm1d(count, module.num_features, *options, "meta", bias=has_bias)
    layer.track_running_stats, layer._has_channels_second = module.track_running_stats, True
    return layer


def _check_alike(models: Sequence[nn.Module]) -> None:
    first = _description(models[0])
    for position, model in enumerate(models[1:], 1):
        other = _description(model)
        for key in first | other:
            expected, found = first.get(key, "absent"), other.get(key, "absent")
            if expected != found:
                raise ValueError(
                    f"expected models of one architecture, but {key} is {expected} in model 0 "
                    f"and {found} in model {position}. {_TRY_ENSEMBLE}"
                )


def _description(model: nn.Module) -> dict[str, object]:
    """All that torch's code reads, but for the values of parameters and buffers."""
    facts: dict[str, object] = {}
    first_names: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        name = name or "the model"
        facts[name] = f"{type(module).__qualname__} {first_names.setdefault(id(module), name)}"
        facts[f"the order in {name}"] = [key for key, _ in module.named_children()]
        for key, value in vars(module).items():
            if key == "training" or key in getattr(module, "__constants__", ()):
                facts[f"{key} of {name}"] = value
            elif key not in BOOKKEEPING and type(value) in SETTINGS:
                facts[f"{key} of {name}"] = repr(value)
        for key, tensor in own_tensors(module).items():
            tie = first_names.setdefault(id(tensor), f"{name}.{key}")
            state = "trainable" if tensor.requires_grad else "frozen"
            facts[f"{key} of {name}"] = (
                f"{tie} {tuple(tensor.shape)} {tensor.dtype} {tensor.device} {state}"
            )
    return facts


def _check_nothing_shared(models: Sequence[nn.Module]) -> None:
    """Of what training would change. A frozen part may be shared, for its copies stay equal."""
    owners: dict[object, tuple[int, int]] = {}
    for position, model in enumerate(models):
        for name, module in model.named_modules():
            for key, tensor in own_tensors(module).items():
                is_trained = tensor.requires_grad or (key == "running_mean" and module.training)
                owner = position, id(tensor)
                if is_trained and owners.setdefault(_place_of(tensor), owner) != owner:
                    raise ValueError(
                        f"cannot stack {label(name, module)}: its {key} is shared with another "
                        f"model or tensor, and would train apart from that. {_TRY_ENSEMBLE}"
                    )


def _place_of(tensor: Tensor) -> object:
    return (tensor.device, tensor.data_ptr()) if tensor.data_ptr() else id(tensor)
