"""Checks the first call of each form that a `BatchEnsemble` gets, and tells the user the result."""

import warnings
from typing import Protocol

import torch
from torch import Tensor, nn

from .._torch import operators
from .._torch.tracing import eagerly
from . import shards
from .containers import tensors_in
from .wrapper_checks import Finding, could_not_check, findings
from .wrapper_passes import Call

Form = tuple[object, ...]


class _Wrapper(Protocol):
    core_model: nn.Module
    num_estimators: int
    repeat_training_inputs: bool
    training: bool
    _checked: set[Form]


def run_checked(wrapper: _Wrapper, call: Call) -> object:
    """The output of the wrapper's model."""
    model = wrapper.core_model
    form = _form(wrapper, model, call)
    if not _is_due(wrapper, form, call):
        return model(*call.args, **call.kwargs)
    # Lazy and sharded modules set themselves up in a call, which the check could not undo.
    tensors = [*model.parameters(), *model.buffers()]
    runs_first = any(map(nn.parameter.is_lazy, tensors)) or shards.has_sharding_module(model)
    output = model(*call.args, **call.kwargs) if runs_first else None
    found = _findings(wrapper, call)
    if refusal := _refusal(found):
        raise ValueError(refusal)
    if not runs_first:
        output = model(*call.args, **call.kwargs)
    _accept(wrapper, form, found)  # only now, so that a model that cannot run shows its own error
    return output


def check_in_a_trace(wrapper: _Wrapper, call: Call | None) -> str | None:
    """The check while `torch.compile` traces a call. It returns the message of any error."""
    if call is None:
        if not wrapper._checked:
            cause = "the compiled code builds objects for its arguments"
            finding = could_not_check(wrapper.core_model, cause, "Call it once before compiling")
            _accept(wrapper, (), [finding])
        return None
    form = _form(wrapper, wrapper.core_model, call)
    if not _is_due(wrapper, form, call):
        return None
    found = _findings(wrapper, call)
    if not _refusal(found):
        _accept(wrapper, form, found)
    return _refusal(found)


def _form(wrapper: _Wrapper, model: nn.Module, call: Call) -> Form:
    """What may send a call another way through the model, or show what another call hid."""
    batch = set(map(id, call.batch))

    def kind(value: object) -> object:
        if isinstance(value, bool):
            return value
        if isinstance(value, Tensor):
            return value.dim(), id(value) in batch
        kinds = {(tensor.dim(), id(tensor) in batch) for tensor in tensors_in(value)}
        return tuple(sorted(kinds)) or type(value).__name__

    members = wrapper.num_estimators
    share, rest = divmod(call.rows, members)
    modes = wrapper.training, model.training, wrapper.repeat_training_inputs
    named = tuple((name, kind(call.kwargs[name])) for name in sorted(call.kwargs))
    size = None if _is_distributed() else (min(share, 2), rest > 0)
    return members, modes, size, named, *map(kind, call.args)


def _is_distributed() -> bool:
    """Then the processes may communicate in each pass, so all must make equally many.

    Their batches may differ in size, which must therefore play no part in the check.
    """
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_due(wrapper: _Wrapper, form: Form, call: Call) -> bool:
    """A call without values, or one that a CUDA graph records, leaves the check to a later one."""
    if form in wrapper._checked or wrapper.num_estimators == 1:
        return False
    if any(tensor.is_meta or not len(tensor) for tensor in call.batch):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _findings(wrapper: _Wrapper, call: Call) -> list[Finding]:
    if shards.swaps_its_memory(wrapper.core_model):
        cause = "its sharding exchanges the memory of its parameters during a call"
        return [could_not_check(wrapper.core_model, cause, "Call it once before sharding it")]
    call = call.padded(wrapper.num_estimators) if _is_distributed() else call
    return eagerly(lambda: findings(wrapper.core_model, wrapper.num_estimators, call))


def _refusal(found: list[Finding]) -> str | None:
    return next((finding.message for finding in found if finding.is_certain), None)


def _accept(wrapper: _Wrapper, form: Form, found: list[Finding]) -> None:
    for finding in found:
        warnings.warn(finding.message, stacklevel=6)  # past `forward` and torch's own call
    wrapper._checked.add(form)


def _raise(tensor: Tensor, message: str) -> Tensor:
    raise ValueError(message)


# Dynamo would turn a `raise` in traced code into an error of its own, so an operator raises.
refuse = operators.opaque(
    "refuse", "(Tensor x, str message) -> Tensor", _raise, lambda x, message: torch.empty_like(x)
)
