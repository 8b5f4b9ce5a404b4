"""Runs all the members in one vectorised call. If that fails, it leaves no trace."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._objects.generators import Generators
from .._op.context import note
from .._torch.batching import Level
from .._torch.checkpoints import HeldBack
from .effects import global_generators, watch_on_arguments
from .mode import Trace, Vectorising, merge_traces
from .outputs import unbatched_outputs
from .refusal import NotVectorisable, errors_as_refusals
from .request import Request
from .shortcut import Shortcut
from .slots import Slot
from .template import Template


class TemplateCall(NamedTuple):
    template: Template
    positions: list[int] | None  # Those of the members that it is for, or None for all.
    request: Request

    def all_positions(self) -> list[int]:
        return self.positions or list(range(len(self.template.members)))

    def members(self) -> list[nn.Module]:
        return [self.template.members[position] for position in self.all_positions()]

    def generators(self) -> Generators:
        return Generators(self.template.devices | self.request.devices())


@dataclasses.dataclass
class Findings:
    """What watching has shown of the calls with one signature."""

    trace: Trace  # The ways through the model that were checked.
    positions: frozenset[int]  # The members that were watched.
    written: frozenset[int]  # The numbers of the slots that it writes to.
    draws: bool
    may_draw_elsewhere: bool  # From Python's or NumPy's generator, which each call then checks.
    shortcut: Shortcut | None = None

    def covers(self, call: TemplateCall) -> bool:
        if call.positions is None:
            return len(self.positions) == len(call.template.members)
        is_distinct = not self.written or len(set(call.positions)) == len(call.positions)
        return is_distinct and self.positions.issuperset(call.positions)

    def joined(self, other: "Findings") -> "Findings":
        return Findings(
            merge_traces(self.trace, other.trace),
            self.positions | other.positions,
            self.written | other.written,
            self.draws or other.draws,
            self.may_draw_elsewhere,
        )


def vectorised(findings: Findings, call: TemplateCall, follows_trace: bool = True) -> Any:
    with call.template.keeping_frozen_buffers(), HeldBack() as saved:
        output = _all_or_nothing(findings, call, findings.trace if follows_trace else None)
    saved.hand_over()
    note("vmap", "its members were seen to make the same calls, so they run as one")
    return output


def _all_or_nothing(findings: Findings, call: TemplateCall, trace: Trace | None) -> Any:
    """It writes to copies of the members' buffers, and to the buffers once it has succeeded."""
    copies: list[tuple[Slot, Tensor]] = []

    def gather(slot: Slot) -> Tensor:
        values = slot.gathered(call.positions)
        if slot.number in findings.written:
            copies.append((slot, values := values.clone() if slot.is_stacked else values))
        return values

    generators = call.generators() if findings.draws else None
    elsewhere = findings.may_draw_elsewhere and global_generators()
    arguments = watch_on_arguments(call.request)
    try:
        with errors_as_refusals():
            members, request = len(call.positions or call.template.members), call.request
            output = findings.shortcut and findings.shortcut.run(request.args[0], members, gather)
            if output is None:
                output, mode = run_template(call, lambda level: Vectorising(level, gather, trace))
                findings.shortcut = Shortcut.of(call.template, request, mode)
        if call.template.check_own_model() or (arguments is not None and arguments.has_changed()):
            raise NotVectorisable("it changes its own attributes or an argument")
        if elsewhere and elsewhere != global_generators():
            raise NotVectorisable("it draws from another generator than torch's own")
    except BaseException:
        call.template.check_own_model()
        if generators is not None:
            generators.restore()
        if arguments is not None:
            arguments.undo()
        raise
    for slot, values in copies:
        slot.write_back(call.positions, values)
    return output


def run_template(
    call: TemplateCall, make_mode: Callable[[Level], Vectorising]
) -> tuple[Any, Vectorising]:
    template, positions, request = call
    with Level(len(positions or template.members)) as level:
        if mapped := request.mapped():
            request = request.with_rows(list(map(level.batched, mapped)))
        mode = make_mode(level)
        output = mode.run(request, template.model)
    return unbatched_outputs(level, output, mode.stacked, template.shared), mode
