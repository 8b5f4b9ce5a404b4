"""A chain is a run of layers as one op: products, and the dropouts, norms and activations between.

Each step has one tensor or None, so a chain's steps, tensors and gradients line up.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from .masks import kept_by_seed

# The CPU kernel numbers these in this order.
Kind: TypeAlias = Literal[
    "product",  # The tensor is (O, I).
    "transposed product",  # The tensor is (I, O).
    "scale",  # The tensor is (C,).
    "shift",  # The tensor is (C,).
    "norm",  # The number is eps.
    "masked dropout",  # The number is p, and the tensor has a one for each value that stays.
    "seeded dropout",  # The number is p, and the tensor holds one int64.
    "relu",
    "leaky relu",  # The number is the slope below zero.
    "elu",  # The number is alpha.
    "gelu",
    "tanh gelu",
    "silu",
    "mish",
    "tanh",
]
PRODUCTS = "product", "transposed product"
DROPOUTS = "masked dropout", "seeded dropout"
GELUS: dict[str, Kind] = {"none": "gelu", "tanh": "tanh gelu"}  # By torch's `approximate`.


class Members(NamedTuple):
    """Says that a step has members, which are dim 0 of its tensor, and which inputs they take."""

    # With -2, x is (..., members, I). With 0, the members share out dim 0 of x in blocks.
    dim: int
    broadcasts: bool = False  # Whether (..., 1, I) gives all members the same input.
    rank: int | None = None  # The number of dimensions that x must have, if the layer insists.
    groups: int | None = None  # Their number, for a step without a tensor to tell it.


class Step(NamedTuple):
    kind: Kind
    number: float = 0.0
    members: Members | None = None
    width: int | None = None  # That of the rows which a norm takes.
    # Whether a scale or a shift widens a product's result under autocast, as `*` and `+` do.
    promotes: bool = False


class Chain(NamedTuple):
    """What a run of layers computes. It holds no tensors. Without members, it has one group."""

    steps: tuple[Step, ...]
    member_dim: int = 0
    groups: int = 1
    # Under autocast this is the dtype of the result, and x and the tensors may differ in theirs.
    autocast_result: torch.dtype | None = None

    def grouped(self, x: Tensor) -> Tensor:
        """An input or a result as (rows, groups or 1, C)."""
        if self.member_dim:
            return x if x.dim() == 3 else x.reshape(-1, *x.shape[-2:])
        if self.groups == 1:
            return x.reshape(-1, 1, x.shape[-1])
        return x.reshape(self.groups, -1, x.shape[-1]).transpose(0, 1)

    def shape_of(self, x_shape: Sequence[int], width: int) -> tuple[int, ...]:
        """The shape of a result of this width."""
        return (*x_shape[:-2], self.groups, width) if self.member_dim else (*x_shape[:-1], width)


Tensors: TypeAlias = Sequence[Tensor | None]
# What one module computes. A module that changes nothing, such as an idle dropout, has no steps.
Layer: TypeAlias = tuple[Step, ...]


def norm_layer(
    eps: float, width: int, weight: Tensor | None, bias: Tensor | None, stacks: int | None
) -> tuple[Layer, tuple[Tensor | None, ...]]:
    """The steps and tensors of a layer norm, which is stacked unless `stacks` is None."""
    members = None if stacks is None else Members(-2, True, None, stacks)
    norm = Step("norm", float(eps), members, width)
    if weight is None:
        return (norm,), (None,)
    if bias is None:
        return (norm, Step("scale", 0.0, members)), (None, weight)
    return (norm, Step("scale", 0.0, members), Step("shift", 0.0, members)), (None, weight, bias)


def outputs_of(step: Step, weight_shape: Sequence[int]) -> int:
    return weight_shape[-2 if step.kind == "product" else -1]


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight if weight.dim() == 2 else (x.transpose(0, 1) @ weight).transpose(0, 1)


_EQUATIONS: dict[Kind, Callable[[Tensor, Any, float], Tensor]] = {
    "product": lambda x, weight, _: _product(x, weight.mT),
    "transposed product": lambda x, weight, _: _product(x, weight),
    "scale": lambda x, scale, _: x * scale,
    "shift": lambda x, shift, _: x + shift,
    "norm": lambda x, _, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "masked dropout": lambda x, mask, p: x * (mask / (1 - p)),
    "relu": lambda x, _, __: F.relu(x),
    "leaky relu": lambda x, _, slope: F.leaky_relu(x, slope),
    "elu": lambda x, _, alpha: F.elu(x, alpha),
    "gelu": lambda x, _, __: F.gelu(x),
    "tanh gelu": lambda x, _, __: F.gelu(x, approximate="tanh"),
    "silu": lambda x, _, __: F.silu(x),
    "mish": lambda x, _, __: F.mish(x),
    "tanh": lambda x, _, __: x.tanh(),
}


def plain(chain: Chain, x: Tensor, tensors: Tensors) -> Tensor:
    """The chain in plain torch. This is its definition.

    Like the kernels, it computes in float32. Rounding each step to 16 bits would switch other units
    off than the forward pass did, and so give the gradient of another function.
    """
    y = chain.grouped(x.float()).expand(-1, chain.groups, -1)
    for step, tensor in zip(chain.steps, tensors, strict=True):
        kind, number = step.kind, step.number
        if kind == "seeded dropout" and tensor is not None:
            mask = kept_by_seed(tensor, chain.shape_of(x.shape, y.shape[-1]), number)
            kind, tensor = "masked dropout", chain.grouped(mask)
        y = _EQUATIONS[kind](y, None if tensor is None else tensor.float(), number)
    y = y.to(chain.autocast_result or x.dtype)
    return (y if chain.member_dim else y.transpose(0, 1)).reshape(
        chain.shape_of(x.shape, y.shape[-1])
    )
