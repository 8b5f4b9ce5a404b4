"""Whole tensors of more than 2^31 elements. `make test-large` runs these, in 18 GiB of memory.

All but a tail of each operand is zero, so a small problem in float64 gives the right results.
"""

import functools

import pytest
import torch

import linstack
from linstack.functional import batch_linear, stacked_linear
from tests.support import rank_one_formula, results, stacked_loop, untouched_zeros, widened

PAST, TAIL = (1 << 31) + (1 << 16), 50


@pytest.fixture(params=["cpu", "aten"])
def name(request):
    with linstack.use_backend(request.param):
        yield request.param


def _ending_in(tail, size):
    whole = untouched_zeros(size * tail[0].numel()).view(size, *tail.shape[1:])
    whole[-len(tail) :] = tail
    return whole


def _assert_close(found, expected):
    for got, want in zip(found, expected, strict=True):
        assert (got - want).norm() <= 1e-5 * want.norm()


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(512, 16), (16, 512), (1, 1)], ids=["input", "output", "rows"]
)
@pytest.mark.parametrize("form", ["stacks", "routed", "logsumexp", "rank-1"])
def test_a_long_batch(name, form, inputs, outputs):
    if inputs == 1 and form in ("routed", "logsumexp"):
        pytest.skip("the index, or the result and its copy, would not fit")
    if name == "aten" and (inputs == 1 or form in ("routed", "rank-1")):
        pytest.skip("aten's temporaries would not fit")
    randn, rows = torch.randn, PAST // (4 * max(inputs, outputs))
    if form == "rank-1":
        rows, tail = 4 * rows, randn(TAIL, inputs)
        parameters = randn(outputs, inputs), randn(4, inputs), *randn(2, 4, outputs)
        ours, plain = batch_linear, functools.partial(rank_one_formula, member=3)
    else:
        tail = randn(TAIL, 4, inputs)
        parameters = randn(4, outputs, inputs) / 9, randn(4, outputs)
        index = torch.randint(4, (rows, 4)) if form == "routed" else None
        reduce = form if form == "logsumexp" else None
        ours = functools.partial(stacked_linear, stack_subset=index, reduce=reduce)
        plain = functools.partial(stacked_loop, reduce=reduce)
        if index is not None:
            plain = functools.partial(plain, stack_subset=index[-TAIL:])
    dy = torch.randn_like(plain(tail, *parameters))
    y, dx, *rest = results(ours, (_ending_in(tail, rows), *parameters), _ending_in(dy, rows))
    _assert_close([y[-TAIL:], dx[-TAIL:], *rest], results(plain, widened([tail, *parameters]), dy))
    assert dx[:-TAIL].amin() == dx[:-TAIL].amax() == 0


@pytest.mark.parametrize("form", ["stacks", "routed", "sum"])
def test_a_large_weight(name, form):
    stacks, tail = PAST // (128 * 128), torch.randn(3, 128, 128)
    x = torch.randn(8, 1, 128)
    options = {"stacks": {}, "routed": {"stack_subset": [-1, -3]}, "sum": {"reduce": "sum"}}[form]
    plain = functools.partial(stacked_loop, **options)
    dy = torch.randn_like(plain(x, tail))
    whole_dy = _ending_in(dy.transpose(0, 1), stacks).transpose(0, 1) if form == "stacks" else dy
    ours = functools.partial(stacked_linear, **options)
    y, dx, dweight = results(ours, (x, _ending_in(tail, stacks)), whole_dy)
    found = y[:, -3:] if form == "stacks" else y, dx, dweight[-3:]
    _assert_close(found, results(plain, widened([x, tail]), dy))


def test_a_wide_result_of_a_reduction():
    rows, x, weight = PAST // 1024, torch.randn(TAIL, 2, 4), torch.randn(1024, 4)
    with linstack.use_backend("cpu"):
        y = stacked_linear(_ending_in(x, rows), weight, reduce="logsumexp")
    _assert_close([y[-TAIL:]], [stacked_loop(x.double(), weight.double(), reduce="logsumexp")])
