"""The equations, written without linstack, and the comparison with them in float64."""

import contextlib
import copy
import dataclasses
import itertools
import mmap
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributions import Distribution
from torch.nn import functional as F

import linstack

ROOT = Path(__file__).parent.parent
# `make sanitize` names the folder of its builds of the extension.
SANITIZED = Path(folder) if (folder := os.environ.get("LINSTACK_SANITIZED")) else None
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


class Backend(NamedTuple):
    name: str
    device: str
    is_posed: bool = False  # Whether CPU tensors take the paths of a GPU.

    @property
    def is_interpreted(self):
        return (self.name, self.device) == ("triton", "cpu")

    @property
    def is_gpu(self):
        return self.is_posed or self.device == "cuda"

    def randn(self, *shape, **options):
        return torch.randn(*shape, **options).to(self.device)


def stacked_loop(x, weight, bias=None, output_subset=None, stack_subset=None, reduce=None):
    """One `F.linear` for each stack."""
    stacked = (
        weight if weight.dim() == 3 else bias if bias is not None and bias.dim() == 2 else None
    )
    stacks = x.shape[-2] if stacked is None else len(stacked)
    index = torch.arange(stacks, device=x.device)
    if stack_subset is not None:
        index = index[stack_subset]
    y = 0
    for k in range(stacks):
        b = bias[k] if bias is not None and bias.dim() == 2 else bias
        z = F.linear(x, weight[k] if weight.dim() == 3 else weight, b)
        y = torch.where((index == k).unsqueeze(-1), z, y)
    if output_subset is not None:
        y = y[..., output_subset]
    return y if reduce is None else getattr(torch, reduce)(y, -2)


def members_of_rows(rows, members):
    """The documented rule, row by row."""
    share = rows // members
    if share == 0:
        return list(range(rows))
    blocked = [member for member in range(members) for _ in range(share)]
    return blocked + blocked[: rows - len(blocked)]


def rank_one_formula(x, weight, r, s, bias=None, member=None, member_dim=0):
    if member_dim == 0:
        member = members_of_rows(len(x), len(r)) if member is None else member
        member = torch.as_tensor(member, dtype=torch.long, device=x.device).expand(len(x))
        r, s, bias = (
            p if p is None else p[member].view(len(x), *[1] * (x.dim() - 2), p.shape[1])
            for p in (r, s, bias)
        )
    y = F.linear(x * r, weight) * s
    return y if bias is None else y + bias


def results(function, operands, dy, needed=None):
    """The output, and the gradient of each operand that is there and `needed`."""
    needed = needed or [True] * len(operands)
    leaves = [
        t if t is None else t.detach().requires_grad_(need)
        for t, need in zip(operands, needed, strict=False)
    ]
    y = function(*leaves)
    wanted = [t for t in leaves if t is not None and t.requires_grad]
    if not wanted:
        return [y]
    return [y.detach(), *torch.autograd.grad(y, wanted, dy.to(y.dtype), materialize_grads=True)]


def second_order_results(function, operands, needed):
    """The gradients of a curved loss by what is `needed`, and those of a penalty on them."""
    leaves = [
        t if t is None else t.detach().requires_grad_(need)
        for t, need in zip(operands, needed, strict=False)
    ]
    wanted = [t for t in leaves if t is not None and t.requires_grad]
    if not wanted:
        return []
    y = function(*leaves)
    first = torch.autograd.grad((1 + y.square()).sqrt().sum(), wanted, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in first)
    return [*first, *torch.autograd.grad(penalty, wanted, materialize_grads=True)]


def assert_second_order_matches(function, formula, operands, needed):
    """Against float64. Rounding is magnified twice over, so the bound is on each whole tensor."""
    exact = second_order_results(formula, widened(operands), needed)
    plain = second_order_results(formula, operands, needed)
    ours = second_order_results(function, operands, needed)
    for position, (got, own, want) in enumerate(zip(ours, plain, exact, strict=True)):
        allowed = 10 * (own - want).norm() + 1e-3 * want.norm() + 1e-4
        assert got.shape == want.shape
        assert (got - want).norm() <= allowed, f"result {position} for {needed}"


def choices_of_leaves(count):
    """Each way in which at least one of `count` operands needs a gradient."""
    return [needed for needed in itertools.product([False, True], repeat=count) if any(needed)]


def widened(tensors):
    return [t if t is None else t.to(torch.promote_types(t.dtype, torch.float64)) for t in tensors]


