"""`gates`, `ignore_index`, and an index that is the same along a dimension."""

import functools
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import linstack
from linstack.functional import stacked_linear
from tests.backends import test_values
from tests.backends.test_values import flags
from tests.support import peak_bytes, results, stacked_loop

# These add Python to calls that test_values.py draws, so fewer problems will do.
on_drawn_problems = functools.partial(test_values.on_drawn_problems, share=4)


def formula(x, weight, bias, gates=None, *, stack_subset=None, ignore_index=None, reduce=None):
    ignored = None if ignore_index is None else stack_subset == ignore_index
    index = stack_subset if ignored is None else stack_subset.masked_fill(ignored, 0)
    y = stacked_loop(x, weight, bias, stack_subset=index)
    y = y if ignored is None else y.masked_fill(ignored.unsqueeze(-1), 0)
    y = y if gates is None else y * gates.unsqueeze(-1)
    if ignored is not None and reduce in ("mean", "logsumexp"):
        # A row without terms has no finite result, and `gated` makes that a zero too.
        kept = ~ignored.expand(y.shape[:-1]).unsqueeze(-1)
        counts = kept.sum(-2)
        if reduce == "mean":
            return y.sum(-2) / counts.clamp(min=1)
        y = y.masked_fill(~kept & (counts > 0).unsqueeze(-2), -math.inf).logsumexp(-2)
        return y.masked_fill(counts == 0, 0)
    return y if reduce is None else getattr(torch, reduce)(y, -2)


def gated(x, weight, bias, gates=None, **options):
    y = stacked_linear(x, weight, bias, gates=gates, **options)
    if "ignore_index" in options and options.get("reduce") in ("mean", "logsumexp"):
        is_empty = (options["stack_subset"] == options["ignore_index"]).all(-1, keepdim=True)
        return y.masked_fill(is_empty, 0)
    return y


def _with_ignored(p, index):
    ignore_index = p.draw(st.sampled_from([-1, p.groups, -100]), "ignore_index")
    is_ignored = torch.rand(index.shape) < p.draw(st.sampled_from([0.3, 0.3, 1]))
    index = index.masked_fill(is_ignored.to(index.device), ignore_index)
    return {"stack_subset": index, "ignore_index": ignore_index}


@pytest.mark.parametrize("variant", ["stacks", "routed", "ignored"])
@on_drawn_problems
def test_gates(p, variant):
    terms = p.groups if variant == "stacks" else p.draw(st.integers(1, 3))
    x = p.tensor(p.rows, terms if p.draw(flags()) else 1, p.inputs)
    gates = p.tensor(*p.draw(st.sampled_from([(p.rows, terms)] * 3 + [(terms,), (p.rows, 1)])))
    options = {}
    if variant != "stacks":
        index = p.index(p.rows, terms) if p.draw(flags()) else p.index(terms)
        options = _with_ignored(p, index) if variant == "ignored" else {"stack_subset": index}
    parameters = p.stacked_parameters(may_share_all=variant == "stacks" and x.shape[1] == terms)
    p.check(gated, formula, (x, *parameters, gates), reduce="sum", **options)


@pytest.mark.parametrize("variant", [None, "sum", "mean", "logsumexp"])
@on_drawn_problems
def test_ignored_rows(p, variant):
    x = p.tensor(p.rows, 2 if p.draw(flags()) else 1, p.inputs)
    options = _with_ignored(p, p.index(p.rows, 2))
    p.check(gated, formula, (x, *p.stacked_parameters(False)), reduce=variant, **options)


