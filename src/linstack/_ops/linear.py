"""The one operation behind both layers: its dispatch, and its place in autograd."""

from typing import Any

import torch
from torch import Tensor

from .._backends import aten
from .._groups import Groups
from .._torch_internals import bare_apply, surely, uncompiled
from . import compiled, passes, reference, replay
from .selection import backend_for


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    """`reference.linear` on the best backend. r and s come together, and with a 2-D weight."""
    backend = backend_for(groups, x, weight, r, s, bias)
    if isinstance(backend, str):
        return _entry(backend, groups, x, weight, r, s, bias)
    if backend is reference or backend is aten:
        return backend.linear(x, weight, r, s, bias, groups)
    if groups.index is not None:
        groups = backend.prepare(groups)
    if torch.is_grad_enabled():
        return _apply(x, weight, r, s, bias, (groups, backend, passes))
    return passes.linear(backend, groups, x, weight, r, s, bias)


def compiled_linear(
    backend: str, groups: Groups, x: Tensor, weight: Tensor, *vectors: Tensor | None
) -> Tensor:
    """Where there is no kernel, the compiler gets torch's operators, which it can fuse."""
    r, s, bias = vectors
    if (
        backend == "cpu"
        or (backend == "triton" and surely(x.numel() * weight.numel() > 0))
        or (groups.index is not None and weight.dim() == 3)  # it would copy a weight for each row
    ):
        return _apply(x, weight, r, s, bias, (groups, backend, compiled))
    if not isinstance(x.numel(), torch.SymInt):
        return aten.linear(x, weight, r, s, bias, groups)
    # Each of aten's choices by size would be one more reason to compile a dynamic batch again.
    # This one is the same for all layers, and spares a gather of r, s and the bias for each row.
    if x.dim() == 2 and groups.index is None and surely(x.shape[0] == groups.size * groups.run):
        blocks = x.unflatten(0, (groups.size, -1))
        r, s, bias = (t if t is None else t.unsqueeze(1) for t in vectors)
        return aten.scale_rows(blocks, weight, r, s, bias).flatten(0, 1)
    return reference.linear(x, weight, r, s, bias, groups)


_entry = compiled.entry(
    "grouped_linear", "Tensor? r, Tensor? s, Tensor? bias) -> Tensor", compiled_linear
)


class _KernelLinear(torch.autograd.Function):
    """`how` is the groups, and a kernel with `passes` or the name of a backend with `compiled`.

    They come as one because autograd does some work for each argument.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        r: Tensor | None,
        s: Tensor | None,
        bias: Tensor | None,
        how: tuple[Groups, Any, Any],
    ) -> Tensor:
        groups, kernel, through = how
        # As in nn.Linear, what no gradient needs is not kept, and may be changed in place.
        for_x, for_weight, for_r, for_s = ctx.needs_input_grad[:4]
        for_scales = for_r or for_s
        ctx.save_for_backward(
            x if for_weight or for_scales else None, weight if for_x or for_scales else None, r, s
        )
        ctx.call = groups, kernel, through, x.shape, x.stride(), weight.shape, weight.stride()
        return through.linear(kernel, groups, x, weight, r, s, bias)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, dy: Tensor) -> passes.Gradients:
        x, weight, r, s = ctx.saved_tensors
        groups, kernel, through, x_shape, x_strides, weight_shape, weight_strides = ctx.call
        # Zeros stand in for what was not kept. No gradient that is asked for depends on them.
        if x is None:
            x = torch.zeros((), dtype=dy.dtype, device=dy.device).expand(x_shape)
        if weight is None:
            weight = torch.zeros((), dtype=dy.dtype, device=dy.device).expand(weight_shape)
        needed = ctx.needs_input_grad[:5]
        if replay.is_needed(dy, through is compiled):
            bias = x.new_zeros(groups.size, weight_shape[-2]) if needed[4] else None

            def plain(x: Tensor, weight: Tensor, *vectors: Tensor | None) -> Tensor:
                r, s, bias = vectors
                # The stacks may differ only in a bias that is left out here.
                return aten.linear(x, weight, r, s, bias, groups).expand_as(dy)

            gradients = replay.gradients(plain, (x, weight, r, s, bias), needed, dy)
        else:
            stack_major = len(x_shape) == 3 and surely(x_strides[0] < x_strides[1])
            transposed = surely(weight_strides[-2] < weight_strides[-1])
            gradients = through.linear_backward(
                kernel, groups, x, weight, r, s, dy, needed, stack_major, transposed
            )
        return *gradients, None


_apply = bare_apply(_KernelLinear)
