"""Compares one call of all the members at once with each member alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.rank_one import RankOneLayer
from .._members.undeclared import check_declared
from .batch import Batch, entries_of
from .nested import Path, map_together
from .results import BatchDim, BatchDims, is_inexact
from .trial import Seen, Trials


class Verdict(NamedTuple):
    """How to run the calls with one signature."""

    obstacle: str | None  # Why the members must run one by one.
    batch_dims: BatchDims = None
    is_thorough: bool = False  # As in `Batch.part`.


class Check:
    def __init__(self, model: nn.Module, members: int, batch: Batch) -> None:
        self._model, self._members, self.trials = model, members, Trials(model, batch)

    def verdict(self, batch: Batch) -> Verdict:
        """It raises if no right result exists."""
        members = self._members
        batch = batch.resized(members) if batch.rows < members else batch
        try:
            together = self._together(batch)
        except Exception as error:
            together, failure = None, f"a trial of all of them at once raised {error!r:.200}"
        try:
            alone, is_thorough = self._alone(batch)
        except Exception as error:
            if together is None:
                self._check_layers(self.trials.last, [])
                return Verdict(failure, {})  # The real call will show the model's own error.
            # A model that squeezes its batch away cannot run on one row.
            larger = batch.rows < 2 * members and self.verdict(batch.resized(batch.rows + members))
            if larger and larger.obstacle is None:
                return larger
            check_declared(self._model, members, "BatchEnsemble")
            raise ValueError(
                f"one member of {type(self._model).__name__} cannot run alone on its rows of the "
                f"batch, and raised {error!r:.200}. Keep the batch along dim 0 of each argument, "
                "and name any other argument in `untiled`"
            ) from error
        self._check_layers(together or alone[0], alone)
        comparison = _Comparison(batch.shares(members), alone)
        if together and comparison.agrees_with(together) and not together.selects_rows:
            return Verdict(None, comparison.batch_dims, is_thorough)
        check_declared(self._model, members, "BatchEnsemble")
        if not (batch.is_certain or is_thorough):
            raise ValueError(
                f"the members must run one by one, and not all the tensors have the {batch.rows} "
                "rows of the first: name those that have no batch dimension in `untiled`"
            )
        if together is None or any(each.dim is None for each in comparison.batch_dims.values()):
            rows = batch.shares(members)[0].repeat(2)
            comparison.learn_from_doubling(self.trials.run([0], batch, rows, is_thorough))
        obstacle = failure if together is None else "it does not keep each member's rows in a block"
        return Verdict(obstacle, comparison.batch_dims, is_thorough)

    def _together(self, batch: Batch) -> Seen:
        rows = torch.arange(batch.rows, device="cpu")
        return self.trials.run(range(self._members), batch, rows, False)

    def _alone(self, batch: Batch, is_thorough: bool = False) -> tuple[list[Seen], bool]:
        shares, run = enumerate(batch.shares(self._members)), self.trials.run
        try:
            return [run([member], batch, rows, is_thorough) for member, rows in shares], is_thorough
        except Exception:
            if is_thorough:
                raise
        return self._alone(batch, is_thorough=True)

    def _check_layers(self, together: Seen, alone: list[Seen]) -> None:
        calls = [together, *alone]
        for name, module in self._model.named_modules():
            is_used = any(module in seen.weights_used for seen in calls)
            is_called = any(module in seen.inputs for seen in calls)
            if any(module in seen.called_directly for seen in calls):
                problem = "reaches {} through a global: reach it through the model"
            elif is_used and not is_called:
                problem = (
                    "reads the weight of {} and never calls it, which leaves out r and s: call "
                    "the layer, or exclude it from conversion"
                )
            elif self._shares_out_a_sequence(module, together, alone):
                problem = "passes its batch to {}, which has batch_first=False: put the batch first"
            else:
                if isinstance(module, RankOneLayer) and is_called:
                    module.weight_is_used_outside = is_used or bool(module.weight_is_used_outside)
                continue
            raise ValueError(f"{type(self._model).__name__} {problem.format(label(name, module))}")

    def _shares_out_a_sequence(self, module: nn.Module, together: Seen, alone: list[Seen]) -> bool:
        lengths = [seen.lengths.get(module, 0) for seen in alone]
        return len(alone) > 1 and together.lengths.get(module) == sum(lengths)


class _Comparison:
    """It also learns where the batch lies in each leaf of the result."""

    def __init__(self, shares: list[Tensor], alone: list[Seen]) -> None:
        self.batch_dims: dict[Path, BatchDim] = {}
        self._shares, self._alone, self._agrees = shares, alone, True
        self._rows = sum(map(len, shares))
        self._has_16_bits = any(seen.has_16_bits for seen in alone)

    def agrees_with(self, together: Seen) -> bool:
        map_together(self._compare, [seen.result for seen in (together, *self._alone)])
        for layer, inputs in together.inputs.items():
            own = [seen.inputs.get(layer, []) for seen in self._alone]
            self._agrees &= all(len(each) == len(inputs) for each in own)
            for whole, *parts in zip(inputs, *own, strict=False):
                # The samples are of the same entries only if the rows have the same length.
                is_comparable = all(part.shape[1:] == whole.shape[1:] for part in parts)
                self._agrees &= not is_comparable or self._has_their_rows(whole, parts, 0)
        return self._agrees

    def learn_from_doubling(self, doubled: Seen) -> None:
        """`doubled` is member 0 on each of its rows twice, which doubles a sum but no mean."""

        def compare(path: Path, values: Sequence[Any]) -> Any:
            tensors, known = _as_tensors(values), self.batch_dims.get(path, BatchDim(None))
            if tensors and known.dim is None:
                twice, once = tensors
                is_a_sum = self._is_close(twice, 2 * once) and not self._is_close(twice, once)
                self.batch_dims[path] = BatchDim(
                    _dim_that_differs(twice, once), once.dim(), is_a_sum
                )
            return values[0]

        map_together(compare, [doubled.result, self._alone[0].result])

    def _compare(self, path: Path, values: Sequence[Any]) -> Any:
        whole, *parts = _as_tensors(values) or values
        if isinstance(whole, Tensor) and all(isinstance(part, Tensor) for part in parts):
            parts = [part[None] if part.dim() == whole.dim() - 1 else part for part in parts]
            if (dim := _dim_that_differs(whole, parts[0])) is None:
                self.batch_dims[path] = self._pooled(whole, parts)
            else:
                self.batch_dims[path] = BatchDim(dim, whole.dim())
                self._agrees &= self._has_their_rows(whole, parts, dim)
        elif type(whole) in (list, tuple) and all(type(part) is type(whole) for part in parts):
            if len(whole) == sum(map(len, parts)):
                self.batch_dims[path] = BatchDim(0)
            else:
                self._agrees &= all(part is whole for part in parts)
        return values[0]

    def _pooled(self, whole: Tensor, parts: list[Tensor]) -> BatchDim:
        if any(part.shape != whole.shape for part in parts):
            self._agrees = False
            return BatchDim(None)
        if all(self._is_close(part, whole) for part in parts):
            return BatchDim(None)
        for counts in ([*map(len, self._shares)], [seen.labels for seen in self._alone]):
            terms = [part * (n / sum(counts)) for part, n in zip(parts, counts, strict=True) if n]
            if terms and is_inexact(whole) and self._is_close(sum(terms[1:], terms[0]), whole):
                return BatchDim(None)
        self._agrees &= self._is_close(sum(parts[1:], parts[0]), whole)
        return BatchDim(None, is_a_sum=True)

    def _has_their_rows(self, whole: Tensor, parts: list[Tensor], dim: int) -> bool:
        """A member may pad its sequences less than the whole batch does."""
        if any(part.dim() != whole.dim() for part in parts):
            return False
        sizes = list(zip(*(part.shape for part in parts), strict=True))
        if whole.shape != tuple(sum(n) if at == dim else max(n) for at, n in enumerate(sizes)):
            return False
        places = torch.arange(whole.shape[dim], device="cpu").split(sizes[dim])
        if not whole.shape[dim] % self._rows:
            places = tuple(entries_of(rows, whole.shape[dim], self._rows) for rows in self._shares)
        for part, place in zip(parts, places, strict=True):
            block = whole.index_select(dim, place.to(whole.device))
            corner = tuple(slice(None if at == dim else n) for at, n in enumerate(part.shape))
            if not self._is_close(part, block[corner]):
                return False
        return True

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape or found.dtype != expected.dtype:
            return False
        if (is_equal := torch.equal(found, expected)) or not is_inexact(expected):
            return is_equal
        if expected.numel() > 1 and expected.isnan().all():
            return False  # That would hide any difference.
        # A GPU may round a convolution's operands to TF32.
        tolerance = 0.05 if self._has_16_bits else 2e-4 if expected.is_cpu else 4e-3
        sizes = expected.flatten()[:: expected.numel() // 4096 + 1].abs().float()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        # The largest values may be a mask such as -1e9, beside which every change would look small.
        scale = min(sizes.max().item(), 100 * sizes.quantile(0.1).item()) if len(sizes) else 0
        return torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)


def _dim_that_differs(a: Tensor, b: Tensor) -> int | None:
    sizes = enumerate(zip(a.shape, b.shape, strict=False))
    return next((dim for dim, (size, other) in sizes if size != other), None)


def _as_tensors(values: Sequence[Any]) -> list[Tensor] | None:
    if all(isinstance(value, Tensor) for value in values):
        return [v.detach() if v.layout is torch.strided else v.detach().to_dense() for v in values]
    if all(type(value) in (int, float) for value in values):
        return [torch.tensor(value, device="cpu") for value in values]
    return None
