"""Runs a rank-1 ensemble so that each member gives what it would give alone."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._arguments.checks import check_count, check_module, label
from .._convert.convert import check_members_agree, convert_for_a_wrapper
from .._layers.members import WrapsModel
from .._layers.rank_one import RankOneLayer
from .._objects.containers import Args, Kwargs, map_tensors
from .._op.context import note
from .._stored import migrated_wrapper
from .._torch.calls import is_traced, mode_of, never_compiled, surely
from .._torch.tracing import UNAVAILABLE, may_break_graph, refuse, while_compiling
from . import alone, trainer
from .batch import Batch, shared_out, tiled
from .check import Verdict
from .results import BatchDim, Combine, combined
from .rotation import Rotation
from .verdicts import Verdicts


class BatchEnsemble(WrapsModel):
    """Runs a model with rank-1 layers on a batch that is repeated for each member.

    A drop-in for the class of this name in torch-uncertainty. In eval mode every tensor argument is
    tiled along dim 0, and the model's own output comes back: row `m * B + b` is member m's result
    for row b, so (B, ...) becomes (M * B, ...). In training the members share out the batch.

    Each member gives what it would give alone on its rows. All run in one call of the model where
    a trial has shown that this gives the same, and otherwise one by one. `explain` tells which.

    Args:
        repeat_training_inputs: Tile the arguments in training too.
        convert_layers: Call `convert` on `core_model` first, with `init` and `keep_weights`.
        untiled: The names of arguments that have no batch dimension, such as a causal mask.
        combine: Wherever the batch was tiled, "stack" gives (B, M, ...) and "mean" gives (B, ...).
            A loss is then the members' mean. transformers' `Trainer` needs one of the two.

    Example:
        >>> core = torch.nn.Sequential(torch.nn.Linear(8, 2))
        >>> BatchEnsemble(core, 4, convert_layers=True).eval()(torch.randn(5, 8)).shape
        torch.Size([20, 2])
        >>> BatchEnsemble(core, 4, combine="stack").eval()(torch.randn(5, 8)).shape
        torch.Size([5, 4, 2])
    """

    per_member = ("num_estimators",)
    combine: Combine = None

    def __init__(
        self,
        core_model: nn.Module,
        num_estimators: int,
        repeat_training_inputs: bool = False,
        convert_layers: bool = False,
        *,
        init: str | float = "auto",
        keep_weights: bool = True,
        untiled: Iterable[str] = (),
        combine: Combine = None,
    ) -> None:
        super().__init__()
        check_module(core_model)
        if combine not in (None, "stack", "mean"):
            raise ValueError(f'expected combine to be None, "stack" or "mean", got {combine!r}')
        self.num_estimators = check_count("num_estimators", num_estimators, 1)
        self.repeat_training_inputs, self.combine = repeat_training_inputs, combine
        self.untiled = (untiled,) if isinstance(untiled, str) else tuple(untiled)
        self._positional_names = _positional_names(core_model, self.untiled)
        _check_layers(core_model)
        check_members_agree(core_model, self.num_estimators)
        if convert_layers:
            convert_for_a_wrapper(core_model, self.num_estimators, init, keep_weights)
        elif not any(isinstance(module, RankOneLayer) for module in core_model.modules()):
            raise ValueError(
                f"found none of linstack's Batch layers in {type(core_model).__name__}: "
                "use them, or pass convert_layers=True"
            )
        elif init != "auto" or not keep_weights:
            warnings.warn(
                f"init={init!r} and keep_weights={keep_weights} have no effect on the layers that "
                f"{type(core_model).__name__} has: pass them to convert, or to those layers",
                stacklevel=2,
            )
        self.core_model = core_model
        self._start()

    def _start(self) -> None:
        self._verdicts, self._rotation = Verdicts(), Rotation()
        if self.combine is not None:
            classes: Any = type(self), type(self.core_model)
            self.__class__ = trainer.class_for(*classes)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: v for name, v in state.items() if name not in ("_verdicts", "_rotation")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrated_wrapper(state))
        self._start()

    def __getattr__(self, name: str) -> Any:
        if name in trainer.PASSED_ON and self.combine is not None:
            return getattr(self.core_model, name)
        if name == trainer.FIRST_QUESTION:
            raise ValueError(
                "transformers' Trainer would cut the members' predictions short: pass "
                'combine="mean" or combine="stack" to BatchEnsemble, got combine=None'
            )
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and "x" in kwargs and "x" not in self._positional_names:
            args = (kwargs.pop("x"),)  # This is the original's name for the only argument.
        batch, members = self._batch(args, kwargs), self.num_estimators
        is_small = not batch.is_tiled and surely(batch.rows < members) and batch.rows > 0
        if is_dynamo_compiling() and not may_break_graph():
            verdict, output = self._in_one_graph(args, kwargs, batch, is_small)
        else:
            choose = self._unless_together
            choose = torch.compiler.disable(choose) if is_dynamo_compiling() else choose
            verdict, output = choose(batch, is_small)
        if verdict.obstacle is None and not is_small:
            output = self.core_model(*batch.args, **batch.kwargs)
        if self.combine is None or not batch.is_tiled:
            return output
        return combined(output, self.combine, members, batch.rows, verdict.batch_dims)

    def _batch(self, args: Args, kwargs: Kwargs) -> Batch:
        known = self._positional_names
        names = [known[at] if at < len(known) else f"argument {at}" for at in range(len(args))]
        if self.training and not self.repeat_training_inputs:
            return shared_out(args, kwargs, [*names, *kwargs], self.untiled)
        return tiled(args, kwargs, names, self.untiled, self.num_estimators)

    @never_compiled
    def _unless_together(self, batch: Batch, is_small: bool) -> tuple[Verdict, Any]:
        """With the output, unless that is the model's own on this batch."""
        model, count = self.core_model, self.num_estimators
        verdict = self._verdicts.of(model, count, batch, may_check=not is_traced())
        if verdict.obstacle is None and not is_small:
            return verdict, None
        members = self._rotation.take(batch.rows, count).tolist() if is_small else range(count)
        if verdict.obstacle is None:
            output = alone.run_together(model, members, batch)
        else:
            output = alone.run_in_turn(model, members, batch, *verdict[1:])
            note(None, f"it runs member by member, because {verdict.obstacle}")
        if is_small:
            self._rotation.hold_if_repeated(output)
        return verdict, output

    def _in_one_graph(
        self, args: Args, kwargs: Kwargs, batch: Batch, is_small: bool
    ) -> tuple[Verdict, Any]:
        """Dynamo traces again when the model takes another way, and so each way is checked."""
        count, is_exported = self.num_estimators, mode_of() != "compiled"
        if not batch.is_tiled:
            surely(batch.rows % count == 0)  # Dynamo is to trace again for the other answer.
        found = while_compiling(_verdict_in_a_trace, self, args, kwargs, is_exported)
        if isinstance(found, str):
            args, kwargs = map_tensors(lambda x: refuse(x.detach(), found), batch[:2])
            return Verdict(found), self.core_model(*args, **kwargs)
        obstacle, batch_dims, is_thorough = found or ("it cannot be checked", None, False)
        verdict = Verdict(obstacle, batch_dims and {path: BatchDim(*x) for path, x in batch_dims})
        if obstacle is None and not is_small:
            return verdict, None
        members = self._rotation.take(batch.rows, count) if is_small else torch.arange(count)
        return verdict, alone.run_in_a_graph(
            self.core_model, members, batch, verdict.batch_dims, is_thorough
        )


