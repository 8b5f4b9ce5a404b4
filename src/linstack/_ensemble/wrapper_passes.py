"""Runs a model with rank-1 layers while some members, or their rows, are changed."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._arguments.rows import member_of_each_row
from .._layers.rank_one import Forward, Member, RankOneLayer, observed, observed_by
from .bypass import ABOUT_A_TENSOR
from .containers import Args, Kwargs, map_tensors, tensors_in
from .perturbation import STEADY_SAMPLERS, away_from_zero, noise
from .state import Snapshot, has_values, same_random_numbers

_FAINT = 0.01  # a parameter that is smaller throughout may hide what comes before it
# These write to no parameter, so the largest ones of a model need not be copied.
_LARGE_READERS = {F.linear, F.conv1d, F.conv2d, F.embedding}
_ALSO_ABOUT_A_TENSOR = {
    "__hash__",
    "__len__",
    "numel",
    "stride",
    "is_floating_point",
    "requires_grad_",
    "grad",
}


class Call(NamedTuple):
    """The arguments that the model gets, and those of their tensors that hold the batch."""

    args: Args
    kwargs: Kwargs
    batch: list[Tensor]

    @property
    def rows(self) -> int:
        return self.batch[0].shape[0] if self.batch else 0

    def with_batch(self, change: Callable[[Tensor], Tensor]) -> "Call":
        new = {id(tensor): change(tensor) for tensor in self.batch}
        args, kwargs = map_tensors(lambda t: new.get(id(t), t), (self.args, self.kwargs))
        return Call(args, kwargs, list(new.values()))

    def padded(self, members: int) -> "Call":
        """With its first rows repeated, until the batch divides among the members."""
        if not self.rows % members:
            return self
        index = torch.arange(self.rows + -self.rows % members) % self.rows
        return self.with_batch(lambda tensor: tensor[index.to(tensor.device)])


class Change(NamedTuple):
    """How a pass differs from the others."""

    members: Collection[int] = ()
    of_parameters: bool = False  # those members get another bias
    of_rows: bool = False  # those members get other rows of the batch
    as_one_model: bool = False  # every row goes through member 0
    only_in: nn.Module | None = None  # the one layer whose parameters change

    def members_changed_in(self, layer: nn.Module) -> Collection[int]:
        return self.members if self.of_parameters and self.only_in in (None, layer) else ()


class LayerInput(NamedTuple):
    shape: tuple[int, ...]
    digest: Tensor  # a few numbers for each row, which change if the row does
    dtype: torch.dtype


@dataclasses.dataclass
class Record:
    """What one pass saw."""

    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    inputs: dict[nn.Module, list[LayerInput]] = dataclasses.field(default_factory=dict)
    weights_used: set[nn.Module] = dataclasses.field(default_factory=set)  # outside their layers


class Passes:
    """Each pass starts from the same state and random numbers, and leaves them as they were."""

    def __init__(self, model: nn.Module, members: int) -> None:
        self._model, self._members = model, members
        self._snapshot = Snapshot(model)
        self._parameters = _Parameters(model)

    def run(self, call: Call, change: Change) -> Record:
        record = Record()
        if change.of_rows:
            chosen = rows_of(call.rows, self._members, change.members, call.batch[0].device)
            call = call.with_batch(lambda tensor: _with_other_rows(tensor, chosen))
        observer = _Observer(change, record, self._parameters)
        with contextlib.ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(same_random_numbers([*self._model.parameters(), *call.batch]))
            stack.enter_context(observed_by(observer))
            # A checkpoint around the wrapper must not count what this pass saves for backward.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _unchanged))
            with observer:
                # A model may write to its arguments, as it does to a cache of keys and values.
                values = *call.args, *call.kwargs.values()
                modules = {id(value): value for value in values if isinstance(value, nn.Module)}
                args, kwargs = copy.deepcopy((call.args, call.kwargs), modules)
                output = self._model(*args, **kwargs)
            dense = [t for t in tensors_in(output) if t.layout is torch.strided and not t.is_nested]
            record.outputs = [tensor.detach().clone() for tensor in dense]
        return record


def rows_of(rows: int, count: int, members: Collection[int], device: torch.device) -> Tensor:
    """Whether each row belongs to one of these members, out of `count`."""
    owners = member_of_each_row(rows, count, device)
    return torch.isin(owners, owners.new_tensor(members))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _with_other_rows(tensor: Tensor, chosen: Tensor) -> Tensor:
    """The chosen rows get the values of their neighbours, which are sure to be valid inputs."""
    values, chosen = tensor.detach(), chosen.to(tensor.device)
    # Shrinking them also changes a sum over the batch, which exchanging them might not.
    others = values.roll(1, 0) * 0.75 if values.is_floating_point() else values.roll(1, 0)
    if torch.equal(others[chosen], values[chosen]):
        is_float = values.is_floating_point()
        others = values + noise(values.shape, values).abs() if is_float else values.roll(1, -1)
    changed = values.clone()
    changed[chosen] = others[chosen]
    return changed.requires_grad_(tensor.requires_grad)


class _Observer(TorchFunctionMode):
    """Records and changes the calls of the rank-1 layers, in this thread alone.

    Each of torch's operations gets a copy of any parameter that it asks for. A faint parameter,
    such as a gate that starts at zero, is replaced by one that hides nothing.
    """

    def __init__(self, change: Change, record: Record, parameters: "_Parameters") -> None:
        super().__init__()
        self._change, self._record, self._parameters = change, record, parameters
        self._layers_of_weights: dict[Tensor, nn.Module] = {}

    def call(self, layer: RankOneLayer, forward: Forward, x: Tensor, member: Member) -> Tensor:
        change, record = self._change, self._record
        seen = record.inputs.setdefault(layer, [])
        with observed_by(None):
            y = forward(layer, x, member=0 if change.as_one_model else member)
        # A call that names its member has the model's own idea of which rows are whose.
        if member is not None or x.is_nested or not (x.numel() and y.numel()):
            return y
        seen.append(_layer_input(x))
        return _with_other_bias(y, layer.num_estimators, change.members_changed_in(layer))

    def weight(self, layer: RankOneLayer) -> Tensor:
        """An object of its own, so that its uses can be told from those of a tied embedding."""
        weight = layer.child.weight
        if isinstance(weight, Tensor):
            weight = nn.Parameter(weight, weight.requires_grad)
            self._layers_of_weights[weight] = layer
        return weight

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if function is Tensor.__deepcopy__:  # torch refuses a tensor that has a history
            return args[0].detach().clone().requires_grad_(args[0].requires_grad).clone()
        if _uses_batch_statistics(function, args, kwargs):
            return args[0].asinh()  # the members are meant to share those, so this stands in
        if function in (Tensor.backward, torch.autograd.backward):
            return None  # it would leave gradients
        if not _reads_values(function):
            return function(*args, **kwargs)
        only_reads = function in _LARGE_READERS and kwargs.get("max_norm") is None
        args, kwargs = map_tensors(lambda t: self._stand_in(t, only_reads), (args, kwargs))
        return STEADY_SAMPLERS.get(function, function)(*args, **kwargs)

    def _stand_in(self, tensor: Tensor, only_reads: bool) -> Tensor:
        if type(tensor) is not nn.Parameter or not has_values(tensor):
            return tensor
        if (layer := self._layers_of_weights.get(tensor)) is not None:
            self._record.weights_used.add(layer)
        values: Tensor = tensor
        if self._parameters.is_faint(tensor):
            values = tensor + away_from_zero(tensor.detach(), tensor.shape)
        # The model may use the members' bias outside its layer too.
        layer = self._parameters.layers.get(tensor) if observed.by is self else None
        if layer is not None and (changed := self._change.members_changed_in(layer)):
            values = values + rows_of(len(tensor), len(tensor), changed, tensor.device)[:, None]
        return values if only_reads else values.clone()


class _Parameters:
    """What all the passes need to know about a model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        layers = [module for module in model.modules() if isinstance(module, RankOneLayer)]
        self.layers: dict[Tensor, nn.Module] = {
            layer.bias: layer for layer in layers if layer.bias is not None
        }
        self.is_faint = functools.cache(_is_faint)


