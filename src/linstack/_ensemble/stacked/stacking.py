"""The stacked form of an `Ensemble`: one model holds all the values, and the members their rows."""

import collections
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..._arguments.checks import label
from ..._layers.members import like
from ..._members.shards import check_not_sharded
from ..._objects.attributes import SETTINGS, objects_of
from ..._objects.copies import copy_with
from ..._objects.watch import Watch, containers_among, state_in
from ..._torch.hooks import has_gradient_hooks, hook_tables
from ..._torch.modules import (
    BOOKKEEPING,
    children_table,
    is_compiled,
    replace_tensor_tables,
    tables,
)
from ..._torch.tracing import while_compiling
from .rows import NOTHING_NEW, MemberRow, Moved, RowTable, Splitter

# A module's path in a model, and the name of one of its parameters or buffers.
Place = tuple[str, str]


def shared_by(models: Sequence[nn.Module]) -> dict[int, Any]:
    """The modules, tensors and attributes that several of the models hold, by id."""
    counts: collections.Counter[int] = collections.Counter()
    found: dict[int, Any] = {}
    for model in models:
        parts = [*model.modules(), *model.parameters(), *model.buffers()]
        parts += [v for m in model.modules() for n, v in vars(m).items() if n not in BOOKKEEPING]
        found |= (own := {id(part): part for part in parts if type(part) not in SETTINGS})
        counts.update(own.keys())
    return {key: part for key, part in found.items() if counts[key] > 1}


def stacked_model(models: Sequence[nn.Module]) -> tuple[nn.Module, set[Place]]:
    """A copy of the first with the stacked tensors, and their places. It changes no model."""
    each = [_tensors_of(model, position) for position, model in enumerate(models)]
    outlines = list(map(_outline, each))
    for position, outline in enumerate(outlines):
        for place in {**outlines[0], **outline}:
            expected, found = outlines[0].get(place, "absent"), outline.get(place, "absent")
            if found != expected:
                _refuse(f"{_key(place)} is {expected} in model 0 and {found} in model {position}")
    replacements, places = shared_by(models), set()
    spans: dict[tuple[int, int], _Span] = {}
    for place, first in each[0].items():
        tensors = [own[place] for own in each]
        if len(models) > 1 and all(tensor is first for tensor in tensors):
            continue
        for position, tensor in enumerate(tensors):
            what = f"{_key(place)} of model {position}"
            if tensor.layout is not torch.strided or has_gradient_hooks(tensor):
                _refuse(f"{what} is sparse, or has a hook")
            spans[position, id(tensor)] = _span(tensor, what)
        replacements[id(first)] = like(first, torch.stack([t.detach() for t in tensors]))
        places.add(place)
    for one, next_one in itertools.pairwise(sorted(spans.values())):
        if one.device == next_one.device and next_one.start < one.end:
            _refuse(f"{next_one.what} shares its memory with {one.what}")
    return copy_with(models[0], replacements), places


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    what: str


def _span(tensor: Tensor, what: str) -> _Span:
    """The memory of a tensor, or else one byte that stands for the object."""
    if not (tensor.numel() and (start := tensor.data_ptr())) or tensor.is_meta:
        return _Span("", id(tensor), id(tensor) + 1, what)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(str(tensor.device), start, start + (last + 1) * tensor.element_size(), what)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(
        f"cannot stack the models: {problem}. Without stacked=True, Ensemble takes them"
    )


def _key(place: Place) -> str:
    return ".".join(filter(None, place))


