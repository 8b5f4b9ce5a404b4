"""Optimizers whose members each have their own settings, so that a whole sweep is one run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._backends.updates import Table
from ._members.optimizer import Group, MemberOptimizer
from ._members.settings import Given

__all__ = ["SGD", "AdamW"]


class AdamW(MemberOptimizer):
    """`torch.optim.AdamW` on each member of `model`. A setting is a number, or one for each member.

    What the members share trains with the mean of each setting.

    Args:
        betas: A pair, or a pair for each member.

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 1)
        >>> optimizer = linstack.optim.AdamW(layer, lr=[0.1, 0.02, 0.5], weight_decay=0)
        >>> before = layer.bias.clone()
        >>> layer(torch.randn(4, 1, 8)).sum().backward()
        >>> optimizer.step()
        >>> (before - layer.bias).detach().flatten()
        tensor([0.1000, 0.0200, 0.5000])
    """

    _rule = "AdamW"

    def __init__(
        self,
        model: nn.Module,
        lr: Given = 1e-3,
        betas: Sequence[float] | Sequence[Sequence[float]] | Tensor = (0.9, 0.999),
        eps: Given = 1e-8,
        weight_decay: Given = 1e-2,
    ) -> None:
        super().__init__(
            model, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _other_columns(self, group: Group) -> Group:
        return {"betas[0]": group["betas"][0], "betas[1]": group["betas"][1], "eps": group["eps"]}

    def _state_of(self, parameter: Any, table: Table) -> tuple[Any, Any, Any]:
        if parameter.grad.is_sparse:
            raise RuntimeError(
                f"AdamW takes no sparse gradient, got one of shape {tuple(parameter.shape)}"
            )
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (parameter, parameter))
        return state["exp_avg"], state["exp_avg_sq"], state["step"]


class SGD(MemberOptimizer):
    """`torch.optim.SGD` on each member of `model`. A setting is a number, or one for each member.

    What the members share trains with the mean of each setting.

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 1)
        >>> optimizer = linstack.optim.SGD(layer, lr=[1, 0.5, 0.25], momentum=0.9)
        >>> before = layer.bias.clone()
        >>> layer(torch.randn(1, 1, 8)).sum().backward()
        >>> optimizer.step()
        >>> (before - layer.bias).detach().flatten()
        tensor([1.0000, 0.5000, 0.2500])
    """

    _rule = "SGD"

    def __init__(
        self, model: nn.Module, lr: Given = 1e-3, momentum: Given = 0, weight_decay: Given = 0
    ) -> None:
        super().__init__(model, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _other_columns(self, group: Group) -> Group:
        return {"momentum": group["momentum"]}

    def _state_of(self, parameter: Tensor, table: Table) -> tuple[Any, Any, Any]:
        if not table.has_momentum:
            return None, None, None
        if (state := self.state[parameter]).get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"], None, None