def _is_faint(parameter: Tensor) -> bool:
    if not (parameter.is_floating_point() and parameter.numel()):
        return False
    return all(abs(bound) < _FAINT for bound in parameter.detach().aminmax())


def _reads_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function.__self__.__name__ in ("data", "T", "mT", "H", "mH", "real", "imag")
    return name not in ABOUT_A_TENSOR and name not in _ALSO_ABOUT_A_TENSOR


def _uses_batch_statistics(function: Callable[..., object], args: Any, kwargs: Any) -> bool:
    if function is F.batch_norm:
        return args[5] if len(args) > 5 else kwargs.get("training", False)
    return function is torch.batch_norm_elemt  # the last step of SyncBatchNorm


def _layer_input(x: Tensor) -> LayerInput:
    rows = x.detach().flatten(1).real.float()
    weighted = (rows * noise(rows.shape[1:], rows)).sum(1)
    dtype = x.dtype if x.is_floating_point() else rows.dtype
    return LayerInput(tuple(x.shape), torch.stack([weighted, rows.norm(dim=1)], 1), dtype)


def _with_other_bias(y: Tensor, count: int, changed: Collection[int]) -> Tensor:
    """Each member gets an offset, so that zeros hide none. The changed get its opposite."""
    signs = 1 - 2 * rows_of(len(y), count, changed, y.device)
    offsets = y.detach().abs().add_(0.2)
    offsets.mul_(0.5 * noise(y.shape[1:], offsets))
    return y + offsets.mul_(signs.view(-1, *[1] * (y.dim() - 1)))
