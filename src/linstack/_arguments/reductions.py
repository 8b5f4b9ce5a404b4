"""Describes a call of a stacked layer whose terms are reduced."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._backends.selection import is_sure_of_the_cpu_kernel
from .._op.description import Reduction
from .._op.memo import remembered
from .._torch.calls import Mode, surely, without_autocast
from . import checks, rows
from .calls import Description, LayerCall, layer_call
from .routes import Routes


@remembered
def describe_reduction(
    mode: Mode,
    x: Tensor,
    parameters: Any,
    stacks: int,
    picks: rows.Shape | None,
    ignores: bool,
    reduce: Reduction,
    result_dtype: torch.dtype | None,
    keeps_terms: bool = False,
) -> Description:
    weight, bias = parameters
    if picks is not None:
        checks.check_stack_dimension_remains(x, picks)
        shape = rows.broadcast_shape(x, picks)
    else:
        shape = (*x.shape[:-2], stacks) if stacks else x.shape[:-1]
    terms, dtype = shape[-1], checks.common_dtype(weight, x, bias)
    if surely(terms == 0):
        return _NoTerms(shape, reduce, result_dtype or dtype)
    is_linear = reduce != "logsumexp"
    if is_linear and picks is None and (weight.dim() == 2 or surely(x.shape[-2] < terms)):
        # In float16, a sum can pass 65,504 where the result does not.
        wide = torch.float32 if reduce == "sum" and dtype is torch.float16 else None
        return _ReducedFirst(mode, reduce, terms, wide, result_dtype or dtype)

    if picks is not None:
        found = rows.by_index(x, stacks, picks, mode, ignores, reduce)
    else:
        found = rows.by_stack(x, terms, reduce)
        if stacks and not (mode == "eager" and x.shape[-2] == terms):
            found = found._replace(input_shape=(*shape, x.shape[-1]))
    adds_bias = not is_linear and bias is not None and bias.dim() == 1
    is_on_the_kernel = is_sure_of_the_cpu_kernel(mode, x, weight, bias) and 0 not in shape
    tensors = None, weight, None, None if adds_bias else bias
    layer = layer_call(mode, x, tensors, found, is_on_the_kernel, result_dtype)
    if is_linear:
        return layer
    layer.call.op = layer.call.op._replace(keeps_terms=keeps_terms)
    result_dtype, layer.result_dtype = layer.result_dtype, None
    return _Logsumexp(layer, adds_bias, result_dtype or dtype)


class _Logsumexp(NamedTuple):
    layer: LayerCall
    adds_bias: bool  # A bias that the terms share is added once, afterwards.
    dtype: torch.dtype

    def run(self, x: Tensor, weight: Tensor, bias: Any, routes: Routes | None) -> Tensor:
        y = self.layer.run(x, weight, None if self.adds_bias else bias, routes)
        if self.adds_bias:
            return (y + bias).to(self.dtype)
        call = self.layer.call
        # The backward pass may read y, and the user may change their result in place.
        is_kept = call.plan.keeps_result if call.plan else call.mode == "compiled"
        return y.to(self.dtype, copy=is_kept and y.requires_grad)


class _NoTerms(NamedTuple):
    """The other ways would give a gradient to parameters that took no part."""

    shape: rows.Shape
    reduce: Reduction
    dtype: torch.dtype

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, routes: object) -> Tensor:
        weight = weight[0] if weight.dim() == 3 else weight
        bias = bias[0] if bias is not None and bias.dim() == 2 else bias
        terms = F.linear(x.expand(*self.shape, x.shape[-1]), weight, bias)
        return getattr(terms, self.reduce)(-2).to(self.dtype).clone()


class _ReducedFirst(NamedTuple):
    """The stacks share the weight or the input. We reduce the other, and multiply only once."""

    mode: Mode
    reduce: Reduction
    terms: int
    wide: torch.dtype | None  # If this is set, all is computed in it.
    dtype: torch.dtype

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, routes: None) -> Tensor:
        mode, reduce, terms, wide, dtype = self
        if weight.dim() == 3:
            x, weight = x.to(wide) if wide else x, self._reduced(weight, 0, keepdim=False)
        else:
            if mode != "eager" or x.shape[-2] != terms:
                x = x.expand(*x.shape[:-2], terms, -1)
            x, weight = self._reduced(x, -2), weight.to(wide) if wide else weight
        if bias is not None and bias.dim() == 2:
            bias = self._reduced(bias, 0)
        elif bias is not None and reduce == "sum":
            bias = bias.to(wide or bias.dtype) * terms
        with without_autocast(x.device) if wide else contextlib.nullcontext():
            return _one_product(mode, x, (weight, bias), dtype).run(x, weight, bias, None)

    def _reduced(self, tensor: Tensor, dim: int, keepdim: bool = True) -> Tensor:
        # The dtype is explicit because autocast on a GPU would widen a sum to float32.
        return getattr(tensor, self.reduce)(dim, keepdim=keepdim, dtype=self.wide or tensor.dtype)


@remembered
def _one_product(mode: Mode, x: Tensor, parameters: Any, dtype: torch.dtype) -> LayerCall:
    """x is (..., 1, I), and the result (..., O)."""
    weight, bias = parameters
    found = rows.in_blocks(x, 1)._replace(leading=None if x.dim() == 3 else x.shape[:-2])
    is_on_the_kernel = is_sure_of_the_cpu_kernel(mode, x, weight, bias)
    return layer_call(mode, x, (None, weight, None, bias), found, is_on_the_kernel, dtype)
