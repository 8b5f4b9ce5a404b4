"""The CPU kernel skips zeros: by lists, and below a head with one output by tables."""

import contextlib
import functools
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from linstack import accelerate
from linstack._backends import cpu
from linstack.functional import batch_linear, stacked_linear
from tests.backends.test_values import LAYOUTS, Problem, flags
from tests.fusing.test_chains import PRODUCTS, assert_matches_its_layers, input_for, mlp
from tests.support import (
    assert_as_accurate_as_torch,
    rank_one_formula,
    results,
    stacked_loop,
    threads,
    widened,
)

SHARES = [0, 0.3, 0.6, 0.8, 0.9, 0.99, 1]
MOSTLY = 0.85  # Every instruction set skips at this share of zeros.


@contextlib.contextmanager
def methods_used():
    before, used = cpu.EXTENSION.sparse_blocks(), set()
    yield used
    used.update(name for name, n in cpu.EXTENSION.sparse_blocks().items() if n > before[name])


def with_zeros(t, share):
    return t * (torch.rand(t.shape) >= share)


def below_a_head(dy, share):
    """A mask times an outer product, for each index of dim 1."""
    return with_zeros(dy[..., :1] * dy[:1], share)


class _Sparse(Problem):
    """Large enough to skip zeros, and with sizes around the edges of blocks, panels and lists."""

    def __init__(self, data, backend):
        super().__init__(data, backend)
        widths = st.sampled_from([33, 57, 64, 97, 104, 128, 131, 200, 256, 259, 520])
        self.rows = self.draw(st.sampled_from([29, 64, 101, 256, 259, 530]), "rows")
        self.groups = self.draw(st.sampled_from([1, 2, 3]), "groups")
        self.inputs, self.outputs = self.draw(widths, "inputs"), self.draw(widths, "outputs")
        if not self.draw(flags(), "not very wide"):
            self.inputs, self.outputs = self.draw(st.permutations([1100, 70]))

    def thinned(self, t, pattern=with_zeros):
        share = torch.full((len(t), *[1] * (t.dim() - 1)), self.draw(st.sampled_from(SHARES)))
        share[: self.draw(st.sampled_from([0, 0, len(t) // 2]), "dense rows")] = 0
        return LAYOUTS[self.draw(st.sampled_from([*LAYOUTS][:-1]))](pattern(t, share))


@pytest.mark.parametrize("form", ["stacks", "routed", "reduced", "rank-1", "member"])
def test_any_share_of_zeros_in_any_layout(cpu_tile, form, record_property):
    @given(st.data())
    def check(data):
        p = _Sparse(data, cpu_tile)
        x, options = torch.randn(p.rows, p.groups if p.draw(flags()) else 1, p.inputs), {}
        if form in ("rank-1", "member"):
            pair, sizes = (batch_linear, rank_one_formula), (p.inputs, p.outputs, p.outputs)
            parameters = p.tensor(p.outputs, p.inputs), *(p.tensor(p.groups, n) for n in sizes)
            options = {"member_dim": -2} if form == "rank-1" else {"member": p.index(p.rows)}
        else:
            pair, parameters = (stacked_linear, stacked_loop), p.stacked_parameters(False)
            if form == "routed":
                options = {"stack_subset": p.index(p.rows, p.groups)}
            elif form == "reduced":
                options = {"reduce": p.draw(st.sampled_from(["sum", "logsumexp"]))}
        pattern = p.draw(st.sampled_from([with_zeros, below_a_head]))
        operands = p.thinned(x), *parameters
        with threads(p.draw(st.sampled_from([1, 2, 5]))):
            assert_as_accurate_as_torch(
                *(functools.partial(f, **options) for f in pair),
                operands,
                [p.draw(flags(), "needs a gradient") for _ in operands],
                lambda dy: p.thinned(dy, pattern),
            )
        record_property("drawn", 1)

    with methods_used() as used:
        check()
    assert "lists" in used


def _layer(kind, rows=256, inputs=256, outputs=256):
    """A function, its formula and its parameters, and then an input and a gradient."""
    x, dy = torch.randn(rows, 2, inputs), torch.randn(rows, 2, outputs)
    if kind == "rank-1":
        pair = [functools.partial(f, member_dim=-2) for f in (batch_linear, rank_one_formula)]
        vectors = torch.randn(2, inputs), torch.randn(2, outputs), torch.randn(2, outputs)
        return *pair, (torch.randn(outputs, inputs), *vectors), x, dy
    weight = torch.randn(2, outputs, inputs)
    weight = weight.mT.contiguous().mT if kind == "transposed" else weight
    return stacked_linear, stacked_loop, (weight, torch.randn(2, outputs)), x, dy


KINDS = ["stacked", "transposed", "rank-1"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("zeros_in", "wanted", "expected"),
    [
        ("nothing", "both", set()),
        ("x", "nothing", {"lists"}),
        ("x", "weight", {"lists"}),
        ("dy", "x", {"lists"}),
        ("dy", "weight", {"lists"}),
        ("dy below a head", "x", {"tables"}),
        ("dy below a head", "weight", {"tables"}),
        ("x as if below a head", "both", set()),
    ],
)
def test_the_values_choose_the_method(cpu_tile, kind, zeros_in, wanted, expected):
    function, _, parameters, x, dy = _layer(kind)
    x = {"x": with_zeros(x, MOSTLY), "x as if below a head": below_a_head(x, 0.1)}.get(zeros_in, x)
    dy = {"dy": with_zeros(dy, MOSTLY), "dy below a head": below_a_head(dy, 0.3)}.get(zeros_in, dy)
    x.requires_grad_(wanted in ("x", "both"))
    parameters[0].requires_grad_(wanted in ("weight", "both"))
    with threads(1):
        with methods_used() as used:
            y = function(x, *parameters)
        if y.requires_grad:
            with methods_used() as used:
                y.backward(dy)
    assert used == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("zeros_in", ["x", "dy"])
def test_skipping_changes_no_bit(cpu_tile, kind, zeros_in):
    function, _, parameters, x, dy = _layer(kind, 300, 523, 270)
    stays = torch.rand((x if zeros_in == "x" else dy).shape) >= MOSTLY

    def with_the_others_at(value):
        given = {"x": x, "dy": dy}
        given[zeros_in] = given[zeros_in].where(stays, value)
        with methods_used() as used:
            return results(function, (given["x"], *parameters), given["dy"])[:3], used

    # The second value is no zero, and yet too small to change a sum.
    (skipping, used), (dense, used_for_dense) = map(with_the_others_at, (0, 1e-30))
    assert (used, used_for_dense) == ({"lists"}, set())
    torch.testing.assert_close(skipping, dense, rtol=0, atol=1e-25)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", [with_zeros, below_a_head])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["weight", "x", "dy"])
def test_a_zero_hides_no_value_that_is_not_finite(cpu_tile, kind, pattern, poison, where):
    function, formula, parameters, x, dy = _layer(kind, 256, 200, 200)
    x, dy = with_zeros(x, MOSTLY), pattern(dy, MOSTLY if pattern is with_zeros else 0.3)
    x[..., 150], dy[..., 170] = 0, 0  # Dead units.
    poisoned = {"weight": parameters[0][..., 170, 150], "x": x[99, 1, 190], "dy": dy[99, 1, 190]}
    poisoned[where].fill_(poison)
    with methods_used() as used:
        ours = results(function, (x, *parameters), dy)
    assert used
    plain = [
        results(formula, (x[:, [k]], *(p if p.shape[0] > 2 else p[[k]] for p in parameters)), part)
        for k, part in enumerate(dy.split(1, 1))
    ]
    y, dx = (torch.cat([each[at] for each in plain], 1) for at in (0, 1))
    weights = [each[2] for each in plain]
    expected = [y, dx, sum(weights) if kind == "rank-1" else torch.cat(weights)]
    assert not all(each.isfinite().all() for each in expected)
    torch.testing.assert_close(ours[:3], expected, rtol=1e-4, atol=1e-3, equal_nan=True)


SCALES = {"weight": (1e-36, 1e30), "first row of dy": (1e-25, 1e25), "dy": (1e-30, 1e30)}


@pytest.mark.parametrize(("name", "scale"), [(n, s) for n in SCALES for s in SCALES[n]])
def test_tables_neither_overflow_nor_underflow(cpu_tile, name, scale):
    function, formula, (weight, bias), x, dy = _layer("stacked")
    dy = below_a_head(dy, 0.3)
    {"weight": weight, "first row of dy": dy[0], "dy": dy}[name].mul_(scale)
    if name == "weight":  # The order of the factors then matters.
        dy[0] *= 1e-6 if scale < 1 else 1e4
    operands = x, weight, bias
    ours, exact = results(function, operands, dy), results(formula, widened(operands), dy)
    assert ((ours[1] - exact[1])[1:].norm(dim=-1) <= 1e-6 * exact[1][1:].norm(dim=-1)).all()
    assert (ours[2] - exact[2]).norm() <= 1e-6 * exact[2].norm()


@pytest.mark.parametrize("change", [1e-5, -2, -1])
@pytest.mark.parametrize("place", [(255, 0, 255), (1, 1, 0), (100, 1, 77)], ids=str)
def test_one_entry_off_the_outer_product_counts(cpu_tile, change, place):
    function, _, (weight, bias), x, dy = _layer("stacked")
    dy = below_a_head(dy, 0)
    dy[..., 5] = 0
    dy[place] *= 1 + change
    with methods_used() as used:
        dx = results(function, (x, torch.eye(256).expand_as(weight), bias), dy)[1]
    assert "tables" in used
    torch.testing.assert_close(dx, dy, rtol=1e-6, atol=0)


@pytest.mark.parametrize("most_ulps", [0, 14])
def test_small_differences_throughout_are_not_taken_for_rounding(cpu_tile, most_ulps):
    function, _, (weight, bias), x, dy = _layer("stacked")
    dy = with_zeros(1 + 2**-23 * torch.randint(most_ulps + 1, dy.shape), 0.7)
    dy[0], dy[..., 0], dy[..., 5] = 1, 1, 0  # So each entry is held against 1.
    operands = x, torch.eye(256).expand_as(weight), bias
    with threads(1), methods_used() as used:
        dx = results(function, operands, dy, [True, False, False])[1]
    assert ("tables" in used) == (most_ulps == 0)
    assert torch.equal(dx, dy)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [256, 4096])
@pytest.mark.parametrize(("pattern", "share"), [(with_zeros, MOSTLY), (below_a_head, 0.5)])
def test_errors_are_close_to_torchs(cpu_backend, kind, rows, pattern, share):
    function, formula, parameters, x, dy = _layer(kind, rows)
    operands, dy = (with_zeros(x, share), *parameters), pattern(dy, share)
    with methods_used() as used:
        ours = results(function, operands, dy)
    assert ("tables" if pattern is below_a_head else "lists") in used
    plain, exact = results(formula, operands, dy), results(formula, widened(operands), dy)
    for got, own, want in list(zip(ours, plain, exact, strict=True))[:3]:
        assert (got - want).norm() <= 2 * (own - want).norm()


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("between", "shift", "expected"),
    [
        (["relu", "dropout"], 0, "tables"),
        (["relu"], -1.5, "lists"),
        (["dropout", "norm", "relu"], -1.2, "lists"),
    ],
    ids=["below a head", "mostly dead", "DroQ"],
)
def test_fused_runs_skip_too(cpu_tile, kind, count, between, shift, expected):
    model = mlp(kind, 3, [30, 200, 264, 1], between)
    for before, module in itertools.pairwise(model):
        if isinstance(module, nn.ReLU):
            before.bias.data += shift
    x = input_for(kind, 256, 3, 30).requires_grad_()
    with threads(count), methods_used() as used:
        assert_matches_its_layers(model, x)
    assert expected in used


def test_results_repeat_bit_for_bit(cpu_backend):
    model = accelerate(mlp("rank-1", 8, [30, 256, 256, 1], ["relu"]))
    x = torch.randn(300, 8, 30)
    with threads(4), methods_used() as used:
        runs = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for _ in range(3)]
    assert "tables" in used
    torch.testing.assert_close(runs[1:], runs[:2], rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_operands(cpu_tile, kind):
    function, formula, parameters, x, _ = _layer(kind)
    operands = [t.bfloat16() for t in (with_zeros(x, MOSTLY), *parameters)]
    assert_as_accurate_as_torch(function, formula, operands, layout=lambda t: with_zeros(t, MOSTLY))
