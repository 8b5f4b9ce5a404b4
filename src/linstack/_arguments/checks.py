"""Checks of the user's arguments. Each error says what was expected and what came."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from .._torch.calls import autocast_dtype, hidden_from_jit_trace, surely

_Model = TypeVar("_Model", bound=nn.Module)


class OperandError(RuntimeError, ValueError):
    """A tensor of the wrong shape, dtype or device. Torch raises either base class for these."""


def _shape_error(name: str, expected: str, tensor: Tensor) -> OperandError:
    return OperandError(f"expected {name} of shape {expected}, got {tuple(tensor.shape)}")


def check_count(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return operator.index(value)


def check_amount(name: str, value: object) -> None:
    if not (isinstance(value, (Real, Tensor)) and value >= 0):  # type: ignore[operator]
        raise ValueError(f"expected {name} to be a number from 0 up, got {value!r}")


def amount_for_each(name: str, values: Any, members: int) -> list[float]:
    """From a sequence, an array or a tensor."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence) or isinstance(listed, str) or len(listed) != members:
        raise ValueError(f"expected {name} for each of {members} members, got {values!r}")
    for value in listed:
        check_amount(f"each of {name}", value)
    return [float(value) for value in listed]


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")


def checked_models(models: Iterable[_Model], allows_none: bool = False) -> list[_Model]:
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        raise TypeError(f"expected several models, got one {type(models).__name__}")
    models = list(models)
    if not (models or allows_none):
        raise ValueError("expected at least one model, got none")
    for model in models:
        check_module(model)
    return models


