"""Remembers how calls of each signature are to run, so that only the first is checked."""

from torch import Tensor, nn

from .._members import shards
from .._members.undeclared import check_declared
from .._objects.containers import tensors_in
from .._objects.generators import is_capturing
from .._objects.references import Cache
from .._torch.calls import is_exported, is_jit_traced
from .._torch.names import NO_VMAP
from .._torch.process import eagerly
from .batch import Batch
from .check import Check, Verdict
from .settings import Settings
from .trial import on_the_side

_MOST_SIGNATURES = 4096
_UNCHECKED = "it cannot be checked while a tracer, a transform or a mode follows the call"


class Verdicts(Cache):
    """A copy or a pickle of the wrapper starts anew."""

    def __init__(self) -> None:
        self._by_signature: dict[object, Verdict] = {}
        self._last_of_kind: dict[object, Verdict] = {}
        self._for_equal_rows: dict[object, Verdict] = {}
        self._communicates = False
        self._settings = Settings()

    def of(self, model: nn.Module, members: int, batch: Batch, may_check: bool) -> Verdict:
        if not may_check and (is_exported() or is_jit_traced()):
            return self.unchecked(model, members, batch)  # The graph may get other sizes.
        kind = _kind(model, members, batch)
        signature = self._signature(model, kind, batch)
        if (verdict := self._by_signature.get(signature)) is not None:
            return verdict
        if members == 1 or not batch.rows or batch.tensors[0].is_meta:
            return Verdict(None)
        if NO_VMAP or not may_check or is_capturing():
            return self.unchecked(model, members, batch)
        if shards.swaps_its_memory(model):
            return self._from_before_sharding(model, kind)
        has_equal_rows = not self._communicates and batch.has_equal_rows(members)
        if has_equal_rows and signature in self._for_equal_rows:
            return self._for_equal_rows[signature]
        verdict = self._last_of_kind[kind] = eagerly(lambda: self._checked(model, members, batch))
        if len(self._by_signature) + len(self._for_equal_rows) > _MOST_SIGNATURES:
            self._by_signature, self._for_equal_rows = {}, {}
        signature = self._signature(model, kind, batch)  # The check has shown what belongs to it.
        if verdict.batch_dims or verdict.obstacle is None:  # A call that fails shows nothing.
            is_provisional = has_equal_rows and not self._communicates
            (self._for_equal_rows if is_provisional else self._by_signature)[signature] = verdict
        return verdict

    def _signature(self, model: nn.Module, kind: object, batch: Batch) -> object:
        # Processes that communicate in a call must make equally many, whatever their batches.
        return kind, self._settings.of(model), None if self._communicates else _sizes(batch)

    def _checked(self, model: nn.Module, members: int, batch: Batch) -> Verdict:
        with on_the_side(batch) as batch:
            if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
                part = batch.resized(batch.rows)
                model(*part.args, **part.kwargs)  # A trial would set up only a copy.
            check = Check(model, members, batch)
            verdict = check.verdict(batch)
            self._communicates |= check.trials.communicates
            # One process may log through a hook or a dict, and must not make a check on its own.
            self._settings.ignore(check.trials.assigned, hooks_and_configs=self._communicates)
            if batch.is_tiled or not check.trials.communicates:
                return verdict
            # This verdict is to serve all sizes, both with and without a rest.
            rows = max(batch.rows, members)
            other = check.verdict(batch.resized(rows + (-rows % members or 1), verdict.is_thorough))
        return verdict if verdict.obstacle else other

    def unchecked(self, model: nn.Module, members: int, batch: Batch | None) -> Verdict:
        if members == 1:
            return Verdict(None)
        known = None if batch is None else self._last_of_kind.get(_kind(model, members, batch))
        if known is None:
            check_declared(model, members, "BatchEnsemble")
        return (known or Verdict(None))._replace(obstacle=NO_VMAP or _UNCHECKED)

    def _from_before_sharding(self, model: nn.Module, kind: object) -> Verdict:
        if (known := self._last_of_kind.get(kind)) is None or known.obstacle:
            raise ValueError(
                f"the members of {type(model).__name__} cannot run alone, because its sharding "
                "exchanges the memory of their parameters: use fully_shard, or make each kind of "
                "call once before you shard a model that keeps its members apart"
            )
        return known


def _kind(model: nn.Module, members: int, batch: Batch) -> object:
    """What may send a call another way through the model, apart from its sizes."""
    with_the_batch = set(map(id, batch.tensors))

    def kind(value: object) -> object:
        if isinstance(value, Tensor):
            return value.dim(), id(value) in with_the_batch
        if isinstance(value, (bool, str)):
            return value
        kinds = {(tensor.dim(), id(tensor) in with_the_batch) for tensor in tensors_in(value)}
        return frozenset(kinds) or type(value)

    named = frozenset([(name, kind(value)) for name, value in batch.kwargs.items()])
    return members, model.training, batch.is_tiled, named, *map(kind, batch.args)


def _sizes(batch: Batch) -> object:
    """Sequences of many lengths would mean many checks, so those count only as they double."""
    return batch.rows, *[tensor.numel().bit_length() for tensor in batch.tensors]
