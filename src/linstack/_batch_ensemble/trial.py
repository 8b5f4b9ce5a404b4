"""Trial calls of a model, which hide no difference between its members and leave no trace."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.rank_one import Forward, Member, RankOneLayer, observed, observed_by
from .._members.views import modules_of_view
from .._objects.attributes import SETTINGS
from .._objects.containers import Args, Kwargs, map_tensors, tensors_in
from .._objects.generators import Generators
from .._objects.snapshot import Snapshot, has_values, other_random_numbers
from .._op.context import unnoted
from .._torch.calls import never_compiled
from .._torch.dispatch import DispatchMode, is_higher_order, one_mode_at_a_time, written_by
from .._torch.hooks import tables_of_calls
from .._torch.modules import BOOKKEEPING, tables
from .alone import result_of, run_view
from .batch import Batch
from .draws import without_chance

_FAINT = 0.01  # A parameter that is smaller throughout may hide what comes before it.
_SAMPLE = 64
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


@dataclasses.dataclass
class Seen:
    """What one call has shown. Its modules are the model's own."""

    result: Any = None
    # For each call of a rank-1 layer, a few entries from each row of its input.
    inputs: dict[nn.Module, list[Tensor]] = dataclasses.field(default_factory=dict)
    # The length of the sequences that each module with `batch_first=False` got.
    lengths: dict[nn.Module, int] = dataclasses.field(default_factory=dict)
    weights_used: set[nn.Module] = dataclasses.field(default_factory=set)  # Outside their layers.
    called_directly: set[nn.Module] = dataclasses.field(default_factory=set)  # Not as a copy.
    labels: float = 0.0  # How many terms the mean of its last cross entropy had.
    has_16_bits: bool = False
    selects_rows: bool = False  # The values decide how many rows a layer gets.


class Trials:
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model, self._varied = model, functools.cache(_varied)
        self._devices = {tensor.device for tensor in (*model.parameters(), *batch.tensors)}
        # A trial runs copies of the modules, so it can change only what those have in common.
        shared = [part for module in model.modules() for part in _shared_with_a_copy(module)]
        roots = [*shared, *model.buffers(), batch.args, batch.kwargs]
        self._snapshot = Snapshot(roots, stops=set(map(id, model.modules())))
        self.communicates = False  # With other processes.
        self.assigned: set[str] = set()  # The names of the attributes that the calls assign.
        self.last = Seen()  # Even if that call has raised.

    def run(self, members: Sequence[int], batch: Batch, rows: Tensor, is_thorough: bool) -> Seen:
        """These members on these rows of the batch."""
        mode = _Watching(self._devices)
        self.last = mode.seen

        def stand_in(module: nn.Module, tensor: Tensor, has_members: bool) -> Tensor:
            if type(tensor) is not nn.Parameter or not has_values(tensor):
                return tensor
            return mode.lent(module, self._varied(tensor, has_members), tensor.requires_grad)

        view = modules_of_view(self._model, members, stand_in)
        mode.follow(view)
        part = batch.part(rows, is_thorough)
        with contextlib.ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(other_random_numbers())
            stack.callback(mode.undo)
            stack.callback(lambda: self._note_communication(mode))
            with observed_by(mode), mode:
                output, assigned = run_view(view, part)
            mode.seen.result = _frozen(result_of(output, part, assigned))
        self.assigned.update(name for _, name in assigned)
        return mode.seen

    def _note_communication(self, mode: "_Watching") -> None:
        self.communicates |= mode.communicates


def _shared_with_a_copy(module: nn.Module) -> list[object]:
    _, buffers, state = tables(module)
    own = [v for name, v in state.items() if name not in BOOKKEEPING and type(v) not in SETTINGS]
    return [buffers, *tables_of_calls(module), *own]


