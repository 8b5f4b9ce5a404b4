"""What is particular to `reduce=`. tests/backends/test_values.py has its ordinary values."""

import functools
import itertools
import math
import os
import subprocess

import pytest
import torch
from torch.testing import assert_close

import linstack
from linstack._backends.aten import chunked
from linstack.functional import stacked_linear
from tests.support import (
    ROOT,
    SAVED_LAYOUTS,
    assert_as_accurate_as_torch,
    peak_bytes,
    results,
    saved_as,
    stacked_loop,
    threads,
)

logsumexp = functools.partial(stacked_linear, reduce="logsumexp")
plain_logsumexp = functools.partial(stacked_loop, reduce="logsumexp")


@pytest.mark.parametrize("scale", [1, 100, 2500])
def test_large_logits(backend_or_tile, scale):
    randn = backend_or_tile.randn
    operands = randn(8, 4, 16) * scale, randn(1001, 16), randn(1001)
    assert_as_accurate_as_torch(logsumexp, plain_logsumexp, operands)


@pytest.mark.parametrize(
    "rows", [70, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 5))]
)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(130, 300), (3, 2), (9, 5)])
def test_the_shares_of_enormous_logits_still_sum_to_one(backend, rows, shared, inputs, outputs):
    x, bias = backend.randn(rows, 6, inputs) * 1e10, backend.randn(6, outputs)
    weight = backend.randn((outputs, inputs) if shared else (6, outputs, inputs))
    with threads(3):
        *_, bias_grad = results(logsumexp, (x, weight, bias), x.new_ones(rows, outputs))
    assert_close(bias_grad.sum(0), x.new_full((outputs,), rows))


@pytest.mark.parametrize("layout", SAVED_LAYOUTS)
def test_enormous_logits_that_were_saved_in_another_layout(backend, layout):
    x, bias = backend.randn(5, 1, 130) * 1e10, backend.randn(6, 300)
    with saved_as(layout):
        operands = x, backend.randn(6, 300, 130), bias
        *_, bias_grad = results(logsumexp, operands, x.new_ones(5, 300))
    assert_close(bias_grad.sum(0), x.new_full((300,), 5))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("weight_shape", [(3, 70, 300), (70, 300), (3, 2, 70), (3, 70, 2)], ids=str)
@pytest.mark.parametrize("subset", [None, [1, 0, 1, -1]], ids=str)
@pytest.mark.parametrize("stacks", [None, [2, 0, 2]], ids=str)
def test_a_transposed_weight(backend_or_tile, reduce, weight_shape, subset, stacks):
    randn, options = backend_or_tile.randn, {"output_subset": subset, "stack_subset": stacks}
    operands = randn(100, 3, weight_shape[-2]), randn(weight_shape).mT, randn(3, weight_shape[-1])
    with threads(3):
        assert_as_accurate_as_torch(
            functools.partial(stacked_linear, reduce=reduce, **options),
            functools.partial(stacked_loop, reduce=reduce, **options),
            operands,
        )


def test_every_mixture_of_special_values(backend_or_tile):
    values = [0, 1, -200, 3e38, -3e38, math.inf, -math.inf, math.nan]
    bias = torch.tensor(list(itertools.product(values, repeat=3))).T.to(backend_or_tile.device)
    y = logsumexp(bias.new_zeros(2, 3, 8), bias.new_ones(bias.shape[1], 8), bias)
    assert_close(y, bias.logsumexp(0).expand(2, -1), equal_nan=True)


def test_exp_and_log_are_accurate_over_their_whole_range(backend_or_tile):
    gaps = torch.linspace(-44, 0, 3000).to(backend_or_tile.device)
    bias = torch.stack([torch.zeros_like(gaps), gaps])
    operands = gaps.new_zeros(1, 2, 1), gaps.new_zeros(3000, 1), bias
    y, _, _, shares = results(logsumexp, operands, gaps.new_ones(1, 3000))
    assert_close(y[0].double(), bias.double().logsumexp(0), rtol=0, atol=2.5e-7)
    # Subtracting the total from a gap rounds it, and exp magnifies that by the gap.
    assert ((shares / bias.double().softmax(0) - 1).abs() < 1.5e-7 * (3 - bias)).all()


