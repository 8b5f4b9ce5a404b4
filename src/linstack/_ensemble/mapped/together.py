"""Runs all the members in one vectorised call. If that fails, it leaves no trace."""

import re
import traceback
from collections.abc import Callable

from torch import Tensor

from ..._arguments.checks import label
from ..._torch.batching import Level
from ..picks import Pick
from ..references import inside
from ..replicas import SETTINGS
from ..state import generator_restorers
from ..watch import (
    DeepWatch,
    DrawWatch,
    UndoableWatch,
    Watch,
    containers_among,
    containers_around,
    is_generator,
    state_in,
)
from .mode import Vectorising
from .outputs import holds_only_tensors, unbatched_outputs
from .replica import Replica, keep_changes
from .request import Request
from .shortcut import Shortcut, only_input
from .storage import PARAMETERS, State
from .survey import Survey
from .writes import NotVectorisable, Writes

_CHANGES_STATE = "it changes a list or an object that it holds, or a shared module"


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
        self._undoers: list[Callable[[], object]] = [self._writes.undo, survey.state.undo]
        self.changes: dict[int, State] = {}
        # Whether torch's vmap would do the same without our mode. Only a first call finds out.
        self.suits_plain_vmap = False

    def run(self, is_first: bool) -> object:
        """The first call of a form also looks for what would take too long to watch each time."""
        survey, request = self._survey, self._request
        values = *request.args, *request.kwargs.values()
        objects = [v for v in values if not (isinstance(v, Tensor) or type(v) in SETTINGS)]
        in_arguments = state_in(objects, ()) if objects else []
        watches: dict[Watch, str] = {survey.state: _CHANGES_STATE}
        if in_arguments:
            arguments = UndoableWatch(containers_among(in_arguments))
            watches[arguments] = "it changes one of its arguments"
            self._undoers.append(arguments.undo)
        if is_first:
            generators = [*survey.generators, *filter(is_generator, in_arguments)]
            self._undoers += generator_restorers(self._picked.values(), generators + survey.arrays)
            watches[DeepWatch(survey.arrays)] = _CHANGES_STATE
            watches[DrawWatch(generators)] = "it draws from another generator than torch's own"
            classes = map(type, survey.stacked.modules())
            around = UndoableWatch(containers_around([request.function], classes))
            self._undoers.append(around.undo)
        output = self._call(is_first)
        if is_first and any(map(self._level.holds, inside(around.additions(), survey.shared))):
            raise NotVectorisable("it keeps a tensor in a list or a dict outside the model")
        for watch, reason in watches.items():
            if watch.has_changed():
                raise NotVectorisable(reason)
        return output

    def _call(self, is_first: bool) -> object:
        survey, request = self._survey, self._request
        with self._level as level:
            rows = {key: level.batched(tensor) for key, tensor in self._picked.items()}
            self._replica = replica = Replica(survey, self._tensors, rows)
            if self._mapped:
                request = request.with_rows(list(map(level.batched, self._mapped)))
            mode = Vectorising(level, self._writes)
            output = mode.run(request, replica.model)
        for key, value in replica.changes().items():
            if isinstance(value, Tensor):
                values = level.stacked(value).unbind()
            elif any(map(level.holds, inside(value, survey.shared))):
                raise NotVectorisable(f"it keeps tensors in {survey.label(key)}")
            else:
                values = (value,) * level.members
            for member, own in zip(self._members, values, strict=True):
                self.changes.setdefault(member, {})[key] = own
        if is_first and mode.suits_plain_vmap and not self.changes:
            self.suits_plain_vmap = holds_only_tensors(output)
        is_one_chain = len(mode.chains) == 1 and not mode.made_other_calls
        if is_one_chain and survey.is_all_torchs and only_input(request) is not None:
            layers, tensors = mode.chains[0]
            keys = {id(self._picked[id(tensor)]): key for key, tensor in self._tensors.items()}
            if isinstance(output, Tensor) and all(t is None or id(t) in keys for t in tensors):
                classes = {type(module) for module in survey.stacked.modules()}
                survey.shortcut = Shortcut(layers, [keys.get(id(t)) for t in tensors], classes)
        return unbatched_outputs(level, output, survey.shared)

    def keep(self) -> None:
        if self._pick is not None and self._writes.before:
            for tensor in self._tensors.values():
                if (rows := self._picked[id(tensor)]) in self._writes.before:
                    self._pick.write_back(tensor, rows.clone())
        if self.changes:
            keep_changes(self._survey, self._tensors, self.changes)

    def undo(self) -> None:
        for undo in self._undoers:
            undo()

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
        first_sentence = re.split(r"\.?\n|\. ", str(error), maxsplit=1)[0]
        return f"torch.vmap cannot run {place}: {first_sentence:.200}"