def _verdict_in_a_trace(
    wrapper: BatchEnsemble, args: Args, kwargs: Kwargs, is_exported: bool
) -> Any:
    """The verdict as a constant, or the message of an error."""
    if wrapper is UNAVAILABLE:
        return None
    verdicts, model, count = wrapper._verdicts, wrapper.core_model, wrapper.num_estimators
    try:
        batch = None if UNAVAILABLE in (args, kwargs) else wrapper._batch(args, kwargs)
        if batch is None or is_exported:
            verdict = verdicts.unchecked(model, count, batch)
        else:
            verdict = verdicts.of(model, count, batch, may_check=True)
    except ValueError as error:
        return str(error)
    batch_dims = verdict.batch_dims and tuple(
        (path, tuple(x)) for path, x in verdict.batch_dims.items()
    )
    return verdict.obstacle, batch_dims or None, verdict.is_thorough


def batch_ensemble(
    core_model: nn.Module,
    num_estimators: int,
    repeat_training_inputs: bool = False,
    convert_layers: bool = False,
    *,
    init: str | float = "auto",
    keep_weights: bool = True,
    untiled: Iterable[str] = (),
    combine: Combine = None,
) -> BatchEnsemble:
    """`BatchEnsemble`, as a function. In eval mode the result takes (B, ...) to (M * B, ...).

    Example:
        >>> batch_ensemble(linstack.BatchLinear(8, 2, 4), 4).eval()(torch.randn(5, 8)).shape
        torch.Size([20, 2])
    """
    return BatchEnsemble(
        core_model,
        num_estimators,
        repeat_training_inputs,
        convert_layers,
        init=init,
        keep_weights=keep_weights,
        untiled=untiled,
        combine=combine,
    )


def _check_layers(model: nn.Module) -> None:
    if getattr(model, "batch_first", True) is False:
        raise ValueError(
            f"the members lie along dim 0, but {label('', model)} has batch_first=False"
        )
    for name, module in model.named_modules():
        if isinstance(module, RankOneLayer) and vars(module).get("member_dim"):
            raise ValueError(
                f"the members lie along dim 0, but {label(name, module)} has member_dim=-2"
            )
        is_torchs = type(module) is nn.MultiheadAttention
        if is_torchs and isinstance(module.out_proj, RankOneLayer):
            raise ValueError(
                f"{label(name, module)} reads the weight of its out_proj and never calls it, which "
                "leaves out r and s: let convert replace the whole attention"
            )


def _positional_names(model: nn.Module, untiled: tuple[str, ...]) -> list[str]:
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in untiled:
        if not isinstance(name, str) or not (takes_any or name in parameters):
            raise ValueError(f"expected untiled to name some of {list(parameters)}, got {name!r}")
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