@pytest.mark.parametrize("bias_shape", [(1001,), (4, 1001)])
def test_an_output_masked_by_its_bias_makes_no_gradient_nan(backend, bias_shape):
    x, weight, bias = backend.randn(8, 4, 16), backend.randn(1001, 16), backend.randn(bias_shape)
    dy = backend.randn(8, 1001)
    bias[..., 0] = -math.inf
    y, *gradients = results(logsumexp, (x, weight, bias), dy)
    assert y[:, 0].isneginf().all()
    assert all(gradient.isfinite().all() for gradient in gradients)

    dy[:, 0] = 0  # as a softmax over the outputs would send back
    y, dx, dweight, dbias = results(logsumexp, (x, weight, bias), dy)
    without = results(plain_logsumexp, (x, weight[1:], bias[..., 1:]), dy[:, 1:])
    assert_close([y[:, 1:], dx, dweight[1:], dbias[..., 1:]], without, atol=2e-4, rtol=1e-4)
    assert not dweight[0].any()


@pytest.mark.parametrize("reduce", ["sum", "mean", "logsumexp"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 5)])
def test_leading_dimensions_and_an_activation_in_place(backend, reduce, leading):
    operands = backend.randn(*leading, 3, 4), backend.randn(3, 5, 4), backend.randn(3, 5)
    assert_as_accurate_as_torch(
        lambda *operands: stacked_linear(*operands, reduce=reduce).tanh_(),
        lambda *operands: stacked_loop(*operands, reduce=reduce).tanh(),
        operands,
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "logsumexp"])
@pytest.mark.parametrize("weight_shape", [(3, 5, 4), (5, 4)])
@pytest.mark.parametrize("bias_shape", [(3, 5), (5,)])
def test_a_reduction_of_nothing_has_no_gradient(backend, reduce, weight_shape, bias_shape):
    subset = None if len(weight_shape + bias_shape) == 3 else []
    function = functools.partial(stacked_linear, stack_subset=subset, reduce=reduce)
    operands = backend.randn(2, 0, 4), backend.randn(weight_shape), backend.randn(bias_shape)
    y, *gradients = results(function, operands, backend.randn(2, 5))
    assert_close(y, getattr(torch, reduce)(y.new_empty(2, 0, 5), 1), equal_nan=True)
    assert_close(gradients, [torch.zeros_like(operand) for operand in operands], rtol=0, atol=0)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_one_input_is_multiplied_once(kernel_calls, reduce):
    operands = torch.randn(7, 1, 20), torch.randn(6, 30, 20), torch.randn(6, 30)
    pair = [functools.partial(f, reduce=reduce) for f in (stacked_linear, stacked_loop)]
    assert_as_accurate_as_torch(*pair, operands)
    assert [(call.name, call.op.groups) for call in kernel_calls] == [
        ("forward", 1),
        ("backward", 1),
    ]


@pytest.mark.slow
def test_a_wide_logsumexp_has_tasks_for_many_threads(tmp_path):
    sources = ROOT / "tests" / "arguments" / "count_tasks.cpp", ROOT / "csrc" / "schedule.cpp"
    compiler, program = os.environ.get("CXX", "c++"), tmp_path / "count_tasks"
    subprocess.run([compiler, "-std=c++17", *sources, "-o", program], check=True)
    for count in (2, 24, 48, 96):
        tasks = int(subprocess.check_output([program, str(count)]))
        assert tasks / (math.ceil(tasks / count) * count) > 0.85  # the share of busy threads


@pytest.mark.parametrize(
    ("x_shape", "index"), [((6, 4), [0, 1, 2, 0, 1, 2]), ((6, 3, 4), 1), ((4,), [0, 1])]
)
def test_the_batch_is_never_folded(x_shape, index):
    with pytest.raises(ValueError, match="needs a stack dimension"):
        linstack.StackedLinearLayer(3, 4, 5)(torch.randn(x_shape), stack_subset=index, reduce="sum")


