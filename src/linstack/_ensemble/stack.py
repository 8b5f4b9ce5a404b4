"""Turns ordinary models of one architecture into one model of stacked layers."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import checked_models, label
from .._known.matching import UNACCELERATED
from .._layers.members import HasMembers, like, own_tensors
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.stacked_norm import StackedBatchNorm1d, StackedLayerNorm
from .axis import PLAIN_SHAPES
from .copies import Model, copy_with
from .hooks import (
    TRY_ENSEMBLE,
    _copy_for_every_stack,
    _explain_failure,
    _feed_every_stack,
    _load_own_buffers,
    is_vector,
)
from .stack_alike import check_alike
from .stack_checks import check_on_examples

_ELEMENTWISE = """AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh
    Identity LeakyReLU LogSigmoid Mish ReLU ReLU6 RReLU SELU Sigmoid SiLU Softplus Softshrink
    Softsign Tanh Tanhshrink Threshold"""
_UNCHANGED = {
    nn.Module,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
}
_UNCHANGED |= {getattr(nn, name) for name in _ELEMENTWISE.split()}
_ALONG_A_DIM = {nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU}


def stack(models: Iterable[Model], *, example_inputs: object = None) -> Model:
    """One model that runs copies of all of `models` side by side, as independent members.

    Where a model takes (..., I) and returns (..., O), this one takes (..., S or 1, I) and returns
    (..., S, O). A module of torch's that it cannot translate is a `ValueError`: `Ensemble`
    takes any model.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments for one model.
            A `forward` of your own must count dimensions from the end, and is checked on these.

    Example:
        >>> nn = torch.nn
        >>> critics = [nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 1)) for _ in range(5)]
        >>> stack(critics)(torch.randn(32, 1, 8)).shape
        torch.Size([32, 5, 1])
    """
    models = checked_models(models)
    check_alike(models)

    replacements: dict[int, object] = {}
    plain_shapes = {}
    for name, first in models[0].named_modules():
        modules = [model.get_submodule(name) for model in models]
        layer = _translation(name, first, len(models))
        if layer is None:
            plain_shapes[name] = _stack_own_tensors(name, modules, replacements)
            continue
        for key, tensor in own_tensors(first).items():
            values = torch.stack([getattr(module, key).detach() for module in modules])
            setattr(layer, key, replacements.setdefault(id(tensor), like(tensor, values)))
        replacements[id(first)] = layer.train(first.training)
    if not any(isinstance(value, HasMembers) for value in replacements.values()):
        raise ValueError(
            f"found no linear or norm layer to stack in {type(models[0]).__name__}. {TRY_ENSEMBLE}"
        )

    stacked = copy_with(models[0], replacements)
    for name, shapes in plain_shapes.items():
        if shapes:
            setattr(stacked.get_submodule(name), PLAIN_SHAPES, shapes)
    others = [module for module in stacked.modules() if not isinstance(module, HasMembers)]
    if any(list(module.buffers(recurse=False)) for module in others):
        stacked.register_load_state_dict_pre_hook(_load_own_buffers)

    writes_to_input = _starts_in_place(stacked)
    own = [label(name, m) for name, m in models[0].named_modules() if _has_own_forward(m)]
    if example_inputs is not None:
        writes_to_input |= check_on_examples(stacked, models, example_inputs)
    elif own:
        stacked.register_forward_hook(_explain_failure, always_call=True)
        warnings.warn(
            f"the forward of {', '.join(own)} mixes the members unless it counts dimensions from "
            f"the end, as in dim=-1: pass example_inputs to have that checked. {TRY_ENSEMBLE}",
            stacklevel=2,
        )
    if not isinstance(stacked, HasMembers):
        feed = _copy_for_every_stack if writes_to_input else _feed_every_stack
        stacked.register_forward_pre_hook(feed, with_kwargs=True)
    return stacked


def _has_own_forward(module: nn.Module) -> bool:
    return not getattr(type(module).forward, "__module__", "").startswith("torch.")


def _starts_in_place(stacked: nn.Module) -> bool:
    first = itertools.takewhile(lambda m: not isinstance(m, HasMembers), stacked.modules())
    return any(getattr(module, "inplace", False) for module in first)


def _translation(name: str, module: Any, count: int) -> HasMembers | None:
    """The stacked layer for `module`, as yet without values; None if it needs none."""
    plain_class = getattr(module, UNACCELERATED, type(module))
    kind = next(cls for cls in plain_class.__mro__ if cls.__module__.startswith("torch."))
    is_as_in_torch = not _has_own_forward(module) and not next(module.children(), None)
    problem = "linstack has no stacked form of it"
    if isinstance(module, HasMembers):
        problem = "it has members already"
    elif kind is nn.Linear and is_as_in_torch:
        sizes = module.in_features, module.out_features
        return StackedLinearLayer(count, *sizes, module.bias is not None, "meta")
    elif kind is nn.LayerNorm and is_as_in_torch and len(module.normalized_shape) == 1:
        options = module.eps, module.elementwise_affine, module.bias is not None
        return StackedLayerNorm(count, module.normalized_shape, *options, "meta")
    elif kind is nn.BatchNorm1d and is_as_in_torch:
        tracked = module.running_mean is not None
        options = module.num_features, module.eps, module.momentum, module.affine, tracked  # type: ignore[assignment]
        layer = StackedBatchNorm1d(count, *options, device="meta", bias=module.bias is not None)
        layer.track_running_stats = module.track_running_stats
        return layer
    elif kind in _UNCHANGED or (kind in _ALONG_A_DIM and module.dim == -1):
        return None
    elif kind in _ALONG_A_DIM:
        problem = f"dim={module.dim} would mix the members; use dim=-1"
    raise ValueError(f"cannot stack {label(name, module)}: {problem}. {TRY_ENSEMBLE}")


def _stack_own_tensors(
    name: str, modules: list[nn.Module], replacements: dict[int, object]
) -> dict[str, tuple[int, ...]]:
    """Stack a user's own vectors to (S, C), which broadcasts as they did. Return their shapes."""
    shapes = {}
    for key, first in own_tensors(modules[0]).items():
        tensors: list[Tensor] = [getattr(module, key) for module in modules]
        if not isinstance(first, nn.Parameter) and all(torch.equal(t, first) for t in tensors):
            continue  # a constant
        if not is_vector(first):
            raise ValueError(
                f"cannot stack {key} of {label(name, modules[0])}: expected a scalar or a vector, "
                f"got shape {tuple(first.shape)}. {TRY_ENSEMBLE}"
            )
        values = torch.stack([tensor.detach().flatten() for tensor in tensors])
        replacements.setdefault(id(first), like(first, values))
        shapes[key] = tuple(first.shape)
    return shapes
