"""A logsumexp that keeps its terms for the backward pass, as DRVI's head does."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from linstack._accelerate.layers import stacked_in
from linstack._backends import kept_terms
from linstack.functional import stacked_linear
from tests.backends.test_values import Problem, flags
from tests.support import SAVED_LAYOUTS, plans_behind, results, saved_as, stacked_loop, threads

keeping = functools.partial(stacked_in, None, reduce="logsumexp", keeps_terms=True)
recomputing = functools.partial(stacked_linear, reduce="logsumexp")


def _keeps(y):
    return any(isinstance(plan, kept_terms.KeptTermsPlan) for plan in plans_behind(y))


def _operands(shared=False):
    weight = torch.randn(300, 40) if shared else torch.randn(5, 300, 40)
    return torch.randn(70, 5, 40), weight, torch.randn(5, 300)


def test_drawn_shapes(cpu_tile, monkeypatch, record_property):
    monkeypatch.setattr(kept_terms, "_FEWEST_INPUTS", 1)

    @given(st.data())
    def check(data):
        p = Problem(data, cpu_tile)
        x = p.tensor(p.rows, p.groups if p.draw(flags()) else 1, p.inputs)
        formula = functools.partial(stacked_loop, reduce="logsumexp")
        p.check(keeping, formula, (x, *p.stacked_parameters()))
        record_property("drawn", 1)

    check()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layout", SAVED_LAYOUTS)
@pytest.mark.parametrize("count", [1, 3])
def test_the_gradients_are_those_of_recomputing(cpu_tile, shared, layout, count):
    (x, weight, bias), dy = _operands(shared), torch.randn(70, 300)
    bias[:, 7], bias[2, 9] = -math.inf, 1e4
    assert _keeps(keeping(x.requires_grad_(), weight, bias))
    with threads(count), saved_as(layout):
        kept, recomputed = (results(f, (x, weight, bias), dy) for f in (keeping, recomputing))
    torch.testing.assert_close(kept, recomputed, rtol=1e-5, atol=1e-4)


def test_the_result_may_change_and_the_backward_pass_repeat(cpu_backend):
    x, weight, bias = _operands()
    y = keeping(x.requires_grad_(), weight, bias)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert y.untyped_storage().nbytes() == y.nbytes
    assert torch.equal(*torch.autograd.grad(y.add_(5).sum(), x), *expected)


@pytest.mark.parametrize(("spare_bytes", "keeps"), [(0, True), (-1, False)])
def test_past_the_cap_it_keeps_nothing(cpu_backend, monkeypatch, spare_bytes, keeps):
    monkeypatch.setattr(kept_terms, "MOST_KEPT_BYTES", 4 * 70 * 5 * 300 + spare_bytes)
    x, weight, bias = _operands()
    assert _keeps(keeping(x.requires_grad_(), weight, bias)) == keeps
    assert not _keeps(recomputing(x, weight, bias))