@pytest.mark.parametrize("variant", ["plain", "ignored"])
@on_drawn_problems
def test_an_index_that_is_the_same_along_some_dimensions(p, variant):
    leading = p.draw(st.permutations([p.rows // 4 + 1, 3, p.draw(st.integers(1, 2))]))
    index = p.index(*[size if p.draw(st.booleans()) else 1 for size in leading])
    options = _with_ignored(p, index) if variant == "ignored" else {"stack_subset": index}
    if p.draw(st.booleans(), "expanded"):
        options["stack_subset"] = options["stack_subset"].expand(leading)
    x = p.tensor(*[size if p.draw(flags()) else 1 for size in leading], p.inputs)
    p.check(gated, formula, (x, *p.stacked_parameters(False)), **options)


@pytest.mark.parametrize("shape", [(5, 1), (7,), ()])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_such_an_index_is_sorted_once_for_the_dimension(kernel_calls, shape, is_expanded):
    layer, x, index = (
        linstack.StackedLinearLayer(3, 4, 6),
        torch.randn(5, 7, 4),
        torch.randint(3, shape),
    )
    layer(x, stack_subset=torch.randint(3, (5, 7)))  # It has the shape of the expanded index.
    y = layer(x, stack_subset=index.expand(5, 7) if is_expanded else index)
    assert_close(y, stacked_loop(x, layer.weight, layer.bias, stack_subset=index))
    assert len(y.grad_fn.next_functions[0][0].routing.index) == index.numel()


@pytest.mark.parametrize(
    "options", [{}, {"reduce": "sum"}, {"reduce": "sum", "gates": True}], ids=str
)
@pytest.mark.parametrize("outputs", [1, 20])
def test_nothing_in_an_ignored_row_reaches_a_result(backend, options, outputs):
    index = torch.tensor([[0, 3], [3, 3], [2, 0]], device=backend.device)
    x, weight, bias = (backend.randn(shape) for shape in ((3, 2, 8), (3, outputs, 8), (3, outputs)))
    gates = backend.randn(3, 2) if "gates" in options else None
    call = functools.partial(
        gated, stack_subset=index, ignore_index=3, reduce=options.get("reduce")
    )
    dy = torch.ones_like(call(x, weight, bias, gates))
    before = results(call, (x, weight, bias, gates), dy)
    x[index == 3] = math.nan
    if gates is not None:
        gates[index == 3] = math.inf
    assert_close(results(call, (x, weight, bias, gates), dy), before)
    assert not before[0][1].any()
    assert not before[1][1].any()


@pytest.mark.parametrize("reduce", ["sum", "mean", "logsumexp"])
@pytest.mark.parametrize("index", [[[0, -1, 2], [-1, -1, -1], [1, 1, -1]], [[0], [-1], [2]]])
def test_a_reduction_is_as_if_the_ignored_picks_were_absent(backend, reduce, index):
    layer = linstack.StackedLinearLayer(3, 4, 5, device=backend.device)
    x, index = backend.randn(3, 3, 4).requires_grad_(), torch.tensor(index, device=backend.device)
    rows = [
        layer(row[None, picks >= 0], stack_subset=picks[picks >= 0], reduce=reduce)
        for row, picks in zip(x, index.expand(3, 3), strict=True)
    ]
    found, expected = (
        [y, *torch.autograd.grad(y, [x, *layer.parameters()], torch.ones_like(y))]
        for y in (layer(x, stack_subset=index, reduce=reduce, ignore_index=-1), torch.cat(rows))
    )
    assert_close(found, expected, equal_nan=True)
    assert all(gradient.isfinite().all() for gradient in found[1:])


def test_the_kernel_never_reads_an_ignored_row(cpu_backend):
    """So it costs nothing. Had it run on some stack, that stack's NaN would have come out."""
    weight, index = torch.full((2, 30, 8), math.nan), torch.full((40, 2), -1)
    options = {"stack_subset": index, "ignore_index": -1, "reduce": "sum"}
    found = results(
        functools.partial(gated, **options),
        (torch.ones(40, 2, 8), weight, None),
        torch.ones(40, 30),
    )
    assert not any(tensor.any() for tensor in found)


@pytest.mark.parametrize("is_routed", [False, True])
def test_the_gated_terms_never_exist(is_routed):
    layer, x = linstack.StackedLinearLayer(16, 16, 1024), torch.randn(512, 1, 16).requires_grad_()
    gates = torch.rand(512, 16, requires_grad=True)
    index = torch.randint(17, (512, 16)) if is_routed else None
    options = {"stack_subset": index, "ignore_index": 16} if is_routed else {}
    peak = peak_bytes(
        lambda: layer(x, reduce="sum", gates=gates, **options).sum().backward(), "cpu"
    )
    assert peak < 512 * 16 * 1024 * 4 / 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gates_of_another_dtype_than_the_layer(dtype):
    layer, x = linstack.StackedLinearLayer(3, 4, 5, dtype=dtype), torch.ones(2, 1, 4, dtype=dtype)
    gates = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    y = layer(x, reduce="sum", gates=gates)
    assert y.dtype == dtype
    assert_close(
        torch.autograd.grad(y.sum(), gates)[0], layer(x).sum(-1).double(), atol=0.03, rtol=0
    )


@pytest.mark.parametrize("index", [[0, 1, 2], slice(None), torch.tensor([True] * 3)], ids=str)
def test_every_form_of_index_can_be_ignored(index):
    layer, x = linstack.StackedLinearLayer(3, 4, 5), torch.randn(2, 3, 4)
    y = layer(x, [4, 0], index, ignore_index=1)
    assert_close(y, layer(x, [4, 0]) * torch.tensor([[1], [0], [1]]))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gates": torch.ones(2, 3)}, ValueError, "got reduce=None"),
        ({"gates": torch.ones(2, 3), "reduce": "mean"}, ValueError, "got reduce='mean'"),
        ({"gates": [1.0] * 3, "reduce": "sum"}, TypeError, "gates to be a tensor, got list"),
        ({"gates": torch.ones(2, 2), "reduce": "sum"}, RuntimeError, r"\(2, 3\).*got \(2, 2\)"),
        ({"gates": torch.ones(4, 2, 3), "reduce": "sum"}, RuntimeError, r"got \(4, 2, 3\)"),
        ({"gates": torch.ones(3, device="meta"), "reduce": "sum"}, RuntimeError, "on meta"),
        ({"ignore_index": -1}, ValueError, "needs a stack_subset"),
        ({"ignore_index": 1.5, "stack_subset": [0]}, TypeError, "got 1.5"),
        ({"ignore_index": 3, "stack_subset": [0, 3, 4]}, IndexError, "does not fit the 3"),
        ({"ignore_index": -1, "stack_subset": [0, 3, -1]}, IndexError, "does not fit the 3"),
        ({"ignore_index": 3, "stack_subset": [0.5]}, IndexError, "integers"),
    ],
)
def test_what_is_wrong_raises(options, error, words):
    with pytest.raises(error, match=words):
        linstack.StackedLinearLayer(3, 4, 5)(torch.randn(2, 1, 4), **options)
