"""Independent members of any architecture, as one module."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._arguments.checks import checked_models, label
from .._layers.members import HoldsModels, check_stored_count
from .._members.axis import IS_A_VIEW
from .._objects.copies import copy_with
from .._stored import migrated_ensemble
from .._torch.calls import never_compiled
from .._torch.modules import children_in_turn, replicas_of, reset_method, set_children
from .._torch.tracing import may_break_graph
from .outputs import looped
from .request import Request, mapped_request
from .running import Loop, Runner, note_loop
from .stacked.stacking import Stacking, shared_by, stacked_model
from .stacked.state_dicts import join_members, rename_keys_of_a_stack, split_into_members


def _unless_stacked(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def checked(self: "Ensemble", *args: Any, **kwargs: Any) -> Any:
        if self._is_stacked:
            raise ValueError(
                "the members of a stacked Ensemble are fixed: make a new one, of unstack(ensemble) "
                "and other models, or leave out stacked=True"
            )
        return method(self, *args, **kwargs)

    return checked


class Ensemble(nn.ModuleList, HoldsModels):
    """A list of your own models, of any architecture. Calling it calls them all.

    `ensemble(*args, **kwargs)` is `torch.stack([m(*args, **kwargs) for m in models])`, for each
    tensor of the output. The first call of each kind watches that loop. If the members did the
    same, and nothing but compute, such calls are vectorised where that pays. `explain` tells which.

    Args:
        stacked: Move the models' parameters and buffers into one tensor for each name. With many
            members an optimizer's step is then much faster. Make the optimizer afterwards.

    Attributes:
        stacked: Only with `stacked=True`. It has the layers of one model, with those tensors. A
            setting that you change on it reaches all the members. Do not call it.

    Example:
        >>> models = [torch.nn.Conv2d(3, 8, 3) for _ in range(5)]
        >>> ensemble = Ensemble(models)
        >>> ensemble(torch.randn(32, 3, 9, 9)).shape, ensemble[2] is models[2]
        (torch.Size([5, 32, 8, 7, 7]), True)
        >>> Ensemble(models, stacked=True).stacked.bias.shape
        torch.Size([5, 8])
    """

    count_attribute = "num_members"
    stacked: nn.Module
    # A view has these of the ensemble that it was made of.
    _stacking: Stacking | None = None
    _pool: list[nn.Module] | None = None

    def __init__(self, models: Iterable[nn.Module], *, stacked: bool = False) -> None:
        super().__init__()
        if not isinstance(stacked, bool):
            raise TypeError(f"expected stacked to be True or False, got {stacked!r}")
        self._hold(checked_models(models, allows_none=not stacked), stacked)

    def _hold(self, models: list[nn.Module], stacked: bool) -> None:
        self._runner = Runner()
        if stacked:
            model, places = stacked_model(models)
            self._stacking = Stacking(model, models, places)
        set_children(self, {"stacked": model} if stacked else _numbered(models))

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
        return self._run(mapped_request(fn, args, in_dims, len(self)))

    def _run(self, request: Request) -> Any:
        if not is_dynamo_compiling():
            output = self._run_unless_it_loops(request)
        elif may_break_graph():  # A vectorised call is faster than the compiled loop.
            output = torch.compiler.disable(self._run_unless_it_loops)(request)
        else:
            if self._stacking and not self._stacking.pass_on_changes_while_compiling():
                raise RuntimeError("a setting of `stacked` has changed: make one uncompiled call")
            return looped(self._members(), request)
        if type(output) is not Loop:
            return output
        reason, output = output.reason, looped(self._members(), request)
        if not is_dynamo_compiling():
            note_loop(reason)
        return output

    @never_compiled
    def _run_unless_it_loops(self, request: Request) -> Any:
        if not (members := self._members()):
            raise ValueError("expected at least one model in the Ensemble, got none")
        return self._runner.run(members, self._pool, request)

    @property
    def _is_stacked(self) -> bool:
        return self._stacking is not None and self._pool is None

    def _members(self) -> list[nn.Module]:
        if self._stacking is None:
            return children_in_turn(self)
        if not is_dynamo_compiling():
            self._stacking.pass_on_changes()
        return self._stacking.members if self._pool is None else children_in_turn(self)

    @property
    def num_members(self) -> int:
        return len(self)

    def __len__(self) -> int:
        return len(self._members())

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._members())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._view(range(len(self))[index])
        return self._members()[index]

    append, extend = _unless_stacked(nn.ModuleList.append), _unless_stacked(nn.ModuleList.extend)
    insert = _unless_stacked(nn.ModuleList.insert)
    __setitem__ = _unless_stacked(nn.ModuleList.__setitem__)
    __delitem__ = _unless_stacked(nn.ModuleList.__delitem__)

    def _view(self, positions: Sequence[int]) -> "Ensemble":
        """It shares this one's hooks, and what this one has learned of its calls."""
        view: Ensemble = replicas_of([self])[id(self)]
        members = self._members()
        vars(view)["_pool"] = self._pool or members
        if self._stacking is not None:
            vars(view)[IS_A_VIEW] = True
        set_children(view, _numbered([members[position] for position in positions]))
        return view

    def train(self, mode: bool = True) -> "Ensemble":
        for member in self._members():
            member.train(mode)
        if self._stacking is not None and self._is_stacked:
            self._stacking.show_modes()
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "Ensemble":
        for member in dict.fromkeys(self._members()):
            member.apply(fn)
        fn(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in ("_runner", "_stacking", "_pool", IS_A_VIEW):
            state.pop(name, None)
        if self._stacking is not None and self._is_stacked:
            state["_rows"] = self._members(), self._stacking.places
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, old_view = migrated_ensemble(state)
        rows = state.pop("_rows", None)
        super().__setstate__(state)
        self._runner = Runner()
        if rows is not None:
            self._stacking = Stacking(self.stacked, *rows)
        if old_view.shown is not None:
            vars(self).update(vars(self._view(old_view.shown)))
        if old_view.is_training is not None:
            self.train(old_view.is_training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        members = self._members()
        rename_keys_of_a_stack(state_dict, prefix, members)
        if self._stacking and self._is_stacked:
            join_members(state_dict, prefix, self.stacked, len(members))
            for key, _, _, own in self._stacking.tensors():
                check_stored_count(key, state_dict.get(f"{prefix}stacked.{key}"), own)
        else:
            split_into_members(state_dict, prefix, members, self._pool or members)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _inner_tensors(self) -> Iterable[tuple[nn.Module, str, Tensor]]:
        found = self._stacking.tensors() if self._stacking and self._is_stacked else ()
        return [(module, name, tensor) for _, module, name, tensor in found]

    def _owners(self) -> dict[Tensor, int]:
        if self._is_stacked:
            return {}
        each = [{*member.parameters(), *member.buffers()} for member in self._members()]
        counts = collections.Counter(tensor for own in each for tensor in own)
        return {t: member for member, own in enumerate(each) for t in own if counts[t] == 1}

    def _keep(self, positions: Sequence[int]) -> None:
        members = self._members()
        shared, kept = shared_by(members), []
        for member in map(members.__getitem__, positions):
            must_copy = self._is_stacked or member in kept
            kept.append(copy_with(member, shared) if must_copy else member)
        self._hold(kept, self._is_stacked)

    def _drop_others(self, positions: Sequence[int]) -> None:
        members, self._runner = self._members(), Runner()
        if self._stacking is not None:
            self._stacking = self._stacking.with_only(positions)
        else:
            set_children(self, _numbered([members[position] for position in positions]))

    def plain_member(self, member: int) -> nn.Module:
        """It holds the very parts that the members share."""
        members = self._members()
        return copy_with(members[member], shared_by(members)) if self._stacking else members[member]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the members afresh, through the `reset_parameters` of their layers."""
        shared = shared_by(self._pool or self._members())
        before = [(t, t.clone()) for t in shared.values() if isinstance(t, Tensor)]
        missed: dict[str, None] = {}
        for member in self._members():
            # A parent may initialise its children in its own way, so it comes after them.
            for path, module in reversed(list(member.named_modules())):
                if reset := reset_method(module):
                    reset()
                elif any(id(p) not in shared for p in module.parameters(recurse=False)):
                    missed[label(path, module)] = None
        for tensor, values in before:
            tensor.data.copy_(values)
        if missed:
            warnings.warn(
                f"{', '.join([*missed][:3])} has no reset_parameters, so it keeps its values",
                stacklevel=3,
            )


def _numbered(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    return {str(position): model for position, model in enumerate(models)}
