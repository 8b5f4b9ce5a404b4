"""What is particular to the Triton backend. It also runs every test that takes `backend`."""

import functools
import json
import os

import pytest
import torch
from torch.testing import assert_close

import linstack
from linstack.functional import batch_linear, stacked_linear

from .support import (
    assert_as_accurate_as_torch,
    rank_one_formula,
    results,
    run_python,
    stacked_loop,
    widened,
)

pytestmark = pytest.mark.skipif("triton" not in linstack.backends(), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}
LAUNCHES = {
    "routed": ["_sort", "_product", "_product", "_outer_product", "_add_up"],
    "rank-1": ["_product", "_product", "_outer_product", "_add_up"],
    "logsumexp": ["_reduction", "_reduction"],
}


def _job(form, device, rows=40, width=32):
    """A function, the same as a plain formula, its operands, and a gradient for its output."""

    def randn(*shape):
        return torch.randn(shape, device=device)

    x, weight, bias = randn(rows, 4, width), randn(4, width, width) / width**0.5, randn(4, width)
    if form == "rank-1":
        pair, operands = (batch_linear, rank_one_formula), (x, weight[0], *randn(3, 4, width))
        options = {"member_dim": -2}
    else:
        pair, operands = (stacked_linear, stacked_loop), (x, weight, bias)
        index = torch.randint(4, (rows, 4), device=device)
        options = {"stack_subset": index} if form == "routed" else {"reduce": form}
    ours, plain = (functools.partial(function, **options) for function in pair)
    return ours, plain, operands, torch.randn_like(plain(*operands))


@pytest.fixture
def launches(monkeypatch):
    import triton

    names, interface = [], triton.runtime.KernelInterface
    launcher = interface.__getitem__
    monkeypatch.setattr(
        interface, "__getitem__", lambda k, grid: names.append(k.fn.__name__) or launcher(k, grid)
    )
    return names


@pytest.mark.parametrize("form", LAUNCHES)
def test_the_kernels_are_launched(triton_backend, launches, form):
    ours, _, operands, dy = _job(form, triton_backend.device)
    results(ours, operands, dy)
    assert launches == LAUNCHES[form]


def test_a_dtype_that_it_cannot_run_raises(triton_backend):
    x = triton_backend.randn(2, 3, 4).double()
    with pytest.raises(RuntimeError, match=r"got torch\.float64"):
        stacked_linear(x, x[0])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["routed", "rank-1"])
def test_rows_shared_among_programs(triton_backend, form):
    ours, plain, operands, _ = _job(form, triton_backend.device, rows=1100, width=8)
    assert_as_accurate_as_torch(ours, plain, operands)


def test_routed_rows_sorted_by_torch(triton_backend, monkeypatch, launches):
    monkeypatch.setattr("linstack._backends.triton.sort._MOST_ROWS", 0)
    ours, plain, operands, _ = _job("routed", triton_backend.device)
    assert_as_accurate_as_torch(ours, plain, operands)
    assert launches == LAUNCHES["routed"][1:]


def test_more_members_than_programs(triton_backend, monkeypatch):
    monkeypatch.setattr("linstack._backends.triton.outer._PROGRAMS", 2)
    ours, plain, operands, _ = _job("rank-1", triton_backend.device)
    assert_as_accurate_as_torch(ours, plain, operands)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.thorough), 90])
def test_every_kernel_compiles_once_and_fits_in_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    report = json.loads(run_python("-m", "tests.compile_kernels", capability, env=environment))
    names, sizes = zip(*report["kernels"], strict=True)
    assert set(names) == {name for names in LAUNCHES.values() for name in names}
    assert max(sizes) <= SHARED_MEMORY[capability]
    assert report["recompiled"] == 0


@needs_gpu
@pytest.mark.parametrize("form", LAUNCHES)
@pytest.mark.parametrize("rows", [8, 140_000])
def test_auto_picks_it_only_where_it_was_measured_faster(launches, form, rows):
    ours, plain, operands, _ = _job(form, "cuda", rows, 128)
    assert_as_accurate_as_torch(ours, plain, operands)
    is_measured = torch.cuda.get_device_capability() == (9, 0)
    assert bool(launches) == (is_measured and rows > 8 and form != "rank-1")


@needs_gpu
@pytest.mark.parametrize("form", LAUNCHES)
def test_results_repeat_bit_for_bit(triton_backend, form):
    ours, _, operands, dy = _job(form, "cuda", rows=5000, width=128)
    assert_close(results(ours, operands, dy), results(ours, operands, dy), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("form", LAUNCHES)
def test_capture_in_a_cuda_graph(triton_backend, form):
    """Capture fails on any wait for the host, and on any launch outside the current stream."""
    ours, plain, operands, dy = _job(form, "cuda")
    results(ours, operands, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(ours, operands, dy)
    operands[0].normal_()
    if form == "routed":
        ours.keywords["stack_subset"].random_(4)
    graph.replay()
    assert_close(captured, results(plain, operands, dy), atol=1e-4, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize("form", LAUNCHES)
def test_tf32_follows_torchs_setting(triton_backend, form):
    ours, plain, operands, _ = _job(form, "cuda", width=128)
    exact, errors = plain(*widened(operands)), {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (ours(*operands) - exact).norm() / exact.norm()
    assert errors["highest"] < 3e-7
    assert 1e-5 < errors["high"] < 3e-3


@needs_gpu
@pytest.mark.parametrize("form", ["routed", "rank-1", "logsumexp"])
def test_more_than_two_to_the_31_elements(triton_backend, form):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    rows = (1 << 31) // (4 * 128) + 100
    ours, plain, (tail, *parameters), dy_tail = _job(form, "cuda", 100, 128)
    tail, dy_tail, *parameters = (t.half() for t in (tail, dy_tail, *parameters))
    expected = results(plain, widened([tail, *parameters]), dy_tail)
    x, dy = (t.new_zeros(rows, *t.shape[1:]) for t in (tail, dy_tail))
    x[-100:], dy[-100:] = tail, dy_tail
    if form == "routed":
        index = ours.keywords["stack_subset"]
        ours.keywords["stack_subset"] = torch.cat([index.new_zeros(rows - 100, 4), index])
    y, dx, *rest = results(ours, (x, *parameters), dy)
    for got, want in zip([y[-100:], dx[-100:], *rest], expected, strict=True):
        assert (got - want).norm() < 3e-3 * want.norm()