@contextlib.contextmanager
def on_the_side(batch: Batch) -> Iterator[Batch]:
    """The context of all trials. It gives a batch from which no gradient reaches the real one."""

    @functools.cache
    def detached(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor

    with (
        one_mode_at_a_time,
        unnoted(),
        # A checkpoint around the wrapper must not count what a trial saves for backward.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda same: same),
    ):
        yield map_tensors(detached, batch)


def _frozen(result: object) -> object:
    """It must outlast the undoing of the call, and need not keep the call's graph alive."""
    return map_tensors(lambda tensor: tensor.detach().clone(), result)


class _Watching(DispatchMode):
    """It sees the operators and the rank-1 layers that this thread calls."""

    def __init__(self, devices: set[torch.device]) -> None:
        super().__init__()
        self.seen, self.communicates = Seen(), False
        self._devices = devices
        self._generators: Generators | None = None
        self._originals: dict[nn.Module, nn.Module] = {}
        self._layers_of_children: dict[nn.Module, nn.Module] = {}
        self._holders: dict[Tensor, nn.Module] = {}
        self._memory: set[torch.UntypedStorage] = set()
        self._backups: list[tuple[Tensor, Tensor]] = []
        # The memory of each tensor with a size that the values have decided, and that size.
        self._selected: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def lent(self, module: nn.Module, values: Tensor, requires_grad: bool) -> Tensor:
        """An object of its own, so that a layer's weight is told from that of a tied embedding."""
        parameter = nn.Parameter(values, requires_grad)
        self._holders[parameter] = module
        self._memory.add(parameter.untyped_storage())
        return parameter

    def follow(self, view: dict[nn.Module, nn.Module]) -> None:
        for module, replica in view.items():
            self._originals[replica] = module
            if isinstance(module, RankOneLayer):
                self._layers_of_children[module.child] = module
            elif isinstance(module, nn.Dropout):
                replica.training = False
            elif isinstance(module, _BATCH_NORMS) and module.training:
                vars(replica)["forward"] = torch.asinh  # The members are meant to share statistics.
            elif getattr(module, "batch_first", True) is False:
                vars(replica)["forward"] = functools.partial(self._note, module, replica.forward)

    def _note(self, module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        first = next(iter((*args, *kwargs.values())))
        if isinstance(first, Tensor) and first.dim() == 3:
            self.seen.lengths[module] = len(first)
        return forward(*args, **kwargs)

    def call(self, layer: RankOneLayer, forward: Forward, x: Tensor, member: Member) -> Tensor:
        if layer in self._layers_of_children.values():
            self.seen.called_directly.add(layer)
        with observed_by(None):
            y = forward(layer, x, member=member)
        if layer in self._originals and not x.is_nested:
            rows = x.detach().flatten(1)
            sample = rows[:, :: rows.shape[1] // _SAMPLE + 1].clone()
            self.seen.inputs.setdefault(self._originals[layer], []).append(sample)
            self.seen.selects_rows |= x.untyped_storage() in self._selected
            self.seen.has_16_bits |= y.element_size() == 2
        return y

    @never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_higher_order(operator):
            return operator(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # Only then do composite operators come this far.
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        self.communicates |= "c10d" in operator.namespace
        for tensor in tensors_in(args) if observed.by is self else ():
            if layer := self._layers_of_children.get(self._holders.get(tensor)):  # type: ignore[arg-type]
                self.seen.weights_used.add(layer)
        for tensor in written_by(operator, args, kwargs):
            if has_values(tensor) and tensor.untyped_storage() in self._memory:
                self._backups.append((tensor, tensor.clone()))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if (result := without_chance(operator, args, kwargs)) is not None:
                return result
            self._generators = self._generators or Generators(self._devices)
        result = operator(*args, **kwargs)
        if operator.__name__.startswith(("nll_loss_forward", "nll_loss2d_forward")):
            self.seen.labels = result[1].item()
        if self._selected or torch.Tag.dynamic_output_shape in operator.tags:
            self._follow_selection(operator, tensors_in(args), tensors_in(result))
        return result

    def _follow_selection(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A router may give each member equally many rows in one batch, and not in the next."""
        inputs, outputs = (
            [t for t in each if has_values(t) and t.dim()] for each in (inputs, outputs)
        )
        sizes = {self._selected.get(tensor.untyped_storage()) for tensor in inputs}
        if torch.Tag.dynamic_output_shape in operator.tags:
            is_by_position = operator is torch.ops.aten.index.Tensor
            if not is_by_position or any(tensor.dtype is torch.bool for tensor in inputs[1:]):
                sizes = {len(tensor) for tensor in outputs[:1]}
        for tensor in outputs:
            if size := next((size for size in tensor.shape if size in sizes), None):
                self._selected[tensor.untyped_storage()] = size

    def undo(self) -> None:
        for tensor, values in reversed(self._backups):
            if has_values(tensor):
                tensor.data.copy_(values)
        if self._generators is not None:
            self._generators.restore()


def _varied(parameter: Tensor, has_members: bool) -> Tensor:
    """Values of which none is near zero, and in which no two members are alike."""
    values = parameter.data
    if not (values.is_floating_point() and values.numel()):
        return values
    sample = values[:: len(values) // _SAMPLE + 1] if values.dim() else values
    if sample.abs().max() < _FAINT and values.abs().max() < _FAINT:
        noise, fan_in = _noise(values), 1 if has_members else math.prod(values.shape[1:])
        # The zeros of a matrix get either sign, or its rows would be nearly equal.
        signs = torch.where(values == 0, noise.sign() if values.dim() > 1 else 1, values.sign())
        values = signs * noise.abs() * (0.5 / fan_in**0.5)
    return values * (1 + 0.25 * _noise(values)) if has_members else values


def _noise(like: Tensor) -> Tensor:
    """Of either sign, and of a size from 0.5 to 1."""
    values = torch.rand(like.shape, generator=torch.Generator("cpu"), device="cpu") - 0.5
    return (values + 0.5 * values.sign()).to(like)
