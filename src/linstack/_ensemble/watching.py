"""Runs the loop while it watches, and finds out whether calls like this may be vectorised."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._objects.generators import is_capturing
from .._op.context import unnoted
from .._torch.checkpoints import HeldBack
from .._torch.dispatch import any_dispatch_mode, one_mode_at_a_time
from .checking import checked_trace
from .effects import Effects, watch_on_arguments
from .outputs import as_returned, looped, stacked_outputs
from .recording import SEEDS, Backups, Recording
from .refusal import NotVectorisable, OutOfMemory, errors_as_refusals
from .shortcut import may_be_one_chain
from .together import Findings, TemplateCall


class Watched(NamedTuple):
    """With findings, the loop has been undone. Without them, it stands as the call."""

    findings: Findings | None
    output: Any = None
    reason: str = ""
    lasts: bool = True  # A call may change something only once, as when it fills a cache.


def can_watch() -> bool:
    """A mode, such as one that counts operations, would take the checks for the model's work."""
    return not (any_dispatch_mode() or is_capturing())


def watch_the_loop(call: TemplateCall, weighs_cost: bool) -> Watched:
    if call.template.obstacle:
        return Watched(None, looped(call.members(), call.request), call.template.obstacle)
    with one_mode_at_a_time, unnoted(), call.template.keeping_frozen_buffers(), HeldBack() as saved:
        watched = _Watching(call, weighs_cost).run()
    if watched.findings is None:  # A checkpoint must count what the loop saved only if that stands.
        saved.hand_over()
    return watched


class _Watching:
    def __init__(self, call: TemplateCall, weighs_cost: bool) -> None:
        self._call, self._weighs_cost = call, weighs_cost
        self._positions, self._generators = call.all_positions(), call.generators()
        self._effects = Effects(call.template, call.request)
        self._backups: Backups = {}
        self._reason: str | None = None
        self._lasts = True

    def run(self) -> Watched:
        output = stacked_outputs([self._run_member(turn) for turn in range(len(self._positions))])
        if self._reason is None:
            try:
                return Watched(self._undo_if_fit(output))
            except NotVectorisable as refusal:
                self._reason, self._lasts = str(refusal), not isinstance(refusal, OutOfMemory)
                self._call.template.check_own_model()
        return Watched(None, output, self._reason, self._lasts)

    def _run_member(self, turn: int) -> object:
        """Once there is a reason against vectorising, the other members run unwatched."""
        template, _, request = self._call
        own, member = request.for_member(turn), template.members[self._positions[turn]]
        if self._reason:
            return as_returned(own(member))
        recording = Recording(self._call, self._positions[turn], self._backups)
        with _without_autocast_cache(), recording:
            output = own(member)
        recording.finish()
        if turn == 0:
            self._first = recording
            recording.work.counts["held value"] = len(template.watches[0])
            recording.work.counts["question"] = len(watch_on_arguments(request) or ())
        if turn in (0, len(self._positions) - 1):
            self._reason = self._effect()
        self._lasts = self._reason is None and recording.obstacle != SEEDS
        self._reason = self._reason or recording.obstacle or self._objection(recording, turn)
        return as_returned(output)

    def _effect(self) -> str | None:
        if self._call.template.has_changed(self._call.positions):
            return "it changes its own attributes, or those of a shared module"
        return self._effects.found()

    def _objection(self, recording: Recording, turn: int) -> str | None:
        if recording.steps != self._first.steps:
            self._lasts = False  # The first may have filled a cache for the others.
            return f"members 0 and {turn} make different calls"
        if recording.written and len(set(self._positions)) < len(self._positions):
            return "a member comes twice, and writes to its buffers"
        return None if turn else self._cost_objection()

    def _cost_objection(self) -> str | None:
        """A call that draws goes the same way with and without gradients, to get the same noise."""
        has_gradients = torch.is_grad_enabled() or self._first.draws
        has_a_shortcut = may_be_one_chain(self._call.template, self._call.request)
        return (
            self._first.work.objection(has_gradients, has_a_shortcut) if self._weighs_cost else None
        )

    def _undo_if_fit(self, output: object) -> Findings:
        """If it raises, the buffers and the generators are as the loop has left them."""
        first, call = self._first, self._call
        sets = frozenset(self._positions), frozenset(first.written)
        findings = Findings({}, *sets, first.draws, self._effects.may_draw_later())
        with contextlib.ExitStack() as redo, errors_as_refusals():
            if findings.draws:
                redo.callback(call.generators().restore)
            for tensor, before in self._backups.values():
                redo.callback(tensor.data.copy_, tensor.detach().clone())
                tensor.data.copy_(before)
            findings.trace, calls = checked_trace(call, findings, output, first.has_16_bits)
            first.work.counts["question"] += max(calls - len(first.steps), 0)
            if reason := self._cost_objection():
                raise NotVectorisable(reason)
            redo.pop_all()
        if findings.draws:
            self._generators.restore()
        return findings


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """With it, only the first member would cast a shared weight."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
