"""Runs a large call in the form that is fastest, and in a leaner one once memory has run out."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from .._backends.aten.product import Product
from .._backends.kernel_plan import SpecPlan
from .._op.plan import Plan, replayed, run_with_autograd
from .._op.spec import Gradients, Operands, Spec
from .._torch.notices import say_once

# A call that spends less than this needs no more memory than its chunks would.
LEAST_BYTES = 1 << 27


class WhileMemoryLasts:
    """A `Product`, with its epilogue. After one failure, all its later calls take the lean form."""

    def __init__(self, plan: SpecPlan, fast: Product, lean: Product) -> None:
        self.plan, self.fast, self.lean = plan, fast, lean
        self._is_short = False

    def __call__(self, spec: Spec, operands: Operands) -> Tensor:
        if not self._is_short:
            # The lean form runs after this block, because the error holds on to the failed tensors.
            with contextlib.suppress(torch.OutOfMemoryError):
                if torch.is_grad_enabled():
                    return run_with_autograd(_Attempt(self), *operands)
                return self.fast(spec, operands)
            self.note_shortage()
        return self.lean(spec, operands)

    def note_shortage(self) -> None:
        self._is_short = True
        say_once(
            f"linstack ran out of memory on {self.plan.signature.device}, so calls of that size "
            "now take a leaner form, which may be slower. A smaller batch keeps the usual one"
        )


class _Attempt(Plan):
    """One call. It records a graph of its own, so that it can catch a failed backward pass too."""

    def __init__(self, forms: WhileMemoryLasts) -> None:
        self._forms, self._spec = forms, forms.plan.spec
        self.shapes, self.keeps_operands = forms.plan.shapes, forms.plan.keeps_operands
        self.kept = []

    def forward(self, operands: Operands) -> Tensor:
        kept = self.kept

        def keep(tensor: Tensor) -> int:
            kept.append(tensor.detach())
            return len(kept) - 1

        # The inner graph holds no tensors. It reads them from `kept`, which the outer node saves,
        # so that activation checkpointing and the user's own hooks see each tensor once.
        with torch.enable_grad(), saved_tensors_hooks(keep, kept.__getitem__):
            views: list[Any] = [t if t is None else t.view_as(t) for t in operands[:5]]
            y = self._forms.fast(self._spec, Operands(*views)._replace(routing=operands.routing))
            self._edges: list[Any] = [
                get_gradient_edge(t) if t is not None and t.requires_grad else None
                for t in (y, *views)
            ]
        return y.detach()

    def backward(
        self, operands: Operands, y: Tensor | None, dy: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        result, *edges = self._edges
        wanted = [edge for edge, need in zip(edges, needed, strict=True) if need]
        with contextlib.suppress(torch.OutOfMemoryError):
            found = iter(torch.autograd.grad(result, wanted, dy, retain_graph=True))
            return Gradients(*(next(found) if need else None for need in needed))
        self._forms.note_shortage()
        return replayed(self, functools.partial(self._forms.lean, self._spec), operands, dy, needed)

    def plain(self, operands: Operands) -> Tensor:
        return self._forms.fast(self._spec, operands)
