"""Chooses the way of each call of an `Ensemble`. Whatever is in doubt takes the loop."""

import collections
import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from .._objects.generators import Generators
from .._objects.references import Cache
from .._op.context import forced, journal, note
from .._torch import checkpoints
from .._torch.calls import is_transformed
from .._torch.hooks import any_global_hook
from .._torch.modules import caches_parametrizations
from .._torch.names import NO_VMAP
from .._torch.notices import say_once
from .pace import Pace
from .refusal import NotVectorisable
from .request import Request
from .template import Template
from .together import Findings, TemplateCall, vectorised
from .watching import can_watch, watch_the_loop

_MOST_TEMPLATES = 4  # A program goes back and forth between a few modes.
_MOST_SIGNATURES = 256


class Loop(NamedTuple):
    """In place of an output: the caller is to run the loop, which `torch.compile` may trace."""

    reason: str


class _Way(NamedTuple):
    """How a call was vectorised."""

    findings: Findings
    template: Template
    positions: list[int] | None


class Runner(Cache):
    """Remembers how calls of each signature went. A copy or a pickle starts anew."""

    def __init__(self) -> None:
        self._templates: list[Template] = []  # The last one used comes first.
        self._paces: dict[Hashable, Pace] = collections.defaultdict(Pace)
        self._ways: dict[Hashable, _Way | None] = {}

    def run(self, members: list[nn.Module], pool: list[nn.Module] | None, request: Request) -> Any:
        """The output, or a `Loop`. For a view, `pool` has all the members of its ensemble."""
        if NO_VMAP:
            say_once(f"every Ensemble runs member by member, because {NO_VMAP}")
        if NO_VMAP or is_transformed():
            return Loop(NO_VMAP or "a tracer or a transform follows the call")
        signature = len(members), members[0].training, request.signature()
        if not checkpoints.may_be_recomputed():
            return self._choose(members, pool, request, signature)[0]
        # A checkpoint repeats the call with the generators as they were. It must go the same way,
        # whatever has been learned or changed since.
        key = signature, *map(id, members), Generators(request.devices()).fingerprint()
        if key in self._ways:
            if (way := self._ways[key]) is None:
                return Loop("a checkpoint may yet repeat a call that did")
            if checkpoints.is_in_backward():
                return _repeated(way, request)
        output, self._ways[key] = self._choose(members, pool, request, signature)
        if len(self._ways) > _MOST_SIGNATURES:
            self._ways.pop(next(iter(self._ways)), None)
        return output

    def _choose(
        self,
        members: list[nn.Module],
        pool: list[nn.Module] | None,
        request: Request,
        signature: Any,
    ) -> tuple[Any, _Way | None]:
        signature, is_forced = (signature, request.gradients()), forced.name != "auto"
        pace = self._paces[signature]
        if pace.skips_this_call() and not is_forced and journal.notes is None:
            return Loop(pace.reason), None
        if any_global_hook() or caches_parametrizations():
            return Loop("a global hook or parametrize.cached is on"), None
        call = self._look_up(members, request)
        known = call and call.template.verdicts.get(signature)
        is_for_other_members = call and isinstance(known, Findings) and not known.covers(call)
        if call and isinstance(known, Findings) and not is_for_other_members:
            with contextlib.suppress(NotVectorisable):
                output = vectorised(known, call)
                pace.note_gain()
                return output, _Way(known, *call[:2])
        if not can_watch():
            return Loop("a mode follows the call, and would see the watching"), None
        if isinstance(known, str) or not (is_forced or pace.may_watch()):
            pace.rest()
            return Loop(known if isinstance(known, str) else pace.reason), None
        if call is None or call.template.is_spoiled:
            call = self._start(members, pool, request)
        if len(self._paces) > _MOST_SIGNATURES:
            self._paces.clear()
            self._templates = []
        pace.note_watch(is_repeated=not is_for_other_members)
        return _learn(call, signature, pace, weighs_cost=not is_forced)

    def _look_up(self, members: list[nn.Module], request: Request) -> TemplateCall | None:
        """The call on a template that still holds for these members."""
        templates = self._templates
        for template in templates:
            try:
                positions = template.positions_of(members)
            except KeyError:
                continue
            if not ((positions and template.obstacle) or template.has_changed(positions)):
                if template is not templates[0]:
                    self._templates = [template, *(t for t in templates if t is not template)]
                return TemplateCall(template, positions, request)
        return None

    def _start(
        self, members: list[nn.Module], pool: list[nn.Module] | None, request: Request
    ) -> TemplateCall:
        template = Template(pool if pool and {*members} <= {*pool} else members)
        if template.obstacle and template.members != members:  # It may lie in other members.
            template = Template(members)
        # The others would keep tensors alive that the members have let go.
        kept = [old for old in self._templates if old.has_the_tensors_of(template)]
        self._templates = [template, *kept[: _MOST_TEMPLATES - 1]]
        return TemplateCall(template, template.positions_of(members), request)


def _learn(
    call: TemplateCall, signature: Hashable, pace: Pace, weighs_cost: bool
) -> tuple[Any, _Way | None]:
    verdicts = call.template.verdicts
    findings, output, reason, lasts = watch_the_loop(call, weighs_cost)
    if findings is None:
        if lasts and signature not in verdicts:
            verdicts[signature] = reason
        else:
            pace.note_failure(reason)
        note_loop(reason)
        return output, None
    if signature in verdicts:
        findings = findings.joined(verdicts[signature])
    verdicts[signature] = findings
    try:
        return vectorised(findings, call), _Way(findings, *call[:2])
    except NotVectorisable as refusal:
        return Loop(str(refusal)), None


def note_loop(reason: str) -> None:
    """Call this after the loop, whose layers may make notes of their own."""
    if journal.notes is not None:
        note(None, f"it runs member by member, because {reason}")


def _repeated(way: _Way, request: Request) -> Any:
    """The first pass of a reentrant checkpoint had no gradients, and may have made other calls."""
    call = TemplateCall(way.template, way.positions, request)
    try:
        return vectorised(way.findings, call, follows_trace=False)
    except NotVectorisable as refusal:
        if way.findings.draws:
            raise RuntimeError(
                f"a checkpoint cannot repeat the random numbers of an Ensemble, because {refusal}: "
                "pass use_reentrant=False, or checkpoint each member"
            ) from refusal
        return Loop(str(refusal))