def _tensors_of(model: nn.Module, position: int) -> dict[Place, Tensor]:
    check_not_sharded(model)
    found: dict[Place, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = {(path, n): t for table in tables(module)[:2] for n, t in table.items()}
        found |= {place: tensor for place, tensor in own.items() if tensor is not None}
        if is_compiled(module):
            problem = "is compiled"
        elif isinstance(tables(module)[0], RowTable):
            problem = "belongs to a stacked Ensemble already, so pass a copy"
        elif any(map(nn.parameter.is_lazy, own.values())):
            problem = "has no weights yet, so call each model once first"
        elif isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            problem = "has a sparse gradient"
        elif any(isinstance(value, torch.optim.Optimizer) for value in vars(module).values()):
            problem = "holds an optimizer, which would train nothing"
        else:
            continue
        _refuse(f"in model {position}, {label(path, module)} {problem}")
    known = set(map(id, found.values()))
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in known:
            _refuse(f"model {position} stores {key}, which is no parameter or buffer")
    return found


def _outline(tensors: dict[Place, Tensor]) -> dict[Place, str]:
    firsts: dict[int, Place] = {}
    found = {}
    for place, t in tensors.items():
        first, state = firsts.setdefault(id(t), place), "trainable" if t.requires_grad else "frozen"
        facts = f"{tuple(t.shape)} {t.dtype} {t.device} {state}"
        found[place] = facts if first == place else f"tied to {_key(first)}"
    return found


class Stacking:
    """Ties the members to the stacked model."""

    def __init__(self, stacked: nn.Module, members: list[nn.Module], places: set[Place]) -> None:
        self.stacked, self.members, self.places = stacked, members, places
        theirs = [dict(member.named_modules(remove_duplicate=False)) for member in members]
        # Each module of the stacked model that is not shared, with that of each member.
        self._pairs: list[tuple[nn.Module, list[nn.Module]]] = []
        splitters: dict[int, Splitter] = collections.defaultdict(Splitter)
        moved: list[Any] = []
        for path, module in stacked.named_modules():
            own = {member: named[path] for member, named in enumerate(theirs) if path in named}
            if own[0] is module:
                continue
            self._pairs.append((module, list(own.values())))
            sources = tables(module)[:2]
            tensors = {name: t for source in sources for name, t in source.items() if t is not None}
            rows = {
                n: splitters[id(t)] if (path, n) in places else None for n, t in tensors.items()
            }
            for member, theirs_here in own.items() if any(sources) else ():
                moved += [p for name, p in tables(theirs_here)[0].items() if rows.get(name)]
                replace_tensor_tables(theirs_here, *(RowTable(s, rows, member) for s in sources))
        for parameter in [p for p in moved if type(p) is nn.Parameter and p.requires_grad]:
            parameter.__class__ = Moved
        self._remember()

    def with_only(self, positions: Sequence[int]) -> "Stacking":
        """For the same stacked model, once it has only these rows. The other members become plain
        models, with copies of their rows."""
        for position in set(range(len(self.members))) - set(positions):
            copies: dict[int, Any] = {}
            for module in self.members[position].modules():
                if isinstance(tables(module)[0], RowTable):
                    own = (
                        {n: _own_copy(t, copies) for n, t in table.items()}
                        for table in tables(module)[:2]
                    )
                    replace_tensor_tables(module, *own)
        return Stacking(self.stacked, [self.members[at] for at in positions], self.places)

    def tensors(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """The stacked ones, each with its key, module and name."""
        for path, module in self.stacked.named_modules():
            for name, tensor in {**tables(module)[0], **tables(module)[1]}.items():
                if (path, name) in self.places and tensor is not None:
                    yield _key((path, name)), module, name, tensor

    def _remember(self) -> None:
        self._seen = [(t, dict(t)) for module, _ in self._pairs for t in _settings_of(module)]
        self._plain_settings = [
            (module, name, value)
            for module, _ in self._pairs
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str) and value == value
        ]
        stops = {id(module) for module in self.stacked.modules()}
        objects = {
            (id(vars(module)), name): containers_among(state_in(value, stops))
            for module, theirs in self._pairs
            for name, value in objects_of(module)
            if value is not vars(theirs[0]).get(name)
        }
        self._watches = {key: Watch(containers) for key, containers in objects.items()}
        self._watch = Watch(itertools.chain((table for table, _ in self._seen), *objects.values()))

    def pass_on_changes(self) -> None:
        """Give each member the settings, layers and hooks that have changed on `stacked`."""
        if not self._watch.has_changed():
            return
        mutated = {key for key, watch in self._watches.items() if watch.has_changed()}
        changes = [
            {
                k: v
                for k, v in table.items()
                if before.get(k, ...) is not v or (id(table), k) in mutated
            }
            for table, before in self._seen
        ]
        for name, value in (item for changed in changes for item in changed.items()):
            if any(
                isinstance(part, nn.Module) and part.state_dict() for part in state_in(value, ())
            ):
                raise ValueError(NOTHING_NEW.format(name))
        theirs = (t for _, own in self._pairs for t in zip(*map(_settings_of, own), strict=True))
        for (table, before), changed, their_tables in zip(self._seen, changes, theirs, strict=True):
            for own in their_tables:
                own.update(changed)
                for key in before.keys() - table.keys():
                    own.pop(key, None)
        self._remember()

    def pass_on_changes_while_compiling(self) -> bool:
        """Because Dynamo sees the settings compared, it compiles again when one changes."""
        while_compiling(Stacking.pass_on_changes, self)
        return all(getattr(module, name) == value for module, name, value in self._plain_settings)

    def show_modes(self) -> None:
        """A model's own `train` may use its weights, so that of the stacked model never runs."""
        for module, theirs in self._pairs:
            vars(module)["training"] = theirs[0].training
        self._remember()


def _own_copy(tensor: Tensor | None, copies: dict[int, Any]) -> Tensor | None:
    return copy.deepcopy(tensor, copies) if isinstance(tensor, MemberRow) else tensor


def _settings_of(module: nn.Module) -> list[dict[Any, Any]]:
    return [vars(module), children_table(module), *hook_tables(module)]
