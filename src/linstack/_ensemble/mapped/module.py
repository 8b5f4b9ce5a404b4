"""Independent members of any architecture, as one module."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from ..._arguments.checks import checked_models, label
from ..._layers.members import HasMembers, check_stored_count, like
from ..._torch.calls import never_compiled
from ..._torch.modules import reset_method, tables
from ..._torch.tracing import break_graph, while_compiling
from ..copies import copy_of_part
from ..hooks import _KeepBuffers
from ..picks import Pick
from .building import stacked_models
from .compiled import names_to_trace, traced
from .replica import put
from .request import Request, mapped_request
from .running import Runner
from .storage import PARAMETERS, Key, Storage, all_tables, own_modules, stacked_tensors
from .survey import Survey


class Ensemble(HasMembers):
    """Copies of `models` that run side by side, for any architecture and any `forward`.

    `ensemble(*args, **kwargs)` is `torch.stack([m(*args, **kwargs) for m in models])`, for each
    tensor of the output. What cannot be vectorised runs member by member, with one warning. What
    all the models share is not copied, and stays shared. Any difference in their structure or
    settings is a `ValueError`.

    Attributes:
        stacked: A copy of one model, in which each tensor that is not shared has a leading member
            dimension. Change settings on it, but do not call it.

    Example:
        >>> ensemble = Ensemble([torch.nn.Conv2d(3, 8, 3) for _ in range(5)])
        >>> ensemble(torch.randn(32, 3, 9, 9)).shape
        torch.Size([5, 32, 8, 7, 7])
        >>> ensemble.stacked.bias.shape
        torch.Size([5, 8])
    """

    count_attribute = "num_members"
    _holds_whole_models = True
    num_members: int
    stacked: nn.Module
    # Only a `member_view` has these. It takes the ensemble's mode until it is given one.
    _pick: Pick | None = None
    _mode_of_view: bool | None = None

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        models = checked_models(models)
        self.stacked, storage = stacked_models(models)
        self._storage: tuple[Any, ...] = tuple(storage)
        self._runner = Runner()
        self.num_members, self.training = len(models), models[0].training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(Request(None, args, kwargs))

    def map(self, fn: Callable[..., object], *args: Any, in_dims: Any = None) -> Any:
        """`torch.stack([fn(m, *args) for m in models])`, for methods other than `forward`.

        Args:
            in_dims: As in `torch.vmap`, the dimension of each argument along which the members have
                data of their own. With None they all get the whole argument.

        Example:
            >>> ensemble = Ensemble([torch.nn.Linear(8, 2) for _ in range(5)])
            >>> ensemble.map(lambda m, x: m(x).sum(1), torch.randn(5, 32, 8), in_dims=0).shape
            torch.Size([5, 32])
        """
        return self._run(mapped_request(fn, args, in_dims, self.num_members))

    def _run(self, request: Request) -> Any:
        if not is_dynamo_compiling():
            return self._run_eagerly(request)
        # Because Dynamo sees these read, it compiles again when a member gains a state of its own.
        sum(len(own) for own in self._stored.own)
        is_usual = self._pick is None and not self._runner.frozen_buffers
        names = while_compiling(names_to_trace, self, *request) if is_usual else None
        # Dynamo cannot resume inside `try`. So after any break, this method runs uncompiled.
        try:
            if names is None:
                break_graph(
                    "this call of an Ensemble needs more than torch.vmap, so it is not traced"
                )
            return traced(self.stacked, names or (), request)
        finally:
            pass

    @never_compiled
    def _run_eagerly(self, request: Request) -> Any:
        mode = self._mode_of_view
        with contextlib.nullcontext() if mode is None else _in_mode(self.stacked, mode):
            return self._runner.run(self._survey(), request, self._pick)

    def _survey(self) -> Survey:
        return self._runner.survey(self.stacked, self._stored)

    @property
    def _stored(self) -> Storage:
        return Storage(*self._storage)

    def train(self, mode: bool = True) -> "Ensemble":
        if self._pick is None:
            return super().train(mode)
        self.training = self._mode_of_view = mode
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_runner"]
        pick = state.pop("_pick", None)
        return state if pick is None else state | {"_pick": list(pick.members)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._runner = Runner()
        if "_pick" in state:
            self._pick = Pick(state["_pick"])

    def extra_repr(self) -> str:
        return f"num_members={self.num_members}"

    def _keep_around_calls(self, keep: _KeepBuffers) -> RemovableHandle:
        """For `freeze`. As a hook of a module inside, it would run within vmap."""
        handle = RemovableHandle(self._runner.frozen_buffers)
        self._runner.frozen_buffers[handle.id] = keep
        return handle

    def _inner_tensors(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        return ((module, key[2], tensor) for key, module, tensor in self._tensors())

    def _tensors(self) -> Iterator[tuple[Key, nn.Module, Tensor]]:
        return stacked_tensors(own_modules(self.stacked, self._stored), self._stored)

    def _rearrange_states(self, members: list[int]) -> None:
        """For a copy whose tensors now have the rows of these members."""
        storage = self._stored
        places = {id(part): part for part in (*self.modules(), *self.parameters(), *storage.shared)}
        storage.own[:] = [copy_of_part(storage.own[m], places, places) for m in members]

    def plain_member(self, member: int) -> nn.Module:
        """It holds the very parts that the members share."""
        storage, modules = self._stored, own_modules(self.stacked, self._stored)
        places: dict[int, Any] = {id(thing): thing for thing in storage.shared}
        shared = [getattr(modules[path], name) for path, name in storage.shared_tensors]
        places |= {id(tensor): tensor for tensor in shared}
        for _, _, tensor in self._tensors():
            places[id(tensor)] = like(tensor, tensor.detach()[member].clone())
        whole = self.stacked, modules, storage.own[member]
        plain, modules, own = copy_of_part(whole, places, {*map(id, modules.values()), *places})
        for (path, table, name), value in own.items():
            put(all_tables(modules[path])[table], name, value)
        return plain

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw each member afresh, through the `reset_parameters` of its layers."""
        modules = own_modules(self.stacked, self._stored)
        missed: dict[str, None] = {}
        shared = {id(t): t.clone() for t in (*self.parameters(), *self.buffers())}
        tensors = list(self._tensors())
        for _, _, tensor in tensors:
            shared.pop(id(tensor), None)
        for member in range(self.num_members):
            plain = self.plain_member(member)
            for path in reversed(modules):  # A parent may initialise its children in its own way.
                if reset := reset_method(plain.get_submodule(path)):
                    reset()
            for (path, table, name), module, tensor in tensors:
                tensor[member] = tables(plain.get_submodule(path))[table][name]
                if table == PARAMETERS and reset_method(module) is None:
                    missed[label(path, module)] = None
        for tensor in (*self.parameters(), *self.buffers()):
            if id(tensor) in shared:
                tensor.data.copy_(shared[id(tensor)])
        if missed:
            warnings.warn(
                f"{', '.join([*missed][:3])} has no reset_parameters, so its values are not drawn "
                "afresh, and a new member has those of member 0. For members of your own making, "
                "use Ensemble([*unstack(ensemble), *new_models])",
                stacklevel=3,
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for (path, _, name), _, tensor in self._tensors():
            key = ".".join(filter(None, (f"{prefix}stacked", path, name)))
            check_stored_count(key, state_dict.get(key), tensor)
        super()._load_from_state_dict(state_dict, prefix, *rest)


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