def label(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"


def check_member_dim(member_dim: object) -> None:
    if member_dim != 0 and member_dim != -2:
        raise ValueError(f"member_dim must be 0 or -2, got {member_dim!r}")


def check_reduce(reduce: object) -> None:
    if reduce not in ("sum", "mean", "logsumexp"):
        raise ValueError(f"expected reduce to be 'sum', 'mean' or 'logsumexp', got {reduce!r}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(value).__name__}")


def common_dtype(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None,
    r: Tensor | None = None,
    s: Tensor | None = None,
    promotes_input: bool = False,
) -> torch.dtype:
    """The one dtype that they all have once autocast, if it is on, has cast them.

    With `promotes_input`, x may also have a dtype that fits into the weight's.
    """
    expected = autocast_dtype(weight) or weight.dtype
    is_promoted = promotes_input and torch.promote_types(x.dtype, weight.dtype) == weight.dtype
    for name, tensor in (("the input", x), ("bias", bias), ("r and s", r), ("r and s", s)):
        if tensor is None:
            continue
        dtype = autocast_dtype(tensor) or tensor.dtype
        if is_promoted and name == "the input":
            dtype = expected
        if dtype != expected or tensor.device != weight.device:
            raise OperandError(
                f"expected {name} to be {expected} on {weight.device} like the weight, "
                f"got {dtype} on {tensor.device}"
            )
    return expected


def check_stack_dimension_remains(x: Tensor, picks: Sequence[int]) -> None:
    if len(picks) == 0 or (len(picks) < 2 and x.dim() < 3):
        raise ValueError(
            f"reduce needs a stack dimension besides the batch, but an input of shape "
            f"{tuple(x.shape)} and a stack_subset of shape {tuple(picks)} leave none"
        )


@hidden_from_jit_trace
def check_stacked(x: Tensor, weight: Tensor, bias: Tensor | None, is_routed: bool) -> int:
    """Return the number of stacks, or 0 if no parameter has a stack axis."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        check_tensor("the input", x)
        check_tensor("weight", weight)
    if not (bias is None or isinstance(bias, Tensor)):
        check_tensor("bias", bias)
    shape, sizes = x.shape, weight.shape
    stacks: int | None
    if len(sizes) == 3:
        stacks, outputs, inputs = sizes
    elif len(sizes) == 2:
        outputs, inputs = sizes
        stacks = bias.shape[0] if bias is not None and bias.dim() > 1 else None
    else:
        raise _shape_error("weight", "(stacks, outputs, inputs) or (outputs, inputs)", weight)
    if bias is not None and bias.shape != ((stacks, outputs) if bias.dim() == 2 else (outputs,)):
        expected = f"({'stacks' if stacks is None else stacks}, {outputs}) or ({outputs},)"
        raise _shape_error("bias", expected, bias)
    if stacks == 0:
        raise OperandError(f"expected at least one stack, got a weight of {tuple(sizes)}")
    if not is_routed:
        if len(shape) < 2 or shape[-1] != inputs or (stacks and stacks != shape[-2] != 1):
            raise _shape_error("an input", f"(..., {stacks or 'stacks'} or 1, {inputs})", x)
    elif stacks is None:
        raise ValueError(
            "stack_subset needs a weight or bias with a stack axis, "
            f"got a weight of shape {tuple(sizes)}"
        )
    elif len(shape) < 1 or shape[-1] != inputs:
        raise _shape_error("an input", f"(..., {inputs})", x)
    return stacks or 0


@hidden_from_jit_trace
def check_rank_one(
    x: Tensor, weight: Tensor, r: Tensor, s: Tensor, bias: Tensor | None, member_dim: int
) -> int:
    """Return the number of members."""
    for name, value in ("weight", weight), ("the input", x), ("r", r), ("s", s), ("bias", bias):
        if not (isinstance(value, Tensor) or (value is None and name == "bias")):
            check_tensor(name, value)
    shape, r_shape, s_shape = x.shape, r.shape, s.shape
    if len(r_shape) != 2 or r_shape[0] == 0:
        raise _shape_error("r", "(members, inputs) with at least one member", r)
    members, inputs = r_shape
    if len(s_shape) != 2 or s_shape[0] != members:
        raise _shape_error("s", f"({members}, outputs)", s)
    if weight.shape != (s_shape[1], inputs):
        expected = f"({s_shape[1]}, {inputs}) for r {tuple(r_shape)} and s {tuple(s_shape)}"
        raise _shape_error("weight", expected, weight)
    if bias is not None and bias.shape != s_shape:
        raise _shape_error("bias", f"{tuple(s_shape)}", bias)
    if len(shape) < 2 or shape[-1] != inputs or (member_dim and members != shape[-2] != 1):
        expected = f"(..., {members} or 1, {inputs})" if member_dim else f"(rows, ..., {inputs})"
        raise _shape_error("an input", expected, x)
    return members


@hidden_from_jit_trace
def check_routed_rows(x: Tensor, index_shape: Sequence[int]) -> None:
    for rows, picks in zip(reversed(x.shape[:-1]), reversed(index_shape), strict=False):
        if surely(rows != picks) and surely(rows != 1) and surely(picks != 1):
            raise OperandError(
                f"expected stack_subset to broadcast with the rows {tuple(x.shape[:-1])} of an "
                f"input of shape {tuple(x.shape)}, got {tuple(index_shape)}"
            )


@hidden_from_jit_trace
def check_gates(gates: Tensor, x: Tensor, picks: Sequence[int], reduce: str | None) -> None:
    """`picks` is the shape of the index, or has the number of stacks."""
    if reduce != "sum":
        raise ValueError(f"gates weigh the terms of reduce='sum', got reduce={reduce!r}")
    check_tensor("gates", gates)
    if gates.device != x.device or (gates.is_complex() and not x.is_complex()):
        raise OperandError(
            f"expected gates that fit an input of {x.dtype} on {x.device}, "
            f"got {gates.dtype} on {gates.device}"
        )
    pairs = itertools.zip_longest(reversed(x.shape[:-1]), reversed(picks), fillvalue=1)
    terms = [own if surely(count == 1) else count for own, count in pairs]
    sizes = zip(reversed(gates.shape), terms, strict=False)
    if gates.dim() > len(terms) or any(surely(a != b) and surely(a != 1) for a, b in sizes):
        raise _shape_error("gates", f"{tuple(terms[::-1])}, with one for each term", gates)


def check_ignore_index(ignore_index: object, is_routed: bool) -> int:
    if isinstance(ignore_index, bool) or not hasattr(ignore_index, "__index__"):
        raise TypeError(f"expected ignore_index to be an integer, got {ignore_index!r}")
    if not is_routed:
        raise ValueError(f"ignore_index={ignore_index} needs a stack_subset, got None")
    return ignore_index if isinstance(ignore_index, int) else ignore_index.__index__()


@hidden_from_jit_trace
def check_member_rows(x: Tensor, member: Tensor) -> None:
    if member.dtype == torch.bool:
        raise IndexError("expected member to hold integers, got a mask")
    if member.dim() and member.shape != x.shape[:1]:
        raise OperandError(
            f"expected member to be an integer, or of shape ({x.shape[0]},) for an input of shape "
            f"{tuple(x.shape)}, got {tuple(member.shape)}"
        )


@hidden_from_jit_trace
def check_images(x: Tensor, r: Tensor, spatial_dims: int) -> None:
    check_tensor("the input", x)
    if x.dim() != spatial_dims + 2 or x.shape[1] != r.shape[1]:
        sizes = "length" if spatial_dims == 1 else "height, width"
        raise _shape_error("an input", f"(rows, {r.shape[1]}, {sizes})", x)


@hidden_from_jit_trace
def check_stacked_features(x: Tensor, stacks: int, width: int) -> None:
    check_tensor("the input", x)
    if x.dim() < 2 or x.shape[-1] != width or stacks != x.shape[-2] != 1:
        raise _shape_error("an input", f"(..., {stacks} or 1, {width})", x)
