"""Runs copies of a stacked model, and of its models, on inputs and values of a check's choosing."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .axis import member_tensors
from .containers import Args, Arguments, map_tensors, tensors_in
from .perturbation import STEADY_SAMPLERS, away_from_zero
from .state import same_random_numbers


class Trial(NamedTuple):
    """A stacked model, and inputs that have a member axis at dim -2. Running it changes neither."""

    stacked: nn.Module
    inputs: Arguments

    def varied(self, seed: int, factor: float = 1) -> "Trial":
        """With other values, which keep their signs and are far from zero, times `factor`."""
        stacked = copy.deepcopy(self.stacked)
        with_members = {tensor for _, _, tensor in member_tensors(stacked)}
        for at, tensor in enumerate([*stacked.parameters(), *stacked.buffers()]):
            values = tensor.detach()
            if not values.is_floating_point():
                continue
            if tensor in with_members:
                values.copy_(away_from_zero(values, values.shape[1:], at + 999 * seed))
                values.mul_(factor if isinstance(tensor, nn.Parameter) else 1)
            elif not values.any():  # what the members share must not depend on the seed
                values.copy_(away_from_zero(values, values.shape, at))

        def varied_input(x: Tensor) -> Tensor:
            return away_from_zero(x, x.shape[-1:], seed) * factor if x.is_floating_point() else x

        return Trial(stacked, map_inputs(varied_input, self.inputs))

    def with_members_of(self, other: "Trial", members: list[int]) -> "Trial":
        stacked, inputs = copy.deepcopy(self.stacked), map_inputs(Tensor.clone, self.inputs)
        pairs = zip(member_tensors(stacked), member_tensors(other.stacked), strict=True)
        for (_, _, own), (_, _, theirs) in pairs:
            own.detach()[members] = theirs.detach()[members]
        for own, theirs in zip(tensors_in(inputs), tensors_in(other.inputs), strict=True):
            if own.dim() > 1 and own is not theirs:
                own.detach()[..., members, :] = theirs.detach()[..., members, :]
        return Trial(stacked, inputs)

    def on_cpu(self) -> "Trial":
        return Trial(copy.deepcopy(self.stacked).cpu(), map_inputs(Tensor.cpu, self.inputs))

    def in_float64(self) -> "Trial":
        stacked, inputs = self.on_cpu()
        inputs = map_inputs(lambda x: x.double() if x.is_floating_point() else x, inputs)
        return Trial(stacked.double(), inputs)

    def run(self, training: bool) -> tuple[list[Tensor], nn.Module]:
        """The outputs, and the copy of the model that made them."""
        stacked = copy.deepcopy(self.stacked)
        return outputs_of(stacked, training, map_inputs(Tensor.clone, self.inputs)), stacked

    def run_steadily(
        self, training: bool, most_operations: float = math.inf
    ) -> tuple[list[Tensor], nn.Module]:
        """The same, but a member's random numbers depend neither on the run nor on the others."""
        stacked, inputs = copy.deepcopy(self.stacked), map_inputs(Tensor.clone, self.inputs)
        with same_random_numbers(stacked.parameters()), _Steady(most_operations):
            return outputs_of(stacked, training, inputs), stacked

    def run_alone(self, model: nn.Module, member: int, training: bool) -> list[Tensor]:
        """The outputs of one of the models, with that member's values and inputs."""
        model, sources = copy.deepcopy(model), _named_tensors(self.stacked)
        with_members = {tensor for _, _, tensor in member_tensors(self.stacked)}
        for name, tensor in _named_tensors(model).items():
            values = sources[name].detach()
            values = values[member] if sources[name] in with_members else values
            tensor.data = values.reshape(tensor.shape).clone()
        inputs = map_inputs(lambda x: x[..., member, :].clone(), self.inputs)
        return outputs_of(model, training, inputs)


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Arguments) -> Arguments:
    """With `function` of each tensor, as a new leaf. A scalar serves all the members as it is."""

    def leaf(x: Tensor) -> Tensor:
        values = function(x.detach()) if x.dim() else x.detach().clone()
        return values.requires_grad_(x.requires_grad)

    return map_tensors(leaf, inputs)


def outputs_of(model: nn.Module, training: bool, arguments: Arguments) -> list[Tensor]:
    model.train(training)
    for module in model.modules():
        if isinstance(module, (nn.Dropout, nn.AlphaDropout, nn.RReLU)):
            module.eval()
    return tensors_in(model(*arguments[0], **arguments[1]))


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


class _Steady(TorchFunctionMode):
    def __init__(self, most_operations: float) -> None:
        super().__init__()
        self._operations_left = most_operations

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Any = None
    ) -> object:
        self._operations_left -= 1
        if self._operations_left < 0:
            raise TimeoutError("the forward pass does not end")
        return STEADY_SAMPLERS.get(function, function)(*args, **kwargs or {})
