"""What BatchEnsemble's layers have in common: a shared child, and each member's r, s and bias."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .._arguments.checks import check_count
from .._arguments.indices import IndexLike
from .._torch.hooks import NeverBypassed
from .auto_init import automatic_init
from .members import HasMembers
from .scale_init import check_init, default_bound, init_scale_

Child = nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d
Forward = Callable[..., Tensor]
Member = IndexLike | None
_Layer = TypeVar("_Layer", bound="RankOneLayer")
_16_BITS = torch.bfloat16, torch.float16


def in_dtype_of(weight: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """r, and any other tensors, as they enter a product. Beside 16 bits, r is stored as float32.

    An input may be float32 too, because transformers takes a model's dtype from its first tensor.
    """
    if weight is None or weight.dtype not in _16_BITS or tensors[0].dtype is not torch.float32:
        return tensors
    return tuple(
        t.to(weight.dtype) if getattr(t, "dtype", None) is torch.float32 else t for t in tensors
    )


class Observer(Protocol):
    """Stands between a model and its rank-1 layers while `BatchEnsemble` checks the model."""

    def call(self, layer: "RankOneLayer", forward: Forward, x: Tensor, member: Member) -> Tensor:
        """The result of `forward(layer, x, member=member)`."""


class _Observed(threading.local):
    by: Observer | None = None


# Hooks could do the same, but they would reach the calls that other threads make meanwhile.
observed = _Observed()


@contextlib.contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    outer, observed.by = observed.by, observer
    try:
        yield
    finally:
        observed.by = outer


class RankOneLayer(NeverBypassed, HasMembers):
    count_attribute = "num_estimators"
    child_name: ClassVar[str]
    child_class: ClassVar[type[nn.Module]]
    num_estimators: int
    r_group: Tensor
    s_group: Tensor
    bias: Tensor | None
    inherited_bias = False  # whether the members started from a trained layer's bias
    # transformers' `from_pretrained` draws the weights that a checkpoint lacks, and only logs that.
    # With this, the plain layer's key holds an empty tensor, whose shape makes it raise.
    blocks_plain_loading = False
    # What `BatchEnsemble` saw as the model ran, or None if it has never watched this layer.
    weight_is_used_outside: bool | None = None

    def __init__(self, num_estimators: int, init: str | float) -> None:
        super().__init__()
        self.num_estimators = check_count("num_estimators", num_estimators, 1)
        self.init = check_init(init)

    def _create_parameters(self, child: Child, inputs: int, outputs: int, bias: bool) -> None:
        def for_each_member(width: int) -> nn.Parameter:
            return nn.Parameter(child.weight.new_empty(self.num_estimators, width))

        self.add_module(self.child_name, child)
        self.r_group = for_each_member(inputs)
        self.s_group = for_each_member(outputs)
        self.register_parameter("bias", for_each_member(outputs) if bias else None)
        self.reset_parameters()

    @classmethod
    def _arguments_like(cls, source: Child) -> dict[str, Any]:
        """The keyword arguments that build a layer of the shape of this torch layer."""
        raise NotImplementedError

    @classmethod
    def _from(
        cls: type[_Layer], source: Child, members: int, init: str | float, keep_weights: bool
    ) -> _Layer:
        arguments = cls._arguments_like(source)
        if check_init(init, has_a_source=True) == "auto":
            init = automatic_init([source] if keep_weights else [], source)
        layer = cls(**arguments, num_estimators=members, init=init)
        layer._widen_scales()
        if hasattr(source, "padding_mode"):
            layer.child.padding_mode = source.padding_mode
        if not keep_weights:
            return layer
        layer._take_values(source.weight, source.bias)
        return layer.train(source.training)

    def _widen_scales(self) -> None:
        """r and s lie near 1, where 16 bits would round most steps of an optimizer away."""
        if self.r_group.dtype in _16_BITS:
            self.r_group = nn.Parameter(self.r_group.detach().float())
            self.s_group = nn.Parameter(self.s_group.detach().float())

    def _take_values(self, weight: Tensor, bias: Tensor | None) -> None:
        for own, theirs in ((self.weight, weight), (self.bias, bias)):
            if own is not None and theirs is not None:
                own.detach().copy_(theirs.detach())
                own.requires_grad_(theirs.requires_grad)
        self.inherited_bias = True

    @property
    def _tied_weights_keys(self) -> dict[str, str]:
        """transformers saves a tied tensor only once, and only if a module names it here."""
        return {name: name for name in (f"{self.child_name}.weight", "bias")}

    @property
    def child(self) -> Child:
        return getattr(self, self.child_name)

    @property
    def weight(self) -> Tensor:
        """The weight that the members share. It lives in the child."""
        return self.child.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # nn.Module would register a second parameter
            self.child.weight = value
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.blocks_plain_loading:
            destination[f"{prefix}weight"] = torch.empty(0, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if is_a_blocker(key := f"{prefix}weight", state_dict):
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self) -> None:
        """Draw `r_group`, `s_group` and the bias afresh. The child has its own method for this."""
        init_scale_(self.r_group, self.init)
        init_scale_(self.s_group, self.init)
        if self.bias is not None:
            bound = default_bound(self._fan_in())
            nn.init.uniform_(self.bias, -bound, bound)

    def _fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    def _weight_factors(self, r: Tensor, s: Tensor) -> Tensor:
        """For each row of r and s, what multiplies the shared weight to give that member's."""
        return s.unsqueeze(2) * r.unsqueeze(1)

    @torch.no_grad()
    def plain_member(self, member: int) -> nn.Module:
        child, row = self.child, slice(member, member + 1)
        arguments = self._arguments_like(child) | {"bias": self.bias is not None, "device": "meta"}
        if hasattr(child, "padding_mode"):
            arguments["padding_mode"] = child.padding_mode
        plain = self.child_class(**arguments)
        weight = child.weight * self._weight_factors(self.r_group[row], self.s_group[row])[0]
        return self._with_member_values(plain, weight, member)

    def _with_member_values(self, plain: nn.Module, weight: Tensor, member: int) -> nn.Module:
        weight = weight.to(self.child.weight.dtype)
        plain.weight = nn.Parameter(weight, any(p.requires_grad for p in self.child.parameters()))
        if self.bias is not None:
            plain.bias = nn.Parameter(self.bias[member].clone(), self.bias.requires_grad)
        return plain.train(self.training)


def is_a_blocker(key: str, state_dict: Mapping[str, Any]) -> bool:
    """Whether this is the empty tensor of `blocks_plain_loading`."""
    is_beside_r = key.removesuffix("weight") + "r_group" in state_dict
    return is_beside_r and getattr(state_dict.get(key), "shape", None) == (0,)
