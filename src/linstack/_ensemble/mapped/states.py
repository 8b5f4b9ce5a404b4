"""The lists, generators and other objects of each member, for calls that run member by member."""

from collections.abc import Mapping

from torch import Tensor

from ..._torch.modules import BOOKKEEPING
from ..copies import copy_of_part
from ..references import inside
from ..replicas import copied_lists
from ..watch import DeepWatch, Watch, state_in
from .storage import Key, State


def tensors_inside(state: State, stops: Mapping[int, object]) -> list[Tensor]:
    return [t for t in inside(state, stops) if isinstance(t, Tensor) and id(t) not in stops]


class Copies:
    """Copies of some attributes for one member. It may change them without harm to the others.

    `places` has what takes the place of each module and stacked tensor, by id.
    """

    def __init__(
        self, common: State, own: State, places: Mapping[int, object], shared: Mapping[int, object]
    ) -> None:
        self._watches: dict[Key, Watch]
        if (lists := copied_lists(common | own, places)) is not None:
            self.values, self._watches = lists, {key: Watch([each]) for key, each in lists.items()}
            return
        stops = {**places, **shared}
        # A member may write to its own tensors, but not to those that all the members start from.
        stand_ins = {id(t): t.clone() for t in tensors_inside(common, stops)}
        stand_ins |= {id(t): t for t in tensors_inside(own, stops)}
        self.values = copy_of_part(common | own, stand_ins | stops, places)
        ends = {id(thing) for thing in stops.values()}
        watched = (key for key in self.values if key[2] not in BOOKKEEPING)
        self._watches = {key: DeepWatch(state_in(self.values[key], ends)) for key in watched}

    def changes(self) -> State:
        return {key: self.values[key] for key, w in self._watches.items() if w.has_changed()}


class MemberState:
    """It lasts from call to call, because copying takes longer than a small model's call.

    What leads into the model cannot last, for each call has replicas of its own.
    """

    def __init__(
        self, objects: State, own: State, owned: Mapping[int, object], shared: Mapping[int, object]
    ) -> None:
        stops = {**owned, **shared}
        self.own_links = {
            key: value
            for key, value in own.items()
            if any(id(part) in owned for part in inside(value, stops))
        }
        self.copies = Copies({k: v for k, v in objects.items() if k not in own}, {}, owned, shared)
        self.values = self.copies.values | {k: v for k, v in own.items() if k not in self.own_links}
