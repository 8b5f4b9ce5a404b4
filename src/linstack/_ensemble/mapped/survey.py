"""What a call needs to know about an ensemble's stacked model. It holds until the model changes."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..._arguments.checks import label
from ..._layers.members import HasMembers
from ..._torch.modules import hooks_by_table, tables, tables_of_calls
from ..replicas import links_of, objects_of
from ..watch import UndoableWatch, Watch, containers_among, is_array, is_generator, state_in
from .comparison import are_alike
from .shortcut import Shortcut
from .states import MemberState
from .storage import (
    ATTRIBUTES,
    BUFFERS,
    DELETED,
    Key,
    State,
    Storage,
    all_tables,
    own_modules,
    stacked_tensors,
)


class Survey:
    def __init__(self, stacked: nn.Module, storage: Storage) -> None:
        self.stacked, self.storage = stacked, storage
        self.modules = own_modules(stacked, storage)
        self.shared = {id(thing): thing for thing in storage.shared}
        # A setting such as `training` may decide whether a call can be vectorised.
        settings = (value for module in stacked.modules() for value in vars(module).values())
        self.switches = hash(tuple(v for v in settings if v is None or type(v) in (bool, str)))
        self.obstacle = next(filter(None, map(_obstacle_in, stacked.named_modules())), None)

        tensors = list(stacked_tensors(self.modules, storage))
        self._tensor_attributes = {key for key, _, _ in tensors if key[1] == ATTRIBUTES}
        owned = self._owned = {
            id(x): x for x in (*self.modules.values(), *(t for _, _, t in tensors))
        }
        self.links: State = {}
        self._objects: State = {}
        for path, module in self.modules.items():
            links = links_of(module, owned, self.shared)
            self.links |= {(path, ATTRIBUTES, name): value for name, value in links.items()}
            objects = {name: v for name, v in objects_of(module) if id(v) not in self.shared}
            self._objects |= {
                (path, ATTRIBUTES, n): v for n, v in objects.items() if n not in links
            }

        everything = {id(module): module for module in stacked.modules()}
        common = [module for key, module in everything.items() if key not in owned]
        self.shared |= {id(module): module for module in common}
        held = [value for module in everything.values() for _, value in objects_of(module)]
        state = state_in(held, owned | everything, self.shared)
        self.generators = list(filter(is_generator, state))
        self.arrays = list(filter(is_array, state))
        # One vectorised call would change these once, where the members would each do so.
        self.state = UndoableWatch(
            containers_among(state[1:]) + [table for m in common for table in tables(m)]
        )
        self._settings = Watch(
            t for m in everything.values() for t in (vars(m), *tables_of_calls(m))
        )
        self.is_all_torchs = not (held or self.links) and all(map(_is_torchs, everything.values()))
        self.shortcut: Shortcut | None = None
        self._states: dict[int, MemberState] = {}
        self._differing: list[Key] | None = None

    def is_current(self, stacked: nn.Module) -> bool:
        has_changed = self._settings.has_changed() or self.state.has_changed()
        return stacked is self.stacked and not has_changed

    def tensors(self) -> dict[Key, Tensor]:
        """The stacked ones. `functional_call` and sharding exchange them from call to call."""
        found, members = {}, len(self.storage.own)
        for path, module in self.modules.items():
            for at, table in enumerate(tables(module)[: BUFFERS + 1]):
                for name, tensor in table.items():
                    if tensor is not None and (path, name) not in self.storage.shared_tensors:
                        found[path, at, name] = tensor
        found |= {key: vars(self.modules[key[0]])[key[2]] for key in self._tensor_attributes}
        for key, tensor in found.items():
            if not tensor.dim() or tensor.shape[0] != members:
                raise ValueError(
                    f"expected a row for each of {members} members in {self.label(key)}, got shape "
                    f"{tuple(tensor.shape)}: change the models, and make a new Ensemble of them"
                )
        return found

    def state_of(self, member: int) -> MemberState:
        self._differing = None  # The caller may change the member's own objects.
        if member not in self._states:
            own = self.storage.own[member]
            self._states[member] = MemberState(self._objects, own, self._owned, self.shared)
        return self._states[member]

    def forget_states(self, members: Iterable[int]) -> None:
        """Call this when their own attributes are replaced."""
        self._differing = None
        for member in members:
            self._states.pop(member, None)

    def differing_state(self) -> list[Key]:
        """The attributes in which members differ. A generator counts only once it is drawn from."""
        if self._differing is None:
            own = self.storage.own
            differing = []
            for key in {key: None for state in own for key in state}:
                common = all_tables(self.modules[key[0]])[key[1]].get(key[2], DELETED)
                values = [common, *(state[key] for state in own if key in state)]
                if not are_alike(values, ignores_generators=True):
                    differing.append(key)
            self._differing = differing
        return self._differing

    def label(self, key: Key) -> str:
        path, _, name = key
        return f"{name} of {label(path, self.modules[path])}"


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.") and not hooks_by_table(module)


def _obstacle_in(named: tuple[str, nn.Module]) -> str | None:
    if isinstance(named[1], HasMembers) and named[1]._holds_whole_models:
        return f"{label(*named)} needs a vmap of its own"
    # A hook may keep what it sees, and a batched tensor is of no use after the call.
    for table, hooks in hooks_by_table(named[1]):
        for hook in hooks.values():
            package = str(getattr(hook, "__module__", "")).partition(".")[0]
            if "backward" in table or package not in ("torch", "linstack"):
                return f"{label(*named)} has a hook, which must see each member's own tensors"
    return None
