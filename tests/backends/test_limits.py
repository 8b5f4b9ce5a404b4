"""Sizes that overflow 32 bits, and sizes that do not fit. test_large.py has whole tensors."""

import functools
import sys

import pytest
import torch

import linstack
from linstack.functional import batch_linear, stacked_linear
from tests.support import results, run_python, untouched_zeros

STACKED = (7, 3, 20), (3, 30, 20), (3, 30)
CALLS = {
    "stacks": (stacked_linear, STACKED),
    "routed": (functools.partial(stacked_linear, stack_subset=[2, 0, 2]), STACKED),
    "logsumexp": (functools.partial(stacked_linear, reduce="logsumexp"), STACKED),
    "rank-1": (batch_linear, [(40, 20), (30, 20), (3, 20), (3, 30), (3, 30)]),
}


def _far_apart(tensor, dim):
    """The same values, with more than 2^32 elements from the first to the last along `dim`."""
    dim = min(dim, tensor.dim() - 1)
    strides = list(tensor.stride())
    strides[dim] = (1 << 32) // (tensor.shape[dim] - 1) + 1
    room = untouched_zeros((1 << 32) + 2 * tensor.numel())
    return room.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_offsets_past_32_bits(cpu_backend, name, dim):
    function, shapes = CALLS[name]
    operands = [torch.randn(shape) for shape in shapes]
    dy = torch.randn_like(function(*operands).contiguous())
    found = results(function, [_far_apart(t, dim) for t in operands], _far_apart(dy, dim))
    torch.testing.assert_close(found, results(function, operands, dy), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "reduce", "message"),
    [
        ((1, 1 << 50, 4), (20, 4), "logsumexp", r"2\^48 elements, got shape \(1, 1125899906842624"),
        ((1 << 25, 1, 4), (1 << 25, 0, 4), None, r"2\^48 rows, got 33554432 in each"),
        ((1 << 40, 1, 4), (1 << 20, 1, 4), None, "alloc"),
        ((1 << 40, 1, 4), (1 << 20, 1 << 20, 4), None, "overflow"),
    ],
)
def test_a_call_past_every_limit_raises(x_shape, weight_shape, reduce, message):
    x, weight = torch.ones(()).expand(x_shape), torch.ones(()).expand(weight_shape)
    with linstack.use_backend("cpu"), pytest.raises(RuntimeError, match=message):
        stacked_linear(x, weight, reduce=reduce)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and RLIMIT_AS to be enforced")
def test_running_out_of_memory_raises_and_the_process_goes_on():
    outcomes = set(run_python("-m", "tests.backends.under_a_cap", timeout=300).splitlines())
    for name in ("stacks", "routed", "logsumexp", "rank-1"):
        assert {f"{name} RuntimeError", f"{name} right"} <= outcomes
    # The kernel's own allocations failed too, and not only torch's. Which comes first varies.
    assert len({"stacks MemoryError", "routed MemoryError", "logsumexp MemoryError"} & outcomes) > 1
