"""What the optimizers of `linstack.optim` have in common."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._backends import updates
from .._backends.updates import Rule, Settings, Table, Trained
from .._torch.calls import never_compiled
from . import settings, shards
from .axis import owners
from .freeze import parameters_of
from .undeclared import count_with_foreign, tensors_with_rows

Group = dict[str, Any]
# A state of torch's own optimizer loads only if it has these options off.
_OPTIONS_THAT_WE_LACK = "amsgrad", "maximize", "nesterov", "dampening"


class MemberOptimizer(torch.optim.Optimizer):
    _rule: ClassVar[Rule]

    def __init__(self, model: nn.Module, given: Group) -> None:
        self._members = count_with_foreign(model)
        shards.show_shards(model)
        with_rows = tensors_with_rows(model, self._rule, self._members)
        own = owners(model)
        # The members that each parameter has along dim 0. One that they share is not listed.
        self._spans: dict[Tensor, tuple[int, int]] = {
            p: (0, self._members) if p in with_rows else (own[p], own[p] + 1)
            for p in model.parameters()
            if p in with_rows or p in own
        }
        super().__init__(model.parameters(), self._checked(given))

    def _checked(self, given: Group) -> Group:
        """The settings as a user gives them, in the form in which a group holds them."""
        group = dict(given)
        if "lr" in given:
            group["lr"], group["lr_factors"] = settings.rate_and_factors(given["lr"], self._members)
        if "betas" in given:
            group["betas"] = settings.both_betas(given["betas"], self._members)
        for name in given.keys() & {"weight_decay", "eps", "momentum"}:
            group[name] = settings.checked(name, given[name], self._members)
        return group

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(self._checked(param_group))

    def _table(self, group: Group) -> Table:
        columns = {name: group[name] for name in ("lr_factors", "weight_decay")}
        return settings.table_of(columns | self._other_columns(group), self._members)

    def _other_columns(self, group: Group) -> Group:
        raise NotImplementedError

    def _state_of(self, parameter: Tensor, table: Table) -> tuple[Any, Any, Any]:
        """The last three fields of `Trained`. It makes them if need be."""
        raise NotImplementedError

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` may compute those, and the loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            # All is checked before anything changes.
            self._check_its_parameters()
            for arguments in [self._prepared(group) for group in self.param_groups]:
                self._update(*arguments)
        return loss

    def _check_its_parameters(self) -> None:
        """Some tools put new parameters into the groups, which would then pass for shared ones."""
        trained = set(parameters_of(self))
        lost = {parameter.shape for parameter in self._spans.keys() - trained}
        for parameter in trained - self._spans.keys() if lost else ():
            if parameter.shape in lost:
                raise RuntimeError(
                    f"a parameter of shape {tuple(parameter.shape)} has been replaced, so its "
                    "members are unknown: make the optimizer after sharding or preparing the model"
                )

    def _prepared(self, group: Group) -> tuple[float, Table, list[Trained]]:
        rate, table = settings.checked("lr", group["lr"], self._members), self._table(group)
        if isinstance(rate, tuple):
            raise ValueError(
                f"expected a group's lr to be one number, got {rate}: each member's rate is that "
                "times its entry in the group's lr_factors"
            )
        shared, found = (self._members, self._members + 1), []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                span = self._spans.get(parameter, shared)
                found.append(Trained(*span, parameter, gradient, *self._state_of(parameter, table)))
        return rate, table, found

    def _update(self, rate: float, table: Table, parameters: list[Trained]) -> None:
        on_the_kernel, in_torch, has_kernel = [], [], updates.has_the_kernel()
        for each in parameters:
            if has_kernel and updates.is_for_the_kernel(each):
                on_the_kernel.append(each)
            else:
                in_torch.append(_own_part(each, table.rows[each.first : each.end]))
        if on_the_kernel:
            updates.update_on_the_kernel(self._rule, rate, table, on_the_kernel)
        if in_torch:
            updates.update_in_torch(self._rule, rate, in_torch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes that of torch's optimizer of the same name. Each member's share of the rate
        then stays as it is here."""
        saved, groups = state_dict["param_groups"], []
        for own, group in zip(self.param_groups, saved, strict=False):
            if lacking := [name for name in _OPTIONS_THAT_WE_LACK if group.get(name)]:
                raise ValueError(f"expected a state without {lacking[0]}, got {group[lacking[0]]}")
            if group.get("decoupled_weight_decay") is False and group["weight_decay"]:
                raise ValueError(
                    f"expected the state of AdamW, whose decay is decoupled, got that of an Adam "
                    f"with weight_decay={group['weight_decay']}"
                )
            groups.append({"lr_factors": own["lr_factors"]} | group)
            self._table(groups[-1])
            for parameter, key in zip(own["params"], group["params"], strict=False):
                _check_shapes(state_dict["state"].get(key, {}), parameter)
        super().load_state_dict(state_dict | {"param_groups": groups + saved[len(groups) :]})
        for state in self.state.values():
            if "step" in state:  # On a device, each step would have to read it.
                state["step"] = torch.tensor(
                    float(state["step"]), dtype=torch.float32, device="cpu"
                )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_members": self._members, "_spans": self._spans}

    def _keep(self, members: Sequence[int], successors: dict[Tensor, Tensor]) -> None:
        """For `keep_members_`. Each parameter with a row for each member has a successor."""
        for group in (self.defaults, *self.param_groups):
            for name in group.keys() & {"lr_factors", "weight_decay", "eps", "momentum"}:
                group[name] = settings.of_members(group[name], members)
            if "betas" in group:
                group["betas"] = tuple(settings.of_members(b, members) for b in group["betas"])
        spans = {(old, old + 1): (new, new + 1) for new, old in enumerate(members)}
        self._spans = {
            successors.get(p, p): (0, len(members)) if p in successors else spans[span]
            for p, span in self._spans.items()
            if p in successors or span in spans
        }
        self._members = len(members)


def _own_part(each: Trained, rows: Sequence[Settings]) -> tuple[Trained, Sequence[Settings]]:
    """What this process has of a sharded parameter."""
    if not shards.is_sharded(each.values):
        return each, rows
    if len(rows) > 1:
        rows = [rows[member] for member in shards.local_members(each.values)]
    tensors: Any = [t if t is None else shards.local(t) for t in each[2:]]
    return Trained(each.first, each.end, *tensors), rows


def _check_shapes(state: dict[str, Any], parameter: Tensor) -> None:
    for name, value in state.items():
        if name != "step" and isinstance(value, Tensor) and value.shape != parameter.shape:
            raise ValueError(
                f"expected the state's {name} to have shape {tuple(parameter.shape)}, got "
                f"{tuple(value.shape)}: give the model as many members as it was saved with"
            )
