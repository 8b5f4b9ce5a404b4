"""What the plans of a chain have in common on every backend, and their `autograd.Function`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._op.chain import DROPOUTS, PRODUCTS, Chain, Tensors, outputs_of, plain
from .._op.masks import draw_seed
from .._torch.calls import bare_apply, is_lazy_zero, mode_of, without_autocast
from .results import Form

Results = tuple[Tensor | None, ...]


class ChainPlan:
    """How one chain runs on tensors of given shapes. It holds no tensors."""

    # Whether the passes call operators, for which torch's dispatcher unwraps any kind of tensor.
    calls_operators = False

    def __init__(self, chain: Chain, x: Tensor, tensors: Tensors) -> None:
        self.chain = chain
        self.rows = x.numel() // x.shape[-1] // (x.shape[-2] if chain.member_dim else chain.groups)
        self.product_widths: dict[int, int] = {}  # The key is the step's position.
        self._mask_forms: dict[int, Form] = {}
        # Results lie in memory as those of the separate layers do. That decides which value gets
        # which of torch's random numbers, in this chain and after it.
        width, by_group = x.shape[-1], False
        for position, (step, tensor) in enumerate(zip(chain.steps, tensors, strict=True)):
            if step.kind in PRODUCTS and tensor is not None:
                width = outputs_of(step, tensor.shape)
                by_group = step.members is not None and chain.member_dim != 0
                self.product_widths[position] = width
            elif step.kind == "norm":
                by_group = False
            elif step.kind == "masked dropout":
                self._mask_forms[position] = form_of(chain.shape_of(x.shape, width), by_group)
        self._shape, self._strides = form_of(chain.shape_of(x.shape, width), by_group)
        self.has_dropout = any(step.kind in DROPOUTS for step in chain.steps)
        shapes = [() if tensor is None else tuple(tensor.shape) for tensor in tensors]
        shapes.insert(0, chain.shape_of(x.shape, x.shape[-1]))
        self._gradient_forms = [form_of(shape, by_group=False) for shape in shapes]
        self._gradient_dtypes = [x.dtype, *(t if t is None else t.dtype for t in tensors)]
        self._dtype = chain.autocast_result or x.dtype
        self.shifts = [at for at, step in enumerate(chain.steps) if step.kind == "shift"]

    def with_noise(self, x: Tensor, tensors: Tensors) -> Tensors:
        """`tensors`, with a mask or a seed for each dropout from torch's generator."""
        tensors = list(tensors)
        for position, step in enumerate(self.chain.steps):
            if step.kind == "masked dropout":
                mask = x.new_empty_strided(*self._mask_forms[position], dtype=torch.uint8)
                tensors[position] = self.chain.grouped(mask.bernoulli_(1 - step.number))
            elif step.kind == "seeded dropout":
                tensors[position] = draw_seed(x.device)
        return tuple(tensors)

    def empty_result(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(self._shape, self._strides, dtype=self._dtype)

    def torch_keeps_input(self, x: Tensor, tensors: Tensors) -> bool:
        """Whether the separate layers surely keep x itself for their backward pass too."""
        step, first = self.chain.steps[0], tensors[0]
        if first is None:
            return step.kind == "norm"
        # `nn.Linear` keeps a copy where it has to cast or flatten its input.
        is_autocast = self.chain.autocast_result is not None
        is_cast = is_autocast and x.dtype is torch.float32 and not step.promotes
        is_flattened = step.members is None and x.dim() > 2 and not x.is_contiguous()
        return first.requires_grad and not (is_cast or is_flattened)

    def empty_gradients(self, x: Tensor, needed: tuple[bool, ...]) -> Results:
        """Where the groups share x, each of them gets its own gradient of it."""
        new, wanted = (
            x.new_empty_strided,
            zip(self._gradient_forms, self._gradient_dtypes, needed, strict=True),
        )
        return tuple([new(*form, dtype=dtype) if need else None for form, dtype, need in wanted])

    def infer(self, x: Tensor, tensors: Tensors) -> Tensor:
        """The forward pass where no backward pass will follow."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, tensors: Tensors, needed: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor]:
        """The result, and what the backward pass will read.

        `needed` has a flag for the gradient of x, and then one for each tensor.
        """
        raise NotImplementedError

    def backward(
        self, x: Tensor, tensors: Tensors, kept: Tensor, dy: Tensor, needed: tuple[bool, ...]
    ) -> Results:
        raise NotImplementedError


def form_of(shape: Sequence[int], by_group: bool) -> Form:
    """Contiguous, except that `by_group` puts dim -2 outermost in memory."""
    dims = list(range(len(shape)))
    if by_group:
        dims.insert(0, dims.pop(-2))
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], stride = stride, stride * shape[dim]
    return Form(shape, tuple(strides))


class _Chained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: ChainPlan, x: Tensor, *tensors: Tensor | None) -> Tensor:
        y, kept = plan.forward(x, tensors, ctx.needs_input_grad[1:])
        # The backward pass adds the biases again. Torch's layers do not need them there, so users
        # may change them in between, and we save copies.
        saved: list[Any] = list(tensors)
        for at in plan.shifts:
            # No gradient depends on the last step's values, so that one need not be copied.
            saved[at] = saved[at].clone() if at + 1 < len(saved) else saved[at].data
        ctx.save_for_backward(x, *saved, kept)
        ctx.plan, ctx.biases = plan, [tensors[at] for at in plan.shifts]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Results:
        if is_dynamo_compiling():  # Compiled code has started the backward pass of an eager call.
            return torch.compiler.disable(_Chained.backward)(ctx, dy)
        plan, needed, saved = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        x, tensors, kept = saved[0], saved[1:-1], saved[-1]
        is_readable = plan.calls_operators or (mode_of(dy) == "eager" and not is_lazy_zero(dy))
        if is_readable and not torch.is_grad_enabled():
            # Autograd sums the gradient of an x that the groups share.
            return None, *plan.backward(x, tensors, kept, dy, needed)
        tensors = list(tensors)
        for at, bias in zip(plan.shifts, ctx.biases, strict=True):
            tensors[at] = _with_history_of(bias, tensors[at])
        return None, *replayed(plan.chain, (x, *tensors), dy, needed)


@torch.enable_grad()
def _with_history_of(tensor: Tensor, values: Tensor) -> Tensor:
    copy = tensor.clone()
    copy.detach().copy_(values)
    return copy


# It takes a plan, x and then each step's tensor.
run_with_autograd = bare_apply(_Chained)


def replayed(chain: Chain, inputs: Tensors, dy: Tensor, needed: Sequence[bool]) -> Results:
    """Repeat the chain in plain torch, with the same masks, and let autograd differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(dy.device):
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        # A parameter may have been frozen since the forward pass.
        wanted = [view.requires_grad_() for view, need in zip(views, needed, strict=True) if need]
        y = plain(chain, views[0], views[1:])
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needed)