def assert_as_accurate_as_torch(function, formula, operands, needed=None, layout=lambda dy: dy):
    """The output and gradients err, against float64, by at most four times what torch's do.

    A few elements may be lucky in torch, so one rounding of the sum of their terms' magnitudes is
    allowed on top.
    """
    exact_operands = widened(operands)
    dy = layout(torch.randn_like(formula(*operands).detach().contiguous()))
    exact = results(formula, exact_operands, dy, needed)
    plain = results(formula, operands, dy, needed)
    sizes = results(
        formula, [t if t is None else t.abs() for t in exact_operands], dy.abs(), needed
    )
    ours = results(function, operands, dy, needed)
    for position, (got, own, want, size) in enumerate(zip(ours, plain, exact, sizes, strict=True)):
        assert (got.shape, got.dtype, got.device) == (own.shape, own.dtype, own.device)
        if got.numel():
            scale = torch.maximum(size.abs().max(), want.abs().max())
            allowed = 4 * (own - want).abs().max() + 2 * torch.finfo(got.dtype).eps * scale
            assert (got - want).abs().max() <= allowed, f"result {position}"


def assert_as_accurate_under_autocast(faster, original, x, dtype=torch.bfloat16):
    """The dtypes are the original's, and the errors against float64 at most about twice its own.

    With None for the dtype there is no autocast. The result is that of `faster`.
    """

    def step(model, x, context):
        x = x.detach().requires_grad_()
        torch.manual_seed(1)
        with context:
            y = model(x)
        dy = torch.linspace(-9, 9, y.numel()).sin().bfloat16().view(y.shape).to(y)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], dy, retain_graph=True)

    autocast = torch.autocast(x.device.type, dtype, enabled=dtype is not None)
    ours = step(faster, x, autocast)
    with linstack.use_backend("aten"):
        exact = step(copy.deepcopy(original).double(), x.double(), contextlib.nullcontext())
        plain = step(original, x, autocast)
    rounding = torch.finfo(dtype or x.dtype).eps
    for position, (got, own, want) in enumerate(zip(ours, plain, exact, strict=True)):
        assert (got.shape, got.dtype) == (own.shape, own.dtype), f"result {position}"
        allowed = 2 * (own - want).norm() + 2 * rounding * want.norm()
        assert (got - want).norm() <= allowed, f"result {position}"
    return ours[0]


SAVED_LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "with gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "contiguous": lambda t: t.contiguous(),
}


def saved_as(layout):
    """Hooks under which autograd keeps each tensor in one of `SAVED_LAYOUTS`."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: SAVED_LAYOUTS[layout](t.detach()), lambda t: t
    )


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def large_tiles():
    """The interpreter's time goes with the number of tiles, and hardly with their size."""
    from linstack._backends.triton import head, shares
    from linstack._backends.triton.tiles import TILES, Tile

    sizes = {"head": Tile(128, 256, 128, 4, 2), "reduce": Tile(256, 128, 0, 4, 2)}
    tiles = {key: sizes.get(key[0].split()[-1], Tile(128, 64, 32, 4, 2)) for key in TILES}
    with (
        mock.patch.dict(TILES, tiles),
        mock.patch.multiple(head, PROGRAMS=4, _STEP=128),
        mock.patch.object(shares, "_BLOCK", 8192),
    ):
        yield


def untouched_zeros(count):
    """Floats that take memory only where they are written."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    pages = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(pages, dtype=torch.float32)


def run_python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        **{"cwd": ROOT} | options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def peak_bytes(step, device):
    """The most tensor memory that `step` holds at once."""
    if device == "cuda":
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def plans_behind(y):
    """The plan of each of linstack's nodes in the autograd graph of `y`."""
    seen, nodes = set(), {y.grad_fn}
    while nodes:
        seen |= nodes
        nodes = {child for node in nodes for child, _ in node.next_functions if child} - seen
    return [node.plan for node in seen if hasattr(node, "plan")]


def chains_behind(y):
    """The kinds of the steps of each chain in the autograd graph of `y`."""
    plans = [plan for plan in plans_behind(y) if hasattr(plan, "op") and plan.op.is_chain]
    return sorted([step.kind for step in plan.op.steps] for plan in plans)


def ran_on_a_kernel(y, reduces=False):
    ops = [plan.op for plan in plans_behind(y) if hasattr(plan, "op")]
    return any(op.reduce or not reduces for op in ops)


def tensors_in(value):
    """All that a model's output holds."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Distribution) or dataclasses.is_dataclass(value):
        value = vars(value)
    items = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, (list, tuple))
        else ()
    )
    return [tensor for item in items for tensor in tensors_in(item)]
