"""Bad tensors get an error that names what was expected and what came."""

import re

import pytest
from torch import randn

import linstack
from linstack.functional import batch_linear, stacked_linear

W, B = randn(3, 5, 4), randn(3, 5)
SHARED, R, S = randn(5, 4), randn(3, 4), randn(3, 5)
CALLS = [
    (lambda: stacked_linear(randn(6, 2, 4), W), "(..., 3 or 1, 4), got (6, 2, 4)"),
    (lambda: stacked_linear(randn(6, 3, 1), W), "(..., 3 or 1, 4), got (6, 3, 1)"),
    (lambda: stacked_linear(randn(4), W), "(..., 3 or 1, 4), got (4,)"),
    (lambda: stacked_linear(randn(6, 2, 4), SHARED, B), "(..., 3 or 1, 4), got (6, 2, 4)"),
    (lambda: stacked_linear(randn(3, 4), randn(4)), "(outputs, inputs), got (4,)"),
    (lambda: stacked_linear(randn(3, 4), W, B[:1]), "(3, 5) or (5,), got (1, 5)"),
    (lambda: stacked_linear(randn(1, 4), W[:0]), "one stack, got a weight of (0, 5, 4)"),
    (lambda: stacked_linear(randn(6, 2, 3), W, stack_subset=0), "(..., 4), got (6, 2, 3)"),
    (lambda: stacked_linear(randn(6, 2, 4), W, stack_subset=[0, 1, 2]), "(6, 2, 4), got (3,)"),
    (lambda: stacked_linear(randn(3, 4).double(), W), "like the weight, got torch.float64 on cpu"),
    (lambda: stacked_linear(randn(3, 4), W, B.half()), "bias to be torch.float32 on cpu"),
    (lambda: stacked_linear(randn(3, 4, device="meta"), W), "got torch.float32 on meta"),
    (lambda: batch_linear(randn(4), SHARED, R, S), "(rows, ..., 4), got (4,)"),
    (lambda: batch_linear(randn(6, 1), SHARED, R, S), "(rows, ..., 4), got (6, 1)"),
    (lambda: batch_linear(randn(6, 4), SHARED, R, S, member_dim=-2), "3 or 1, 4), got (6, 4)"),
    (lambda: batch_linear(randn(6, 4), SHARED.T, R, S), "s (3, 5), got (4, 5)"),
    (lambda: batch_linear(randn(6, 4), SHARED, R[:0], S), "one member, got (0, 4)"),
    (lambda: batch_linear(randn(6, 4), SHARED, R, S[:2]), "(3, outputs), got (2, 5)"),
    (lambda: batch_linear(randn(6, 4), SHARED, R, S, B[0]), "(3, 5), got (5,)"),
    (lambda: batch_linear(randn(6, 4).double(), SHARED, R, S), "got torch.float64"),
    (lambda: batch_linear(randn(6, 4), SHARED, R.double(), S), "r and s to be torch.float32"),
]


@pytest.mark.parametrize(("call", "message"), CALLS, ids=[message for _, message in CALLS])
def test_wrong_shape_dtype_or_device(call, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call()


def test_not_a_tensor():
    with pytest.raises(TypeError, match="the input to be a tensor, got ndarray"):
        stacked_linear(randn(3, 4).numpy(), W)
    with pytest.raises(TypeError, match="r to be a tensor, got NoneType"):
        batch_linear(randn(6, 4), SHARED, None, S)


@pytest.mark.parametrize("reduce", [None, "logsumexp"])
@pytest.mark.parametrize("swapped", [randn(3, 2, 2), randn(3, 5, 4).half()], ids=["shape", "dtype"])
def test_a_weight_swapped_before_backward_raises(backend, reduce, swapped):
    if backend.name not in ("cpu", "triton"):
        pytest.skip("only the kernels read memory themselves")
    layer = linstack.StackedLinearLayer(3, 4, 5, device=backend.device)
    y = layer(backend.randn(6, 3, 4).requires_grad_(), reduce=reduce)
    layer.weight.data = swapped.to(backend.device)
    with pytest.raises(RuntimeError, match="expected"):
        y.sum().backward()


@pytest.mark.parametrize("offset", [0, 1, 100_000])
def test_a_freed_storage_raises(offset):
    x = randn(offset + 6, 3, 4)[offset:]
    x.untyped_storage().resize_(0)
    with linstack.use_backend("cpu"), pytest.raises(RuntimeError, match="storage is empty"):
        stacked_linear(x, W)