def test_an_unknown_reduction():
    with pytest.raises(ValueError, match="got 'max'"):
        linstack.StackedLinearLayer(3, 4, 5)(torch.randn(2, 3, 4), reduce="max")


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("routed", [False, True])
def test_many_chunks_in_both_directions(backend, monkeypatch, reduce, shared, routed):
    for name in ("_CHUNK_CPU", "_CHUNK_ACCELERATOR"):
        monkeypatch.setattr(chunked, name, 1)
    randn = backend.randn
    operands = randn(140, 3, 8), randn((300, 8) if shared else (3, 300, 8)), randn(3, 300)
    options = {"reduce": reduce, "stack_subset": torch.randint(3, (140, 3)) if routed else None}
    pair = [functools.partial(f, **options) for f in (stacked_linear, stacked_loop)]
    for dtype in [torch.float32] + [torch.bfloat16] * (backend.name != "cpu"):
        assert_as_accurate_as_torch(*pair, [t.to(dtype) for t in operands])


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("shared", [False, True])
def test_the_wide_tensor_never_exists(backend, reduce, shared):
    if backend.name == "reference" or backend.is_interpreted:
        pytest.skip("the reference is the plain formula, and the interpreter is too slow")
    if backend.is_gpu and backend.name != "triton":
        pytest.skip(
            "it does exist where a card has room: tests/backends/test_accelerators.py has the rest"
        )
    rows, stacks, outputs = 128, 128, 32000 if backend.device == "cuda" else 4000
    x, dy = backend.randn(rows, stacks, 2), backend.randn(rows, outputs)
    weight = backend.randn((outputs, 2) if shared else (stacks, outputs, 2))
    function = functools.partial(stacked_linear, reduce=reduce)
    peak = peak_bytes(lambda: results(function, (x, weight), dy), backend.device)
    assert peak < 4 * rows * stacks * outputs / 4


@pytest.mark.parametrize("way", ["shared weight", "shared input", "gates", "ignored", "autocast"])
def test_float16_is_finite_where_the_plain_result_is(backend, way):
    if backend.name == "cpu":
        pytest.skip("the kernel takes no float16")
    large, small = backend.randn(2, 128, 8) + 1000, backend.randn(5, 8) / 1000
    x, weight, options = large, small, {"reduce": "sum"}
    if way == "shared input":
        x, weight = small[:, None], large.transpose(0, 1)
    expected = (x.double().unsqueeze(-2) * weight.double()).sum((-1, -3))
    if way == "gates":
        options["gates"], expected = torch.full_like(x[..., 0], 100), 100 * expected / 8
        weight = weight / 8
    elif way == "ignored":
        weight, index = torch.ones_like(small).div(8).expand(2, -1, -1), torch.arange(128) % 4 - 1
        options = {"reduce": "mean", "stack_subset": index.clamp(max=1), "ignore_index": -1}
        expected = torch.full_like(expected, 1000)
    x, weight = (t if way == "autocast" else t.half() for t in (x, weight))
    with torch.autocast(backend.device, torch.float16, enabled=way == "autocast"):
        y = stacked_linear(x, weight, **options)
    assert y.dtype == torch.float16
    assert (y - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("through_data", [False, True])
def test_the_bias_may_change_between_the_passes(backend, reduce, through_data):
    x, weight, bias = (backend.randn(s).requires_grad_() for s in ((6, 3, 4), (3, 20, 4), (3, 20)))
    expected = torch.autograd.grad(stacked_loop(x, weight, bias, reduce=reduce).sum(), (x, bias))
    y = stacked_linear(x, weight, bias, reduce=reduce)
    (bias.data if through_data else bias.detach()).normal_()
    assert_close(torch.autograd.grad(y.sum(), (x, bias)), expected, atol=1e-4, rtol=1e-4)
