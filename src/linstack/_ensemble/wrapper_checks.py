"""Whether each member of a rank-1 ensemble keeps to its own rows of the batch.

The test is one of values. Some members get other parameters and other rows, and everything that
belongs to the remaining members must stay as it was: their outputs, and their inputs to each layer.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.rank_one import RankOneLayer
from .perturbation import is_unchanged, separating_sets
from .wrapper_passes import Call, Change, LayerInput, Passes, Record, rows_of

_CURE = (
    "The members are blocks of dim 0, so keep the batch there and in its order: call a layer once "
    "for each input, and exclude from conversion a layer whose rows are not those of the batch"
)
_COMPARE_BY_HAND = "Compare its output with those of unstack(model)"


class Finding(NamedTuple):
    message: str
    is_certain: bool = False  # an error, and not a warning


def check_layout(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "batch_first", True) is False:
            setting = "batch_first=False"
        elif isinstance(module, RankOneLayer) and vars(module).get("member_dim"):
            setting = "member_dim=-2"
        else:
            continue
        raise ValueError(
            f"the members must lie along dim 0, but {label(name, module)} has {setting}"
        )


def could_not_check(model: nn.Module, cause: str, cure: str) -> Finding:
    return Finding(
        f"could not check that {type(model).__name__} keeps its members apart, because {cause}. "
        f"{cure}"
    )


def findings(model: nn.Module, members: int, call: Call) -> list[Finding]:
    """What the user should be told about this call. It is empty for a sound model."""
    try:
        return list(_Check(model, members, call).findings())
    except Exception as error:
        cause = f"a trial pass on copies of the arguments and parameters raised {error!r}"
        return [could_not_check(model, cause, _COMPARE_BY_HAND)]


class _Check:
    def __init__(self, model: nn.Module, members: int, call: Call) -> None:
        self._model, self._members, self._call = model, members, call
        self._names = {m: name for name, m in model.named_modules() if isinstance(m, RankOneLayer)}
        self._passes = Passes(model, members)
        self._usual = self._passes.run(call, Change())
        self._has_rows = any(map(self._dims_with_rows, self._usual.outputs))

    def findings(self) -> Iterator[Finding]:
        usual = self._usual
        unused = usual.weights_used - usual.inputs.keys()
        if bypassed := [name for layer, name in self._names.items() if layer in unused]:
            yield Finding(
                f"the model read the weight of {', '.join(bypassed)} without calling the layer, "
                "which leaves out r and s: exclude it from conversion"
            )
        if finding := self._mixing():
            yield finding
        elif any(y.numel() and y.isnan().all() for y in usual.outputs if y.dim()):
            cause = "an output of a trial pass is NaN throughout"
            yield could_not_check(self._model, cause, _COMPARE_BY_HAND)
        # This comes last, because each pass restores the attributes of the model.
        for layer in self._names:
            if layer in usual.weights_used:
                layer.weight_is_used_outside = True
            elif layer in usual.inputs and layer.weight_is_used_outside is None:
                layer.weight_is_used_outside = False

    def _mixing(self) -> Finding | None:
        uneven = self._layers_with_uneven_rows()
        both = Change(of_parameters=True, of_rows=True)
        if not uneven and not self._leaks(both):
            return None

        # The passes below only tell the kinds of fault apart. Few sound models come this far.
        model, rows = type(self._model).__name__, self._call.rows
        if not uneven and self._leaks_between(self._usual, [Change()]):
            cause = "two passes with the same seed differ"
            return could_not_check(self._model, cause, "Draw random numbers from torch's generator")
        if not uneven and not self._leaks(both):
            return None  # another thread took random numbers during a pass
        if rows % self._members:
            return self._mixing_in_a_ragged_batch()

        alone = self._passes.run(self._call, Change(as_one_model=True))
        moved = self._leaks(Change(of_rows=True, as_one_model=True), alone)
        rows_are_independent = self._has_rows and not any(isinstance(place, int) for place in moved)
        if uneven or rows_are_independent:
            guilty = uneven | {place for place in moved if not isinstance(place, int)}
            for layer in self._layers_that_ignore_the_batch() - guilty:
                if self._leaks(Change(of_parameters=True, only_in=layer)):
                    guilty.add(layer)
            if guilty:
                return Finding(
                    f"in {model}, the {rows} rows of the batch do not reach these layers in order "
                    f"along dim 0, which would mix the members: {self._listed(guilty)}. {_CURE}",
                    is_certain=True,
                )
        leaks = self._leaks(Change(of_parameters=True))
        # Rows that are blended before the first member, as in mixup, mix data and not members.
        if not leaks and not self._loses_own_rows(alone, moved):
            return None
        return Finding(
            f"{model} lets rows of the batch act on each other, or reorders them, which mixes the "
            f"members. It shows in {self._listed(leaks or moved, most=3)}. If that is not meant, "
            f"compute across rows outside the model, for each member's block. {_CURE}"
        )

    def _loses_own_rows(self, alone: Record, places: set[nn.Module | int]) -> bool:
        """Whether one of these layers gives a member a row that owes nothing to its block."""
        layers = [place for place in places if not isinstance(place, int)]
        for members in separating_sets(self._members) if layers else ():
            changed = self._passes.run(self._call, Change(members, of_rows=True, as_one_model=True))
            for layer in layers:
                for x, other in zip(
                    alone.inputs[layer], changed.inputs.get(layer, ()), strict=False
                ):
                    own = ~self._others(len(x.digest), members, x.digest.device)
                    if x.shape == other.shape and (x.digest == other.digest).all(1)[own].any():
                        return True
        return False

    def _mixing_in_a_ragged_batch(self) -> Finding:
        rows, members = self._call.rows, self._members
        return _Check(self._model, members, self._call.padded(members))._mixing() or Finding(
            f"{type(self._model).__name__} reshapes its batch, which mixes the members when the "
            f"rows do not divide among them, as {rows} do not among {members}. Use a batch size "
            f"that is a multiple of {members}, and drop_last=True"
        )

    def _layers_with_uneven_rows(self) -> set[nn.Module]:
        """Those whose rows cannot be a batch that divides among the members, by their number."""
        rows, inputs = self._call.rows, self._usual.inputs
        if not rows or rows % self._members:
            return set()

        def not_in_multiples_of(count: int) -> set[nn.Module]:
            return {layer for layer in inputs if any(x.shape[0] % count for x in inputs[layer])}

        uneven = not_in_multiples_of(self._members)
        # Under a loss alone, nothing else would show a layer on a table of the model's own.
        if not self._has_rows and (others := not_in_multiples_of(rows)):
            uneven |= others & self._layers_that_ignore_the_batch()
        return uneven

    def _layers_that_ignore_the_batch(self) -> set[nn.Module]:
        changed = self._passes.run(self._call, Change(range(self._members), of_rows=True)).inputs
        return {
            layer
            for layer, seen in self._usual.inputs.items()
            if any(map(_is_same_input, seen, changed.get(layer, ())))
        }

    def _leaks(self, change: Change, usual: Record | None = None) -> set[nn.Module | int]:
        """The layers, and the positions of the outputs, at which a change reaches other members."""
        change = change._replace(of_rows=change.of_rows and bool(self._call.batch))
        changes = [change._replace(members=members) for members in separating_sets(self._members)]
        return self._leaks_between(usual or self._usual, changes)

    def _leaks_between(self, usual: Record, changes: list[Change]) -> set[nn.Module | int]:
        leaks: set[nn.Module | int] = set()
        # An output is sound if the batch can lie along any one of its dimensions.
        candidates = {at: self._dims_with_rows(y) for at, y in enumerate(usual.outputs)}
        candidates = {at: dims for at, dims in candidates.items() if dims}
        for change in changes:
            changed = self._passes.run(self._call, change)
            for layer, seen in usual.inputs.items():
                for x, other in zip(seen, changed.inputs.get(layer, ()), strict=False):
                    kept = self._others(len(x.digest), change.members, x.digest.device)
                    if x.shape[0] == other.shape[0] and not _is_same_input(x, other, kept):
                        leaks.add(layer)
            for at, (y, other_y) in enumerate(zip(usual.outputs, changed.outputs, strict=False)):
                if at in candidates and y.shape == other_y.shape:
                    candidates[at] = [
                        dim
                        for dim in candidates[at]
                        if self._keeps(y, other_y, dim, change.members)
                    ]
        return leaks | {at for at, dims in candidates.items() if not dims}

    def _dims_with_rows(self, output: Tensor) -> list[int]:
        """Where the batch may lie. A loss or another pooled output has no such dimension."""
        rows, shape = self._call.rows, output.shape
        dims = [dim for dim, size in enumerate(shape) if size == rows]
        is_flattened = len(shape) > 1 and shape[0] > rows > 0 and shape[0] % rows == 0
        return [0] * is_flattened + dims if output.numel() else []

    def _keeps(self, usual: Tensor, other: Tensor, dim: int, changed: Collection[int]) -> bool:
        rows = self._call.rows
        kept = self._others(rows, changed, usual.device).repeat_interleave(usual.shape[dim] // rows)
        return is_unchanged(other.movedim(dim, 0)[kept], usual.movedim(dim, 0)[kept])

    def _others(self, rows: int, changed: Collection[int], device: torch.device) -> Tensor:
        return ~rows_of(rows, self._members, changed, device)

    def _listed(self, places: Collection[nn.Module | int], most: int | None = None) -> str:
        found = [
            f"{label(name, layer)}, which got shape {self._usual.inputs[layer][0].shape}"
            for layer, name in self._names.items()
            if layer in places and self._usual.inputs.get(layer)
        ]
        found += [f"output {at}" for at in range(len(self._usual.outputs)) if at in places]
        return "; ".join(found[:most])


def _is_same_input(a: LayerInput, b: LayerInput, rows: Tensor | slice = slice(None)) -> bool:
    return is_unchanged(b.digest[rows], a.digest[rows], a.dtype)
