"""Runs all the members in one vectorised call. If that fails, it leaves no trace."""

import contextlib
import traceback

from torch import Tensor

from ..._arguments.checks import label
from ..._torch.batching import Level
from ..picks import Pick
from ..replicas import SETTINGS, inside
from ..state import generator_restorers
from .mode import Vectorising
from .outputs import holds_only_tensors, unbatched_outputs
from .replica import Replica, keep_changes
from .request import Request
from .storage import PARAMETERS, State
from .survey import Survey
from .watch import (
    DeepWatch,
    UndoableWatch,
    containers_among,
    draws_outside_torch,
    is_generator,
    state_in,
)
from .writes import NotVectorisable, Writes


class Attempt:
    """After `run`, call either `keep` or `undo`."""

    def __init__(self, survey: Survey, request: Request, pick: Pick | None) -> None:
        self._survey, self._request, self._pick = survey, request, pick
        self._tensors = survey.tensors()
        self._members = range(len(survey.storage.own)) if pick is None else pick.members
        self._picked: dict[int, Tensor] = {}
        for key, tensor in self._tensors.items():
            if pick is None:
                self._picked[id(tensor)] = tensor
            else:
                take = pick.rows if key[1] == PARAMETERS else pick.buffer_rows
                self._picked[id(tensor)] = take(tensor)
        self._mapped = request.mapped()
        self._level = Level(len(self._members))
        self._writes = Writes(self._level, [*self._picked.values(), *self._mapped])
        self._replica: Replica | None = None
        self._undo = contextlib.ExitStack()
        self.changes: dict[int, State] = {}
        self.suits_plain_vmap = False  # Whether torch's vmap would do the same without our mode.

    def run(self, is_first: bool) -> object:
        """The first call of a form also looks for random numbers that vmap does not see."""
        survey, request, undo = self._survey, self._request, self._undo
        values = *request.args, *request.kwargs.values()
        objects = [v for v in values if not (isinstance(v, Tensor) or type(v) in SETTINGS)]
        in_arguments = state_in(objects, ()) if objects else []
        arguments = UndoableWatch(containers_among(in_arguments))
        undo.callback(self._undo_writes, arguments)
        generators = [*survey.generators, *filter(is_generator, in_arguments)]
        if is_first:
            for restorer in generator_restorers(self._picked.values(), generators + survey.arrays):
                undo.callback(restorer)
            draws, arrays = draws_outside_torch(generators), DeepWatch(survey.arrays)
        output = self._call()
        if is_first and draws != draws_outside_torch(generators):
            raise NotVectorisable("it draws random numbers from another generator than torch's own")
        if survey.state.has_changed() or (is_first and arrays.has_changed()):
            raise NotVectorisable(
                "it changes a list or an object that it holds, or a shared module"
            )
        if arguments.has_changed():
            raise NotVectorisable("it changes one of its arguments")
        return output

    def _call(self) -> object:
        with self._level as level:
            rows = {key: level.batched(tensor) for key, tensor in self._picked.items()}
            self._replica = replica = Replica(self._survey, self._tensors, rows, self._survey.links)
            request = self._request.with_rows([level.batched(t) for t in self._mapped])
            with contextlib.closing(Vectorising(level, self._writes)) as mode:
                with mode:
                    output = request(replica.model)
                mode.finish()
            for key, value in replica.changes().items():
                if isinstance(value, Tensor):
                    values = level.stacked(value).unbind()
                elif any(map(level.holds, inside(value, self._survey.shared))):
                    raise NotVectorisable(f"it keeps tensors in {self._survey.label(key)}")
                else:
                    values = (value,) * level.members
                for member, own in zip(self._members, values, strict=True):
                    self.changes.setdefault(member, {})[key] = own
            self.suits_plain_vmap = (
                mode.suits_plain_vmap and not self.changes and holds_only_tensors(output)
            )
            return unbatched_outputs(level, output, self._survey.shared)

    def keep(self) -> None:
        self._undo.pop_all()
        if self._pick is not None and self._writes.before:
            for tensor in self._tensors.values():
                if (rows := self._picked[id(tensor)]) in self._writes.before:
                    self._pick.write_back(tensor, rows.clone())
        if self.changes:
            keep_changes(self._survey, self._tensors, self.changes)

    def undo(self) -> None:
        self._undo.close()

    def _undo_writes(self, arguments: UndoableWatch) -> None:
        self._writes.undo()
        self._survey.state.undo()
        arguments.undo()

    def reason(self, error: Exception) -> str:
        """Why the call could not be vectorised."""
        if isinstance(error, NotVectorisable):
            return str(error)
        replicas = self._replica.modules if self._replica else {}
        named = self._survey.stacked.named_modules()
        paths = {id(replicas.get(id(module), module)): (path, module) for path, module in named}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [paths.get(id(frame.f_locals.get("self"))) for frame in reversed(frames)]
        place = next((label(*owner) for owner in owners if owner), "the call")
        if ".item()" in str(error) or "data-dependent control flow" in str(error):
            return f"{place} branches on the values of a tensor, or reads them into Python"
        return f"torch.vmap cannot run {place} ({str(error).partition('. ')[0]:.200})"
