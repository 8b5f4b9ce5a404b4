"""Shows each member of a rank-1 ensemble the whole batch."""

import functools
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arguments.checks import check_count, check_module
from .._layers.rank_one import RankOneLayer
from .._torch.calls import is_watched, mode_of, untraced
from .._torch.tracing import UNAVAILABLE, while_compiling
from . import first_calls
from .containers import Args, Kwargs, map_tensors, tensors_in
from .convert import check_members_agree, convert
from .wrapper_checks import check_layout
from .wrapper_passes import Call


class BatchEnsemble(nn.Module):
    """Runs a model with rank-1 layers on a batch that is repeated for each member.

    A drop-in for the class of this name in torch-uncertainty. In eval mode every tensor argument is
    tiled along dim 0, and the model's own output comes back: row `m * B + b` is member m's result
    for row b, so (B, ...) becomes (M * B, ...). In training the members share out the batch.

    Before the first call of each form, a few trial passes check that the model keeps the members
    apart. They leave no trace. A model that mixes them gets a `ValueError` or a warning.

    Args:
        repeat_training_inputs: Tile the arguments in training too.
        convert_layers: Call `convert` on `core_model` first, with `init` and `keep_weights`.
        untiled: The names of arguments that have no batch dimension, such as a causal mask.

    Example:
        >>> core = torch.nn.Sequential(torch.nn.Linear(8, 2))
        >>> BatchEnsemble(core, 4, convert_layers=True).eval()(torch.randn(5, 8)).shape
        torch.Size([20, 2])
    """

    count_attribute = "num_estimators"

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
    ) -> None:
        super().__init__()
        check_module(core_model)
        self.num_estimators = check_count("num_estimators", num_estimators, 1)
        self.repeat_training_inputs = repeat_training_inputs
        self.untiled = (untiled,) if isinstance(untiled, str) else tuple(untiled)
        self._positional_names = _positional_names(core_model, self.untiled)
        self._checked: set[first_calls.Form] = set()
        check_layout(core_model)
        check_members_agree(core_model, self.num_estimators)
        if convert_layers:
            convert(core_model, self.num_estimators, init=init, keep_weights=keep_weights)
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and "x" in kwargs and "x" not in self._positional_names:
            args = (kwargs.pop("x"),)  # the original's name for the only argument
        if not is_watched():
            return first_calls.run_checked(self, self._call(args, kwargs))
        is_compiled = mode_of() == "compiled"
        if is_compiled and (refusal := while_compiling(_check_in_a_trace, self, args, kwargs)):
            given = args, kwargs
            args, kwargs = map_tensors(lambda x: first_calls.refuse(x.detach(), refusal), given)
        if self._tiles:
            args, kwargs, _ = self._tiled(args, kwargs)
        return self.core_model(*args, **kwargs)

    @property
    def _tiles(self) -> bool:
        return not self.training or self.repeat_training_inputs

    def _call(self, args: Args, kwargs: Kwargs) -> Call:
        if self._tiles:
            return Call(*self._tiled(args, kwargs))
        values = [*args, *kwargs.values()]
        if self.untiled:
            names = *self._names(len(args)), *kwargs
            values = [v for name, v in zip(names, values, strict=True) if name not in self.untiled]
        tensors = [t for t in tensors_in(values) if t.dim() and t.layout is torch.strided]
        tensors = [t for t in tensors if not t.is_nested]
        rows = next((t.shape[0] for t in tensors if t.shape[0] != 1), 1)  # one row broadcasts
        return Call(args, kwargs, [t for t in tensors if t.shape[0] == rows])

    def _names(self, count: int) -> list[str]:
        names = self._positional_names
        return [names[at] if at < len(names) else f"argument {at}" for at in range(count)]

    def _tiled(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, list[Tensor]]:
        """Both with their tensors tiled, and those tensors."""
        done: list[tuple[Tensor, Tensor]] = []

        def tile(name: str, tensor: Tensor) -> Tensor:
            for source, tiled in done:  # attention takes a shortcut if query is key
                if source is tensor:
                    return tiled
            if tensor.dim() == 0:
                return tensor
            if done and not _has_the_batch(name, tensor, done[0][0]):
                return tensor
            done.append((tensor, torch.cat([tensor] * self.num_estimators)))
            return done[-1][1]

        def argument(name: str, value: object) -> object:
            if isinstance(value, PackedSequence):
                raise ValueError(f"cannot tile {name}, a PackedSequence: pack it inside the model")
            return (
                value if name in self.untiled else map_tensors(functools.partial(tile, name), value)
            )

        args = tuple(map(argument, self._names(len(args)), args))
        kwargs = {name: argument(name, value) for name, value in kwargs.items()}
        if not done:
            raise ValueError("found no tensor to tile among the arguments")
        return args, kwargs, [tiled for _, tiled in done]


def _check_in_a_trace(wrapper: BatchEnsemble, args: Args, kwargs: Kwargs) -> str | None:
    if wrapper is UNAVAILABLE:
        return None
    if args is UNAVAILABLE or kwargs is UNAVAILABLE:
        return first_calls.check_in_a_trace(wrapper, None)
    try:
        call = wrapper._call(args, kwargs)
    except ValueError:
        return None  # the traced code raises it too
    return first_calls.check_in_a_trace(wrapper, call)


def batch_ensemble(
    core_model: nn.Module,
    num_estimators: int,
    repeat_training_inputs: bool = False,
    convert_layers: bool = False,
    *,
    init: str | float = "auto",
    keep_weights: bool = True,
    untiled: Iterable[str] = (),
) -> BatchEnsemble:
    """`BatchEnsemble`, as a function. In eval mode the result takes (B, ...) to (M * B, ...).

    Example:
        >>> batch_ensemble(linstack.BatchLinear(8, 2, 4), 4).eval()(torch.randn(5, 8)).shape
        torch.Size([20, 2])
    """
    flags = repeat_training_inputs, convert_layers
    return BatchEnsemble(
        core_model, num_estimators, *flags, init=init, keep_weights=keep_weights, untiled=untiled
    )


@untraced
def _has_the_batch(name: str, tensor: Tensor, first: Tensor) -> bool:
    """False for a single row, which broadcasts."""
    rows, batch = tensor.shape[0], first.shape[0]
    if rows != batch and rows != 1:
        raise ValueError(
            f"expected {batch} rows in {name}, as in the first tensor, got shape "
            f"{tuple(tensor.shape)}; if it has no batch dimension, name it in `untiled`"
        )
    return rows == batch


def _positional_names(model: nn.Module, untiled: tuple[str, ...]) -> list[str]:
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in untiled:
        if not isinstance(name, str) or not (takes_any or name in parameters):
            raise ValueError(f"expected untiled to name some of {list(parameters)}, got {name!r}")
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
