"""The tensors of a stacked ensemble's members. Each is looked up anew in the stacked model.

So a member follows whatever moves, loads, shards or exchanges the stacked tensors.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._layers.members import Retired
from ..._objects.references import Cache
from ..._torch.batching import version
from ..._torch.calls import is_jit_traced, is_transformed
from ..._torch.modules import count_as_a_parameter

NOTHING_NEW = (
    "the members of a stacked Ensemble cannot follow {!r}, which has changed on `stacked` and "
    "holds tensors: change the models of unstack(ensemble), and make a new Ensemble of them"
)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "a member of a stacked Ensemble has only rows of its tensors, so it cannot add, remove, "
        "resize, cast, freeze or hook one: do that on `stacked`, or leave out stacked=True"
    )


class _Part(Tensor):
    """A copy or a pickle of it is a plain tensor, without the memory around it."""

    __torch_function__ = vars(nn.Parameter)["__torch_function__"]  # Its results are plain tensors.

    def _plain(self) -> Tensor:
        values = Tensor.detach(self).clone()
        return (
            nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        )

    def detach(self) -> Tensor:
        part = Tensor.detach(self)
        part.__class__ = _Part
        return part

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


class MemberRow(_Part):
    """It acts as the member's own tensor would, or raises."""

    whole: Tensor
    member: int

    @classmethod
    def of(cls, whole: Tensor, member: int, row: Any) -> "MemberRow":
        row.__class__ = cls  # `as_subclass` would make it a view, to which autograd allows less.
        row.whole, row.member = whole, member
        count_as_a_parameter(row, like=whole)
        return row

    def _set_data(self, values: Tensor) -> None:
        _check_fits(self, values)
        self.data.copy_(values.detach())

    def _get_grad(self) -> Tensor | None:
        return None if self.whole.grad is None else self.whole.grad[self.member]

    def _set_grad(self, values: Tensor | None) -> None:
        if values is not None and self.whole.grad is None:
            self.whole.grad = torch.zeros_like(self.whole)
        if self.whole.grad is not None:
            self.whole.grad.data[self.member] = 0 if values is None else values

    data = property(Tensor.data.__get__, _set_data)  # type: ignore[attr-defined]
    grad = property(_get_grad, _set_grad)
    requires_grad = property(Tensor.requires_grad.__get__, _refuse)  # type: ignore[attr-defined]
    requires_grad_ = register_hook = register_post_accumulate_grad_hook = _refuse


def _check_fits(row: Tensor, values: object) -> None:
    facts = row.shape, row.dtype, row.device
    if not isinstance(values, Tensor) or (values.shape, values.dtype, values.device) != facts:
        _refuse()


class Moved(Retired):
    message = (
        "this parameter has moved into a stacked Ensemble: make the optimizer afterwards, from "
        "the ensemble's parameters, or leave out stacked=True"
    )


class _Unbind(torch.autograd.Function):
    """`unbind`, but a write to one member's row does not spoil what autograd saved of another's."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> tuple[Tensor, ...]:
        # Many backward passes may come here, and saved tensors would be freed in the first.
        ctx.whole, ctx.version = whole, version(whole)
        return tuple(
            MemberRow.of(whole, member, row.data) for member, row in enumerate(whole.unbind())
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        if version(ctx.whole) != ctx.version:
            raise RuntimeError(
                f"a tensor of an Ensemble, of shape {tuple(ctx.whole.shape)}, has been modified "
                "by an inplace operation between the call and its backward pass"
            )
        return torch.stack(gradients)


class Splitter:
    """Splits one stacked tensor. All its rows share a node of autograd, which stacks them again."""

    def __init__(self) -> None:
        self._last: tuple[Tensor | None, object, dict[int, Tensor]] = None, None, {}

    def row(self, whole: Tensor, member: int) -> Tensor:
        if is_dynamo_compiling() or is_jit_traced():
            return whole[member]
        last, facts, rows = self._last
        if whole is not last or facts != _facts_of(whole):
            if is_transformed() or type(whole) not in (Tensor, nn.Parameter):
                return whole[member]
            with torch.inference_mode(False), torch.enable_grad():  # They outlive these modes.
                rows = dict(enumerate(_Unbind.apply(whole))) if whole.requires_grad else {}
            self._last = whole, _facts_of(whole), rows
        if member not in rows:
            with torch.inference_mode(whole.is_inference()):
                rows[member] = MemberRow.of(whole, member, whole.data[member].data)
        return rows[member]


def _facts_of(whole: Tensor) -> object:
    return whole.data_ptr(), version(whole), whole.requires_grad


class RowTable(Cache, MutableMapping[str, Any]):
    """A member's parameters or buffers. `source` is that table of the stacked model.

    `rows` has None for a tensor that the members share.
    """

    def __init__(
        self, source: dict[str, Any], rows: dict[str, Splitter | None], member: int
    ) -> None:
        self.source, self._rows, self._member = source, rows, member

    def __getitem__(self, name: str) -> Any:
        if (whole := self.source[name]) is None:
            return None
        if name not in self._rows:
            raise ValueError(NOTHING_NEW.format(name))
        rows = self._rows[name]
        return whole if rows is None else rows.row(whole, self._member)

    def __setitem__(self, name: str, values: Any) -> None:
        row = self.get(name)
        if name in self and values is row:
            return
        if row is None or self._rows[name] is None or isinstance(row, nn.Parameter):
            _refuse()
        _check_fits(row, values)
        # Autograd may have saved the old values, so they are not overwritten.
        self.source[name] = self.source[name].select_scatter(values, 0, self._member)

    __delitem__ = _refuse

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def __iter__(self) -> Iterator[str]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a member is a plain model."""
        return dict, (), None, None, iter(self.items())
