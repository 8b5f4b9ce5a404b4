"""`stack_subset`, `output_subset` and `member`, in all their forms."""

import functools

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from linstack import BatchLinear, StackedLinearLayer
from linstack.functional import batch_linear, stacked_linear
from tests.support import (
    assert_as_accurate_as_torch,
    peak_bytes,
    rank_one_formula,
    results,
    stacked_loop,
)

# Each form of index into 5, with the positions that it stands for.
FORMS = {
    "unsorted, repeated, negative": (tensor([3, 0, 3, -1]), [3, 0, 3, 4]),
    "int32": (tensor([4, 1], dtype=torch.int32), [4, 1]),
    "strided": (tensor([4, 9, 1, 9])[::2], [4, 1]),
    "empty": (tensor([], dtype=torch.long), []),
    "mask": (tensor([True, False, False, True, True]), [0, 3, 4]),
    "list": ([2, -5], [2, 0]),
    "empty list": ([], []),
    "list as a mask": ([False, True, False, False, True], [1, 4]),
    "tuple": ((1, 0, 2), [1, 0, 2]),
    "range": (range(4, 0, -2), [4, 2]),
    "slice": (slice(1, None, 2), [1, 3]),
    "array": (np.array([0, 2, 4])[::-1], [4, 2, 0]),
    "array as a mask": (np.arange(5) > 2, [3, 4]),
}


def _check(backend, x_shape, name, index, positions):
    operands = backend.randn(x_shape), backend.randn(5, 5, 3), backend.randn(5, 5)
    positions = tensor(positions, dtype=torch.long, device=backend.device)
    assert_as_accurate_as_torch(
        functools.partial(stacked_linear, **{name: index}),
        functools.partial(stacked_loop, **{name: positions}),
        operands,
    )


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_stack_subset(backend, form):
    index, positions = FORMS[form]
    _check(backend, (7, len(positions), 3), "stack_subset", index, positions)
    _check(backend, (7, 1, 3), "stack_subset", index, positions)


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_output_subset(backend, form):
    _check(backend, (7, 5, 3), "output_subset", *FORMS[form])


@pytest.mark.parametrize(
    ("x_shape", "index"),
    [
        ((3,), 2),
        ((4, 2, 3), -2),
        ((4, 3), [1, 4, 4, 0]),
        ((3,), [[1, 4], [4, 0]]),
        ((2, 6, 3), [[1], [3]]),
        ((6, 2, 2, 3), [[1, 4], [4, 0]]),
        ((0, 2, 3), [1, 2]),
    ],
)
def test_stack_subset_broadcasts_with_the_rows(backend, x_shape, index):
    _check(backend, x_shape, "stack_subset", index, index)


BAD = {
    "too large": tensor([0, 5]),
    "too small": [-6, 0],
    "floats": tensor([0.0, 1.0]),
    "list of floats": [0.5, 1],
    "short mask": tensor([True, True]),
    "text": "ab",
    "ragged": [[0], [1, 2]],
}


@pytest.mark.parametrize("name", ["stack_subset", "output_subset", "member"])
@pytest.mark.parametrize("kind", BAD)
def test_bad_indices(backend, name, kind):
    layer = BatchLinear(3, 5, 5) if name == "member" else StackedLinearLayer(5, 3, 5)
    x = backend.randn(2, 5 if name == "output_subset" else 2, 3)
    # An index that poses as being on a GPU is left to torch to check.
    with pytest.raises(IndexError, match=None if backend.is_posed else name):
        layer.to(backend.device)(x, **{name: BAD[kind]})


@pytest.mark.parametrize("index", [tensor(1), tensor([[0, 1]])])
def test_output_subset_has_one_dimension(index):
    with pytest.raises(NotImplementedError, match="one dimension"):
        StackedLinearLayer(2, 3, 4)(torch.randn(1, 2, 3), index)


def test_what_was_not_selected_gets_exactly_zero(backend):
    outputs = torch.randperm(2000)[:400]
    outputs[-1] = outputs[0]
    options = {"output_subset": outputs, "stack_subset": tensor([6, 1, 6])}
    operands = backend.randn(9, 3, 32), backend.randn(8, 2000, 32), backend.randn(8, 2000)
    function = functools.partial(stacked_linear, **options)
    assert_as_accurate_as_torch(function, functools.partial(stacked_loop, **options), operands)
    _, _, dweight, dbias = results(function, operands, backend.randn(9, 3, 400))
    selected = torch.zeros(8, 2000, dtype=torch.bool)
    selected[tensor([[1], [6]]), outputs] = True
    assert torch.equal(dweight.any(2).cpu(), selected)
    assert torch.equal(dbias.bool().cpu(), selected)


@pytest.mark.parametrize("rows", [4, 600])
def test_an_index_changed_after_the_call_changes_no_gradient(backend, rows):
    x, weight, index = backend.randn(rows, 3), backend.randn(5, 2, 3), torch.arange(rows) % 2
    y = stacked_linear(x, weight.requires_grad_(), stack_subset=index)
    index.fill_(4)
    assert torch.autograd.grad(y.sum(), weight)[0].any(2).any(1).tolist() == [1, 1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_shape", "x_shape", "index_shape"),
    [((8, 256, 256), (4096, 2, 256), (4096, 2)), ((32, 100, 100), (512, 16, 100), (16,))],
)
def test_no_weight_is_copied_for_each_row(backend, weight_shape, x_shape, index_shape):
    if backend.name == "reference" or backend.is_interpreted:
        pytest.skip("the reference gathers the weights, and the interpreter is too slow")
    operands, dy = (backend.randn(x_shape), backend.randn(weight_shape)), backend.randn(x_shape)
    index = torch.randint(weight_shape[0], index_shape)
    function = functools.partial(stacked_linear, stack_subset=index)
    # A GPU also pads the rows to whole tiles, and copies a weight for each tile.
    most = (96 if backend.is_gpu else 64) << 20
    assert peak_bytes(lambda: results(function, operands, dy), backend.device) < most
    assert_as_accurate_as_torch(
        function, functools.partial(stacked_loop, stack_subset=index), operands
    )


@pytest.mark.parametrize("member", [2, -1, np.int64(1), tensor(0), [2, 0, 2, -3], tensor([1] * 4)])
@pytest.mark.parametrize("x_shape", [(4, 5), (4, 2, 3, 5)])
def test_forms_of_member(backend, member, x_shape):
    randn = backend.randn
    operands = randn(x_shape), randn(6, 5), randn(3, 5), randn(3, 6), randn(3, 6)
    pair = (functools.partial(f, member=member) for f in (batch_linear, rank_one_formula))
    assert_as_accurate_as_torch(*pair, operands)


def test_member_reaches_a_hooked_child():
    layer, x, member = BatchLinear(5, 6, 3), torch.randn(4, 5), [2, 2, 0, 1]
    expected = layer(x, member=member)
    layer.linear.register_forward_hook(lambda *_: None)
    assert_close(layer(x, member=member), expected)


def test_member_errors():
    with pytest.raises(RuntimeError, match=r"shape \(4,\).*got \(3,\)"):
        BatchLinear(5, 6, 3)(torch.randn(4, 5), member=[0, 1, 2])
    with pytest.raises(ValueError, match="member_dim=-2"):
        BatchLinear(5, 6, 3, member_dim=-2)(torch.randn(4, 3, 5), member=0)


def test_stack_subset_needs_a_stack_axis():
    with pytest.raises(ValueError, match="stack axis"):
        stacked_linear(torch.randn(2, 1, 3), torch.randn(4, 3), torch.randn(4), stack_subset=[0])
