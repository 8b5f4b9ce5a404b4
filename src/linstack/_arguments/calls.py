"""Describes a call of a layer: its op, and how the user's tensors become the op's."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._backends.run import Call, run
from .._backends.selection import is_sure_of_the_cpu_kernel
from .._op.memo import remembered
from .._torch.calls import Mode, autocast_dtype
from . import checks
from .routes import Routes
from .rows import Rows, Shape, by_member


class Description(Protocol):
    """It holds no tensors, and serves all calls that are alike."""

    def run(self, x: Tensor, weight: Tensor, bias: Any, routes: Any, /) -> Tensor: ...


@dataclass(slots=True)
class LayerCall:
    """A `Description` that comes to one op."""

    call: Call
    rows: Rows
    casts_to: torch.dtype | None
    # Under autocast, torch's layers keep a cast copy of x, which allows `x += layer(x)`. The CPU
    # kernel would keep x itself, so it gets a copy too.
    copies_input: bool
    shares_bias: bool  # Whether the bias is (O,).
    result_dtype: torch.dtype | None  # This is set if the op's own result may have another.

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        routes: Routes | None,
        r: Tensor | None = None,
        s: Tensor | None = None,
    ) -> Tensor:
        call, rows = self.call, self.rows
        if (dtype := self.casts_to) is not None:
            x, weight = x.to(dtype), weight.to(dtype)
            r, s, bias = (t if t is None else t.to(dtype) for t in (r, s, bias))
        elif self.copies_input and torch.is_grad_enabled():
            x = x.clone()
        if self.shares_bias:
            bias = bias[None] if call.op.layout == "blocked" else bias.expand(call.op.groups, -1)
        routing = None if routes is None else routes.routing(rows, call.mode, x.device)
        if rows.flattens or rows.input_shape is not None:
            x = rows.flattened(x)
        y = run(call, x, (r, weight, s, bias), routing)
        y = y if rows.leading is None else rows.unflattened(y)
        return y if self.result_dtype in (None, y.dtype) else y.to(self.result_dtype)


def layer_call(
    mode: Mode,
    x: Tensor,
    tensors: Any,
    rows: Rows,
    is_on_the_cpu_kernel: bool,
    result_dtype: torch.dtype | None,
) -> LayerCall:
    """`tensors` are the op's. Under autocast the CPU kernel casts them itself, as it reads."""
    (r, weight, s, bias), op, casts_to = tensors, rows.op, None
    if is_on_the_cpu_kernel and (dtype := autocast_dtype(x)):
        op = op._replace(result_dtype=result_dtype or dtype)
    else:
        dtype = checks.common_dtype(weight, x, bias, r, s, promotes_input=r is not None)
        casts_to = dtype if any(t is not None and t.dtype != dtype for t in (x, *tensors)) else None
    copies_input = op.result_dtype is not None and x.dtype is torch.float32
    if op.reduce and is_on_the_cpu_kernel and dtype is torch.bfloat16:
        # Where the kernel leaves the reduction to torch, the terms must not be rounded before it.
        op = op._replace(result_dtype=torch.float32)
    shares_bias = bias is not None and bias.dim() == 1
    result_dtype = (result_dtype or dtype) if op.reduce else result_dtype
    return LayerCall(Call(op, mode), rows, casts_to, copies_input, shares_bias, result_dtype)


@functools.partial(remembered, reads_strides=False)  # With r and s, no plan depends on them.
def check_and_describe_rank_one(
    mode: Mode,
    x: Tensor,
    tensors: Any,
    member_dim: int,
    picks: Shape | None,
    result_dtype: torch.dtype | None = None,
) -> LayerCall:
    """`tensors` are r, the weight, s and the bias. The rest is as for a stacked layer."""
    r, weight, s, bias = tensors
    members = checks.check_rank_one(x, weight, r, s, bias, member_dim)
    is_on_the_kernel = is_sure_of_the_cpu_kernel(mode, x, *tensors)
    rows = by_member(x, members, member_dim, picks, mode, may_span=is_on_the_kernel)
    found = layer_call(mode, x, tensors, rows, is_on_the_kernel, result_dtype)
    found.copies_input &= result_dtype is None  # The other package's layer keeps x itself too.
    return found
