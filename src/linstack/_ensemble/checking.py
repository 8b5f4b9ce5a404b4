"""Holds a vectorised call against the loop before any counts, for vmap has faults of its own."""

import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._objects.containers import Args, Kwargs, leaves_of, map_tensors, tensors_in
from .._torch.batching import Level
from .._torch.names import check_padding
from .mode import Trace, Vectorising
from .refusal import NotVectorisable
from .slots import Slot
from .together import Findings, TemplateCall, run_template

# A batched tensor answers these for itself, and not for each member's.
_OF_ONE_TENSOR = {
    *("__set__", "__delete__", "requires_grad_", "register_hook", "retain_grad", "backward"),
    *("grad", "grad_fn", "is_leaf", "__repr__", "__format__"),
}


def checked_trace(
    call: TemplateCall, findings: Findings, loop_output: object, has_16_bits: bool
) -> tuple[Trace, int]:
    """The trace and its length. It changes no tensor, and raises if the call is not the loop's."""
    leaves: dict[int, Tensor] = {}
    args, kwargs = map_tensors(_cut_off, (call.request.args, call.request.kwargs))
    call = call._replace(request=call.request._replace(args=args, kwargs=kwargs))

    def gather(slot: Slot) -> Tensor:
        if slot.number not in leaves:
            leaves[slot.number] = _cut_off(slot.gathered(call.positions))
        return (
            leaves[slot.number].clone() if slot.number in findings.written else leaves[slot.number]
        )

    steps: list[Hashable] = []
    # Faults are gross. Rounding can flip a ReLU, and must not count as one.
    generators, tolerance = call.generators(), 0.25 if has_16_bits else 0.02
    with warnings.catch_warnings(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
        warnings.simplefilter("ignore")  # The loop has given the model's own.
        warnings.filterwarnings("error", "There is a performance drop")
        output, _ = run_template(call, lambda level: _Learning(level, gather, steps, call))
        if [*map(type, leaves_of(output))] != [*map(type, leaves_of(loop_output))]:
            raise NotVectorisable("it returns objects that only the loop makes for each member")
        found = tensors_in(output)
        _compare("outputs", found, tensors_in(loop_output), None if findings.draws else tolerance)
        allowed = None if findings.draws and generators.have_moved() else tolerance
        # The loop's own gradients would run the user's hooks, so the template gives the last one's.
        with _Alone(gather) as alone:
            last = call.request.for_member(-1)(call.template.model)
        expected = map_tensors(alone.filled, tensors_in(last))
        if len(expected) == len(found):  # Other objects come as a list, with their tensors hidden.
            found = [y[-1] for y in found]
            _compare("outputs", found, expected, allowed)
            inputs = [t for t in (*leaves.values(), *tensors_in((args, kwargs))) if t.requires_grad]
            _compare("gradients", _gradients(found, inputs), _gradients(expected, inputs), allowed)
    trace: Trace = {}
    for step in reversed(steps):
        trace = {step: trace}
    return trace, len(steps)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _cut_off(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _gradients(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    outputs = [y for y in outputs if y.requires_grad]
    if not (outputs and inputs and torch.is_grad_enabled()):
        return []
    weights = [
        torch.arange(y.numel(), device=y.device).add(1).sin().view(y.shape).to(y) for y in outputs
    ]
    return list(torch.autograd.grad(outputs, inputs, weights, materialize_grads=True))


def _compare(what: str, found: list[Tensor], expected: list[Tensor], tolerance: Any) -> None:
    """Without a tolerance, as for random values, it compares only shapes, dtypes and devices."""
    kinds = [[(t.shape, t.dtype, t.device) for t in tensors] for tensors in (found, expected)]
    is_equal = kinds[0] == kinds[1]
    if is_equal and tolerance:
        # A gradient that should be zero, as that of a bias before a norm, is all rounding.
        floor = max(map(_size, expected), default=0) / 20 if what == "gradients" else 0
        for a, b in zip(found, expected, strict=True):
            if a.is_floating_point() or a.is_complex():
                is_equal &= torch.equal(a.isfinite(), b.isfinite())
                is_equal &= _size(a - b) <= tolerance * (_size(b) + floor) + 1e-6 * b.numel() ** 0.5
            else:
                is_equal &= torch.equal(a, b)
    if not is_equal:
        raise NotVectorisable(f"under torch.vmap its {what} differ from the loop's")


def _size(tensor: Tensor) -> float:
    return tensor.detach().abs().float().nan_to_num(0, 0, 0).norm().item()


class _Learning(Vectorising):
    """It writes the trace, and makes the checks that the trace spares later calls.

    It leaves out dropout, as `_Alone` does, so that the two can be compared.
    """

    def __init__(
        self, level: Level, gather: Any, steps: list[Hashable], call: TemplateCall
    ) -> None:
        super().__init__(level, gather, None)
        self._steps, self._generators = steps, call.generators
        self._trains = any(slot.sources[0].requires_grad for slot in call.template.slots)

    def _follow(self, step: Hashable) -> None:
        self._steps.append(step)

    def _call(self, function: Any, args: Args, kwargs: Kwargs) -> object:
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        if name in _OF_ONE_TENSOR:
            raise NotVectorisable(f"it uses {name.replace('__set__', 'an attribute')} of a tensor")
        if type(function) is types.FunctionType and not function.__globals__["__name__"].startswith(
            "torch"
        ):
            raise NotVectorisable(f"it calls {name}, which has taken the place of torch's function")
        if function is check_padding and not (self._trains and torch.is_grad_enabled()):
            raise NotVectorisable("nn.TransformerEncoder skips the padding when nothing trains")
        return args[0] if function is F.dropout else super()._call(function, args, kwargs)

    def _call_now(self, function: Any, args: Any, kwargs: Kwargs) -> object:
        generators = self._level.outside(self._generators)
        result = super()._call_now(function, args, kwargs)
        is_batched = any(map(self._level.holds, tensors_in(result)))
        if not is_batched and self._level.outside(generators.have_moved):
            raise NotVectorisable("under torch.vmap all members would get the same noise")
        return result


class _Alone(TorchFunctionMode):
    """Runs the template as the last member, on torch's own operators."""

    def __init__(self, gather: Callable[[Slot], Tensor]) -> None:
        super().__init__()
        self._gather, self._needs_gradients = gather, torch.is_grad_enabled()
        self._rows: dict[int, Tensor] = {}

    def filled(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Slot):
            return tensor
        if tensor.number not in self._rows:
            with torch.set_grad_enabled(self._needs_gradients):
                self._rows[tensor.number] = self._gather(tensor)[-1]
        return self._rows[tensor.number]

    def __torch_function__(
        self, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = map_tensors(self.filled, (args, kwargs or {}))
        return args[0] if function is F.dropout else function(*args, **kwargs or {})
