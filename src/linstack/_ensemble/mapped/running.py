"""Runs a call of an `Ensemble` vectorised if it can, and otherwise member by member."""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ..._core.journal import note
from ..._torch.batching import ends_a_recomputation, has_saved_tensors_hooks
from ..._torch.calls import is_traced
from ..._torch.names import NO_VMAP
from ..hooks import _KeepBuffers
from ..picks import Pick
from ..references import Cache
from .in_turn import run_in_turn
from .request import Request
from .storage import Storage
from .survey import Survey
from .together import Attempt

_MOST_FORMS = 256
_OWN_STATE = "each member keeps a state of its own"


class Runner(Cache):
    """Remembers how each form of call went. A copy or a pickle of an `Ensemble` starts anew."""

    def __init__(self) -> None:
        self._survey: Survey | None = None
        self._obstacles: dict[object, str | None] = {}
        self._told: set[str] = set()
        self.frozen_buffers: OrderedDict[int, _KeepBuffers] = OrderedDict()

    def __deepcopy__(self, memo: object) -> "Runner":
        return Runner()

    def survey(self, stacked: nn.Module, storage: Storage) -> Survey:
        survey = self._survey
        if survey is None or not survey.is_current(stacked):
            survey = self._survey = Survey(stacked, storage)
        return survey

    def run(self, survey: Survey, request: Request, pick: Pick | None) -> Any:
        for keep in self.frozen_buffers.values():
            keep.save()
        try:
            return self._run(survey, request, pick)
        finally:
            for keep in self.frozen_buffers.values():
                keep.restore()

    def _run(self, survey: Survey, request: Request, pick: Pick | None) -> Any:
        if is_traced() or torch.compiler.is_exporting():  # What they record cannot hold vmap.
            return run_in_turn(survey, request, pick)
        if (shortcut := survey.shortcut) is not None:
            y = shortcut.run(request, survey.tensors(), len(survey.storage.own), pick)
            if y is not None:
                return y
        form = survey.switches, request.form()
        is_first = form not in self._obstacles
        known = self._obstacles.get(form)
        standing = None if known else standing_obstacle(survey)
        obstacle = known or standing
        # A checkpoint around the call must not count what a failed attempt saves for backward.
        if obstacle is None and is_first and has_saved_tensors_hooks():
            obstacle = rehearse(survey, request, pick)[1]
        if obstacle is None:
            attempt = Attempt(survey, request, pick)
            try:
                output = attempt.run(is_first)
            except Exception as error:
                if ends_a_recomputation(error):
                    raise
                attempt.undo()
                obstacle = attempt.reason(error)
            else:
                attempt.keep()
                self._note(form, None)
                return output
        # If this raises too, the fault is the call's, and the model's own error tells it best.
        output = run_in_turn(survey, request, pick)
        if standing is None:  # A hook can be removed, and a state be reset.
            self._note(form, obstacle)
        self._tell(survey, obstacle)
        note(None, f"it runs member by member, because {obstacle}")
        return output

    def _note(self, form: object, obstacle: str | None) -> None:
        if len(self._obstacles) > _MOST_FORMS:
            self._obstacles.clear()
        self._obstacles[form] = obstacle

    def _tell(self, survey: Survey, obstacle: str) -> None:
        cause = obstacle.partition(": ")[0]  # Torch's message may follow, and vary for one cause.
        # A state of each member's own is mostly the result of a cause that has been told.
        if cause not in self._told and not (self._told and obstacle.startswith(_OWN_STATE)):
            self._told.add(cause)
            warnings.warn(
                f"the Ensemble of {type(survey.stacked).__name__} runs member by member, because "
                f"{obstacle}. The results are right, but no faster than a loop. For speed, do that "
                "part outside the Ensemble, or in plain operations on tensors, such as torch.where",
                stacklevel=2,
            )


def standing_obstacle(survey: Survey) -> str | None:
    """What keeps any call from being vectorised."""
    if NO_VMAP:
        return NO_VMAP
    if keys := survey.differing_state():
        return f"{_OWN_STATE} in {survey.label(keys[0])}"
    return survey.obstacle


def rehearse(survey: Survey, request: Request, pick: Pick | None) -> tuple[Attempt, str | None]:
    """A vectorised call that leaves no trace, and why it failed."""
    attempt = Attempt(survey, request, pick)
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            attempt.run(is_first=True)
    except Exception as error:
        return attempt, attempt.reason(error)
    finally:
        attempt.undo()
    return attempt, None
