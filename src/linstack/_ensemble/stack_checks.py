"""Whether a stacked model computes what its models do.

The values at hand may hide a fault, as zeros do. So the comparison is repeated on other values.
Then some members are changed, which must leave the others' outputs and gradients as they were.
"""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .axis import member_tensors
from .containers import Arguments
from .hooks import COUNT_FROM_THE_END, TRY_ENSEMBLE
from .perturbation import is_unchanged, noise, separating_sets
from .stack_runs import Trial, map_inputs, outputs_of
from .state import same_random_numbers

# Parameters and inputs are multiplied by these, to reach branches that usual values do not.
_EXTREMES = (10, -10, 1e4, -1e4, 1e-6, math.nan)
_MOST_OPERATIONS = 20_000  # a loop that waits for a value may never end on an extreme one


def check_on_examples(stacked: nn.Module, models: Sequence[nn.Module], inputs: object) -> bool:
    """Check it in eval and in training mode. Return whether it needs a copy of a shared input."""
    if isinstance(inputs, dict):
        arguments: Arguments = (), inputs
    else:
        arguments = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}
    count = len(models)

    def for_each_member(x: Tensor) -> Tensor:
        rows = [x * (1 - k / (2 * count)) if x.is_floating_point() else x for k in range(count)]
        return torch.stack(rows, -2)

    # A forward may take gradients of its own, whatever mode the caller is in.
    with (
        same_random_numbers(stacked.parameters()),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        trial = Trial(copy.deepcopy(stacked), map_inputs(for_each_member, arguments))
        checks = [_Check(trial, models, training) for training in (False, True)]
        remarks = [check.remark() for check in checks]
        needs_a_copy = any(check.fails_on_an_expanded_input() for check in checks)
    if remark := remarks[0] or remarks[1]:
        warnings.warn(remark, stacklevel=3)
    return needs_a_copy


class _Check:
    def __init__(self, trial: Trial, models: Sequence[nn.Module], training: bool) -> None:
        self._trial, self._models, self._training = trial, models, training
        self._name, self._count = type(trial.stacked).__name__, len(models)
        self._member_dims: list[list[int]] = []  # where the members may lie in each output

    def remark(self) -> str | None:
        """Raise where the stacked model is wrong, and return what else the user must be told."""
        try:
            expected = self._alone(self._trial)
        except ValueError:
            if not self._training:
                raise
            return None  # batch norm does not train on one row
        is_random = self._is_random(expected[0])
        self._compare(self._trial, expected, is_random)
        if not expected[0]:
            return "could not check a forward that returns no tensor"

        varied = self._trial.varied(seed=1)
        try:
            expected = self._alone(varied)
        except Exception as error:
            return f"could check {self._name} only on its present values: others raise {error!r}"
        self._compare(varied, expected, is_random)
        self._check_independence(varied, self._trial.varied(seed=2))

        if (factor := self._extreme_that_mixes()) is not None:
            return (
                f"in the stacked {self._name}, one member decides the others' outputs once its "
                f"inputs and parameters are multiplied by {factor}. A branch on values, such as "
                "`if y.max() < 10`, sees all the members: use torch.where, with a condition that "
                f"keeps dim -2. {TRY_ENSEMBLE}"
            )
        if is_random and not self._training:
            return "could not compare the models with a stack whose forward draws random numbers"
        return None

    def fails_on_an_expanded_input(self) -> bool:
        def runs(prepare: Callable[[Tensor], Tensor]) -> bool:
            inputs = map_inputs(
                lambda x: prepare(x[..., :1, :].clone().expand_as(x)), self._trial[1]
            )
            with contextlib.suppress(Exception):
                outputs_of(copy.deepcopy(self._trial.stacked), self._training, inputs)
                return True
            return False

        return not runs(Tensor.detach) and runs(Tensor.contiguous)

    def _alone(self, trial: Trial) -> list[list[Tensor]]:
        return [trial.run_alone(model, k, self._training) for k, model in enumerate(self._models)]

    def _is_random(self, outputs: list[Tensor]) -> bool:
        state = torch.get_rng_state()
        again = self._trial.run_alone(self._models[0], 0, self._training)
        return not (
            torch.equal(state, torch.get_rng_state()) and all(map(_is_close, outputs, again))
        )

    def _compare(self, trial: Trial, expected: list[list[Tensor]], is_random: bool) -> None:
        """The outputs of a random forward can be compared only in shape."""
        try:
            found, after = trial.run(self._training)
        except Exception as error:
            raise ValueError(
                f"the stacked {self._name} fails on example_inputs, which get a member axis at dim "
                f"-2: {error}\n{COUNT_FROM_THE_END}. {TRY_ENSEMBLE}"
            ) from error
        _check_shared_buffers(trial.stacked, after)
        self._member_dims = _member_dims(found, expected, _is_alike if is_random else _is_close)
        if not all(self._member_dims):
            # A norm of nearly equal values magnifies rounding, which is no fault of the stack.
            with contextlib.suppress(Exception):
                exact = trial.in_float64()
                outputs = exact.run(self._training)[0], self._alone(exact)
                self._member_dims = _member_dims(*outputs, _is_close_in_float64)
        for position, dims in enumerate(self._member_dims):
            if not dims:
                raise ValueError(
                    f"output {position} of the stacked {self._name}, of shape "
                    f"{tuple(found[position].shape)}, is not that of the {self._count} models, "
                    f"each of shape {tuple(expected[0][position].shape)}. {COUNT_FROM_THE_END}, "
                    f"and not reduce over them all. {TRY_ENSEMBLE}"
                )

    def _check_independence(self, usual: Trial, other: Trial) -> None:
        """This reaches what a comparison cannot: gradients, and a forward's own dropout."""
        outputs, stacked = usual.run_steadily(self._training)
        gradients = _gradients(stacked, outputs)
        for members in separating_sets(self._count):
            try:
                found, stacked = usual.with_members_of(other, members).run_steadily(self._training)
            except Exception:
                continue  # the model refuses these values
            rest = [k for k in range(self._count) if k not in members]
            changed = ["an output"] if self._differ(found, outputs, rest) else []
            for name, gradient in _gradients(stacked, found).items():
                if name in gradients and not is_unchanged(gradient[rest], gradients[name][rest]):
                    changed.append(f"the gradient of {name}")
            if changed:
                raise ValueError(
                    f"in the stacked {self._name}, {changed[0]} of one member depends on the other "
                    f"members. {COUNT_FROM_THE_END}, and not reduce over them all. "
                    f"{TRY_ENSEMBLE}"
                )

    def _extreme_that_mixes(self) -> float | None:
        """On the CPU, because on a GPU an index or a probability out of range ends the process."""

        def outputs(trial: Trial) -> list[Tensor]:
            with contextlib.suppress(Exception):
                return trial.run_steadily(self._training, _MOST_OPERATIONS)[0]
            return []

        trial, rest = self._trial.on_cpu(), list(range(1, self._count))
        usual = trial.varied(seed=1)
        none_extreme = outputs(usual)
        for factor in _EXTREMES:
            extreme = trial.varied(seed=1, factor=factor)
            first_extreme = outputs(usual.with_members_of(extreme, [0]))
            # A branch may ask whether any value is extreme, or whether all are.
            if self._differ(first_extreme, none_extreme, rest):
                return factor
            if self._differ(first_extreme, outputs(extreme), [0]):
                return factor
        return None

    def _differ(self, found: list[Tensor], expected: list[Tensor], members: list[int]) -> bool:
        def agree(a: Tensor, b: Tensor, dim: int) -> bool:
            is_comparable = a.shape == b.shape and a.dim() >= -dim and a.shape[dim] == self._count
            return not is_comparable or is_unchanged(
                a.movedim(dim, 0)[members], b.movedim(dim, 0)[members]
            )

        outputs = zip(found, expected, self._member_dims, strict=False)
        return not all(any(agree(a, b, dim) for dim in dims) for a, b, dims in outputs)


def _member_dims(
    found: list[Tensor], expected: list[list[Tensor]], agree: Callable[[Tensor, Tensor], bool]
) -> list[list[int]]:
    """For each output, the dimensions along which it holds those of the models."""
    # The members come last where a forward ends by dropping the features.
    return [
        [dim for dim in ([-2, -1] if parts[0].dim() else [-1]) if agree(y, torch.stack(parts, dim))]
        for y, *parts in zip(found, *expected, strict=True)
    ]


def _gradients(stacked: nn.Module, outputs: list[Tensor]) -> dict[str, Tensor]:
    """Of a weighted sum of the outputs. A model that cannot be differentiated has none."""
    terms = [(y * noise(y.shape, y)).real.sum() for y in outputs if y.requires_grad]
    parameters = {name: p for name, p in stacked.named_parameters() if p.requires_grad}
    with contextlib.suppress(RuntimeError):
        found = torch.autograd.grad(terms, [*parameters.values()], materialize_grads=True)
        return dict(zip(parameters, found, strict=True))
    return {}


def _check_shared_buffers(before: nn.Module, after: nn.Module) -> None:
    with_members = {tensor for _, _, tensor in member_tensors(before)}
    for name, buffer in before.named_buffers():
        if buffer not in with_members and not _is_equal(buffer, after.get_buffer(name)):
            raise ValueError(
                f"cannot stack {name}: forward changes it, and the members would share it. Keep "
                "running statistics in an nn.BatchNorm1d, or update them outside the stacked "
                f"model. {TRY_ENSEMBLE}"
            )


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def _is_close_in_float64(a: Tensor, b: Tensor) -> bool:
    return _is_alike(a, b) and torch.allclose(a.double(), b.double(), 1e-5, 1e-6, equal_nan=True)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _is_close(a: Tensor, b: Tensor) -> bool:
    """Whether they agree, although they were computed in different orders."""
    if a.shape != b.shape or not a.is_floating_point():
        return torch.equal(a, b)
    scale = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
    tolerance = torch.finfo(a.dtype).eps ** 0.5
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
