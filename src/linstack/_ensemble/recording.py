"""Records the operators that one member runs, and what they read, write and draw."""

import itertools
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from .._objects.attributes import SETTINGS
from .._objects.containers import Args, Kwargs, tensors_in
from .._torch.calls import never_compiled
from .._torch.dispatch import DispatchMode, is_higher_order, written_by
from .cost import Work
from .slots import Slot
from .together import TemplateCall

# Each tensor that the loop has written to, with its values before that, by its id.
Backups: TypeAlias = dict[int, tuple[Tensor, Tensor]]
SEEDS = "it seeds torch's generator, or another thread draws from it"
_FROM_PYTHON = torch.ops.aten.lift_fresh.default  # It takes a tensor made of Python's values.
# A layer asks this as it plans, which it does for the first member only.
_ABOUT_DTYPES = torch.ops.aten.promote_types.default


class Recording(DispatchMode):
    """The members' `steps` can be compared, because they name a tensor by the origin of its memory.

    A view is no step: it shows in the shape, strides and offset of what a later step reads.
    """

    def __init__(
        self,
        call: TemplateCall,
        position: int,
        backups: Backups,
    ) -> None:
        super().__init__()
        self.steps: list[object] = []
        self.written: set[int] = set()
        self._targets: list[Tensor] = []
        self.draws, self.work = False, Work(len(call.all_positions()))
        self.has_16_bits = False
        self.obstacle: str | None = None
        self._position, self._backups = position, backups
        self._generators, self._last_draw = call.generators, call.generators()
        self._mapped = {t.untyped_storage() for t in call.request.mapped() if _is_dense(t)}
        self._made: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._slots: dict[UntypedStorage, list[Slot]] = {}
        for slot in call.template.slots:
            if _is_dense(source := slot.source(position)):
                self._slots.setdefault(source.untyped_storage(), []).append(slot)

    @never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        if is_higher_order(operator):
            self.obstacle = f"it uses {operator}"
        if not (self.obstacle or all(map(_is_dense, inputs))):
            self.obstacle = "it uses a sparse or nested tensor, or a subclass"
        if (
            self.obstacle
            or operator is _ABOUT_DTYPES
            or (operator.is_view and operator is not _FROM_PYTHON)
        ):
            return operator(*args, **kwargs)
        if operator is _FROM_PYTHON:
            self.steps.append(repr(inputs[0].tolist()))
            self._made[inputs[0].untyped_storage()] = len(self.steps)
        self.steps.append((operator, self._named(args), *kwargs, self._named([*kwargs.values()])))
        for tensor in written_by(operator, args, kwargs):
            self._before_a_write(tensor)
        may_draw = torch.Tag.nondeterministic_seeded in operator.tags
        if may_draw:
            self._check_generators()
        result = operator(*args, **kwargs)
        if may_draw and self._last_draw.have_moved():
            self.draws, self._last_draw = True, self._generators()
        self.has_16_bits |= any(t.dtype in (torch.bfloat16, torch.float16) for t in inputs)
        given = [tensor.untyped_storage() for tensor in inputs]
        new = [t for t in tensors_in(result) if _is_dense(t) and t.untyped_storage() not in given]
        self._made.update({tensor.untyped_storage(): len(self.steps) for tensor in new})
        slots = itertools.chain.from_iterable(self._slots.get(memory, ()) for memory in given)
        self.work.add(operator, new or tensors_in(result), slots)
        return result

    def finish(self) -> None:
        self._check_generators()
        if any(tensor.requires_grad for tensor in self._targets):
            self.obstacle = "it keeps a gradient's history in a buffer"

    def _check_generators(self) -> None:
        if self._last_draw.have_moved():
            self.obstacle = SEEDS

    def _named(self, value: Any) -> object:
        if isinstance(value, (list, tuple)):
            return list(map(self._named, value))
        if isinstance(value, torch.Generator):
            self.obstacle = "it draws from another generator than torch's own"
        if not isinstance(value, Tensor):
            return repr(value) if type(value) in SETTINGS else id(value)
        memory = value.untyped_storage()
        layout = value.shape, value.stride(), value.dtype
        if memory in self._slots:
            return "slot", self._slots[memory][0].number, layout
        # Each member has another row of what `map` spreads over them.
        return (
            self._made.get(memory, memory),
            layout,
            memory in self._mapped or value.storage_offset(),
        )

    def _before_a_write(self, tensor: Tensor) -> None:
        memory = tensor.untyped_storage()
        if memory in self._made:
            return
        slot, *others = self._slots.get(memory, [None])
        if slot is None or others or len(set(map(id, slot.sources))) < len(slot.sources):
            self.obstacle = "it writes to an input or a shared tensor, as each member must in turn"
        elif (source := slot.source(self._position)).requires_grad:
            self.obstacle = f"it writes to {slot.label}"
        elif slot.number not in self.written:
            self.written.add(slot.number)
            self._targets.append(source)
            self.work.copies(slot, times=2 + slot.is_stacked)
            if id(source) not in self._backups:
                self._backups[id(source)] = source, source.clone()


def _is_dense(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_nested
