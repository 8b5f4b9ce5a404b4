"""Runs the members one after another. This is the definition of an `Ensemble`."""

from typing import Any

import torch
from torch import Tensor

from ..._torch.batching import version
from ..._torch.calls import is_watched
from ..._torch.modules import forget_cached_parametrizations
from ..picks import Pick
from .outputs import stacked_outputs
from .replica import Replica, keep_changes
from .request import Request
from .storage import PARAMETERS, State
from .survey import Survey


def run_in_turn(survey: Survey, request: Request, pick: Pick | None) -> object:
    tensors, own = survey.tensors(), survey.storage.own
    is_traced, mapped = is_watched(), request.mapped()
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    all_rows = {key: t.unbind() if is_traced else _Rows.apply(t) for key, t in distinct.items()}
    outputs: list[object] = []
    changes: dict[int, State] = {}
    for position, member in enumerate(range(len(own)) if pick is None else pick.members):
        rows = {key: own_rows[member] for key, own_rows in all_rows.items()}
        before = {} if is_traced else {key: _identity(row) for key, row in rows.items()}
        replica = Replica(survey, tensors, rows, survey.state_of(member))
        outputs.append(request.with_rows([t[position] for t in mapped])(replica.model))
        forget_cached_parametrizations()
        changes[member] = {}
        for key, tensor in tensors.items() if before else ():
            row = rows[id(tensor)]
            if _identity(row) == before[id(tensor)]:
                continue
            if key[1] == PARAMETERS:
                tensor.data[member] = row.detach()
            else:
                changes[member][key] = row
        changes[member] |= replica.changes()
    keep_changes(survey, tensors, changes)
    return stacked_outputs(outputs)


def _identity(row: Tensor) -> tuple[object, ...]:
    """This changes with what the stacked tensor does not see: `row.data = ...`, or a history."""
    return row.layout is torch.strided and row.data_ptr(), row.shape, row.grad_fn


class _Rows(torch.autograd.Function):
    """`unbind`, but a write to one member's row does not spoil what autograd saved of another's."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor) -> tuple[Tensor, ...]:
        # Reentrant checkpoints come here several times, and saved tensors are freed in the first.
        ctx.stacked, ctx.version = stacked, version(stacked)
        return tuple(row.data for row in stacked.unbind())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        if version(ctx.stacked) != ctx.version:
            raise RuntimeError(
                f"a tensor of an Ensemble, of shape {tuple(ctx.stacked.shape)}, has been modified "
                "by an inplace operation between the call and its backward pass"
            )
        return torch.stack(gradients)
