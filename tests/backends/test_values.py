"""Values and gradients of each backend against float64, on shapes around the edges of the tiles."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linstack.functional import batch_linear, stacked_linear
from tests.support import (
    assert_as_accurate_as_torch,
    assert_second_order_matches,
    rank_one_formula,
    results,
    stacked_loop,
    threads,
    widened,
)

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 97, 129, 255, 257, 520, 1030]
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 25, 64, 130, 257, 530]
GROUPS = [1, 2, 3, 5, 17]


def _padded(t):
    """Unaligned and with gaps, in memory that is NaN wherever it is not the tensor's."""
    room = t.new_full((*t.shape[:-1], t.shape[-1] + 3), math.nan)
    return room[..., 1:-2].copy_(t)


def _offset(t):
    """Unaligned, and ending where its memory ends."""
    return torch.cat([t.new_full((3,), math.nan), t.flatten()])[3:].view(t.shape)


LAYOUTS = {
    "contiguous": lambda t: t,
    "offset": _offset,
    "padded": _padded,
    "reversed": lambda t: (
        t.permute(*range(t.dim())[::-1]).contiguous().permute(*range(t.dim())[::-1])
    ),
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "group-major": lambda t: (
        t.transpose(0, -min(2, t.dim())).contiguous().transpose(0, -min(2, t.dim()))
    ),
    "every other": lambda t: torch.stack([t, t * math.nan], -1)[..., 0],
    "expanded": lambda t: t[..., :1].expand_as(t),
}
layouts = st.sampled_from(["contiguous"] * 5 + list(LAYOUTS))
flags = functools.partial(st.sampled_from, [True, True, True, False])


class Problem:
    """Draws sizes that fit a budget of work, and tensors in any layout."""

    def __init__(self, data, backend):
        self.draw = lambda strategy, label=None: data.draw(strategy, label=label)
        self.backend = backend
        torch.manual_seed(self.draw(st.integers(0, 1000)))
        choices = {"rows": ROWS, "groups": GROUPS, "inputs": WIDTHS, "outputs": WIDTHS}
        work = 40_000_000
        if backend.is_interpreted:
            work, smaller = 100_000, WIDTHS[:-4]
            choices = {
                "rows": ROWS[:-2],
                "groups": GROUPS[:-1],
                "inputs": smaller,
                "outputs": smaller,
            }
        for name in self.draw(st.permutations(list(choices))):
            size = self.draw(
                st.sampled_from([size for size in choices[name] if size <= work]), name
            )
            setattr(self, name, size)
            work //= max(size, 1)

    def tensor(self, *shape, scale=1):
        return LAYOUTS[self.draw(layouts)](self.backend.randn(shape) * scale)

    def index(self, *shape):
        index = torch.randint(-self.groups, self.groups, shape)
        if self.draw(st.booleans(), "skewed"):
            index[torch.rand(shape) < 0.9] = self.groups - 1
        index = index.to(self.backend.device, torch.int64 if self.draw(flags()) else torch.int32)
        return index if self.draw(flags()) else torch.stack([index * 100, index], -1)[..., 1]

    def stacked_parameters(self, may_share_all=True):
        groups, inputs, outputs = self.groups, self.inputs, self.outputs
        kinds = [(3, 2), (3, 2), (3, 0), (3, 1), (2, 2)] + [(2, 1), (2, 0)] * may_share_all
        weight_rank, bias_rank = self.draw(st.sampled_from(kinds), "ranks")
        weight = self.tensor(*(groups, outputs, inputs)[-weight_rank:], scale=inputs**-0.5)
        return weight, self.tensor(*(groups, outputs)[-bias_rank:]) if bias_rank else None

    def check(self, function, formula, operands, **options):
        needed = [self.draw(flags(), "needs a gradient") for _ in operands]
        layout = LAYOUTS[self.draw(layouts, "dy")]
        count = self.draw(st.sampled_from([1, 2, 3, 8]), "threads")
        function, formula = (functools.partial(f, **options) for f in (function, formula))

        def on_threads(*operands):
            torch.set_num_threads(count)
            return function(*operands)

        with threads(1):
            assert_as_accurate_as_torch(on_threads, formula, operands, needed, layout)
            if not self.draw(flags(), "first order only"):
                needed = [self.draw(st.booleans(), "is a leaf") for _ in operands]
                assert_second_order_matches(on_threads, formula, operands, needed)


def on_drawn_problems(check, share=1):
    def test(backend_or_tile, variant, record_property):
        examples = settings().max_examples // share // (8 if backend_or_tile.is_interpreted else 1)

        @settings(max_examples=max(examples, 1))
        @given(st.data())
        def run(data):
            check(Problem(data, backend_or_tile), variant)
            record_property("drawn", 1)

        run()

    test.check = check
    return test


reductions = st.sampled_from(["logsumexp", "logsumexp", "sum", "mean"])


@pytest.mark.parametrize("variant", ["whole", "reduced"])
@on_drawn_problems
def test_stacks(p, variant):
    x = p.tensor(p.rows, p.groups if p.draw(flags()) else 1, p.inputs)
    reduce = p.draw(reductions) if variant == "reduced" else None
    p.check(stacked_linear, stacked_loop, (x, *p.stacked_parameters()), reduce=reduce)


@pytest.mark.parametrize("variant", ["whole", "reduced"])
@on_drawn_problems
def test_routed_rows(p, variant):
    picks = p.draw(st.integers(1, 3))
    x = p.tensor(p.rows, picks if p.draw(flags()) else 1, p.inputs)
    options = {
        "stack_subset": p.index(p.rows, picks) if p.draw(flags()) else p.index(picks),
        "reduce": p.draw(reductions) if variant == "reduced" else None,
    }
    if not p.draw(flags()):
        options["output_subset"] = torch.randint(p.outputs, (p.outputs // 2 + 1,)).to(x.device)
    p.check(stacked_linear, stacked_loop, (x, *p.stacked_parameters(False)), **options)


@pytest.mark.parametrize("variant", ["blocks", "stacked", "member"])
@on_drawn_problems
def test_rank_one(p, variant):
    if variant == "stacked":
        x = p.tensor(p.rows, p.groups if p.draw(flags()) else 1, p.inputs)
        options = {"member_dim": -2}
    else:
        rows = p.rows * p.groups + p.draw(st.integers(0, p.groups - 1))
        x = p.tensor(rows, p.inputs) if p.draw(flags()) else p.tensor(rows // 3, 3, p.inputs)
        options = {}
    if variant == "member":
        options["member"] = p.index(len(x)) if p.draw(flags()) else p.groups // 2
    weight, r = p.tensor(p.outputs, p.inputs), p.tensor(p.groups, p.inputs)
    s, bias = p.tensor(p.groups, p.outputs), p.tensor(p.groups, p.outputs)
    operands = x, weight, r, s, bias if p.draw(flags()) else None
    p.check(batch_linear, rank_one_formula, operands, **options)


def _batched(x, weight, bias):
    return torch.einsum("nsi,soi->nso", x, weight) + bias


LONG_SUMS = {
    "wide stacks": (stacked_linear, stacked_loop, [(20, 2, 4500), (2, 40, 4500), (2, 40)], {}),
    "tall stacks": (stacked_linear, _batched, [(20000, 2, 24), (2, 40, 24), (2, 40)], {}),
    "rank-1": (
        batch_linear,
        rank_one_formula,
        [(20000, 24), (40, 24), (4, 24), (4, 40), (4, 40)],
        {},
    ),
    "logsumexp": (
        stacked_linear,
        lambda x, weight, bias, reduce: (x @ weight.T + bias).logsumexp(1),
        [(90, 40, 24), (1100, 24), (40, 1100)],
        {"reduce": "logsumexp"},
    ),
}


@pytest.mark.parametrize("case", LONG_SUMS)
def test_error_of_long_sums_is_a_small_multiple_of_torchs(backend, case):
    if backend.is_interpreted:
        pytest.skip("this would measure NumPy's sums")
    function, formula, shapes, options = LONG_SUMS[case]
    function, formula = (functools.partial(f, **options) for f in (function, formula))
    operands = [backend.randn(shape) for shape in shapes]
    dy = torch.randn_like(formula(*operands))
    ours, plain = results(function, operands, dy), results(formula, operands, dy)
    for got, own, want in zip(ours, plain, results(formula, widened(operands), dy), strict=True):
        # torch sums a bias gradient pairwise, which no matrix product does: hence the second term.
        assert (got - want).norm() <= 4 * (own - want).norm() + 2e-7 * want.norm()


FORMS = ["stacks", "routed", "logsumexp", "sum", "rank-1", "member"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("form", FORMS)
def test_other_dtypes(device, dtype, form):
    _check_dtype(device, dtype, form)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "sizes", [(37, 20, 33), pytest.param((300, 160, 144), marks=pytest.mark.thorough)]
)
def test_triton_in_16_bits(triton_backend, dtype, form, sizes):
    _check_dtype(triton_backend.device, dtype, form, *sizes)


def _check_dtype(device, dtype, form, rows=37, inputs=20, outputs=33):
    def randn(*shape):
        return (torch.randn(shape, dtype=dtype) / 3).to(device)

    index = torch.randint(3, (rows, 3), device=device)
    if form in ("rank-1", "member"):
        pair, options = (
            (batch_linear, rank_one_formula),
            {"member": index[:, 0] if form == "member" else None},
        )
        operands = (
            randn(rows, inputs),
            randn(outputs, inputs),
            randn(3, inputs),
            *randn(2, 3, outputs),
        )
    else:
        pair = stacked_linear, stacked_loop
        options = {"stacks": {}, "routed": {"stack_subset": index}}.get(form, {"reduce": form})
        operands = randn(rows, 3, inputs), randn(3, outputs, inputs), randn(3, outputs)
    assert_as_accurate_as_torch(*(functools.partial(f, **options) for f in pair), operands)


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 3, 100, 101])
@pytest.mark.parametrize("outputs", [1, 3, 100, 101])
def test_odd_widths(backend, inputs, outputs):
    stacks = 2 if backend.is_interpreted else 64
    x, weight = backend.randn(256, stacks, inputs), backend.randn(stacks, outputs, inputs)

    assert_as_accurate_as_torch(
        stacked_linear, _batched, (x, weight, backend.randn(stacks, outputs))
    )


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 2), (16, 1), (2, 17), (9, 65)])
def test_very_many_groups_with_little_work_each(backend_or_tile, rows, inputs, outputs):
    if backend_or_tile.is_interpreted:
        pytest.skip("the interpreter is too slow")
    randn, groups = backend_or_tile.randn, 1500
    x, weight, bias = (
        randn(rows, groups, inputs),
        randn(groups, outputs, inputs),
        randn(groups, outputs),
    )
    index = torch.randint(groups, (rows, 50), device=x.device).clamp_max(groups - 100)
    with threads(3):
        for transposed in (weight, weight.mT.contiguous().mT):
            assert_as_accurate_as_torch(stacked_linear, _batched, (x, transposed, bias))
            assert_as_accurate_as_torch(
                functools.partial(stacked_linear, stack_subset=index),
                lambda x, w, b: torch.einsum("nki,nkoi->nko", x, w[index]) + b[index],
                (x[:, :50], transposed, bias),
            )
        assert_as_accurate_as_torch(
            functools.partial(stacked_linear, reduce="sum"),
            lambda *operands: _batched(*operands).sum(1),
            (x[:, :100], weight[:100], bias[:100]),
        )
        pair = (functools.partial(f, member_dim=-2) for f in (batch_linear, rank_one_formula))
        assert_as_accurate_as_torch(*pair, (x, weight[0], x[0] / 2, bias / 2, bias))


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 5), (5, 0), (0, 0)])
def test_no_features(backend, inputs, outputs):
    randn = backend.randn
    stacked = randn(7, 3, inputs), randn(3, outputs, inputs), randn(3, outputs)
    for reduce in (None, "sum", "logsumexp"):
        pair = (functools.partial(f, reduce=reduce) for f in (stacked_linear, stacked_loop))
        assert_as_accurate_as_torch(*pair, stacked)
    scales = randn(3, inputs), randn(3, outputs), randn(3, outputs)
    rank_one = randn(70, inputs), randn(outputs, inputs), *scales
    for needed in (None, [False, False, False, True, False]):
        assert_as_accurate_as_torch(batch_linear, rank_one_formula, rank_one, needed)


@pytest.mark.parametrize("rows", [1, 40])
def test_scales_of_zero_have_gradients(backend, rows):
    r, s = backend.randn(3, 20), backend.randn(3, 30)
    r[0], s[1], r[2, ::2] = 0, 0, 0
    operands = backend.randn(3 * rows, 20), backend.randn(30, 20), r, s
    assert_as_accurate_as_torch(batch_linear, rank_one_formula, operands)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 33, 9), (7, 2, 17), (50, 33, 70)])
def test_a_poisoned_member_reaches_no_other(backend_or_tile, poison, rows, inputs, outputs):
    randn = backend_or_tile.randn
    x, weight, shared = randn(rows, 3, inputs), randn(3, outputs, inputs), randn(outputs, inputs)
    r, s, bias, dy = randn(3, inputs), randn(3, outputs), randn(3, outputs), randn(rows, 3, outputs)
    index = torch.arange(3, device=x.device)

    def healthy_members():
        found = []
        for options in ({}, {"stack_subset": index}):
            y, dx, *rest = results(
                functools.partial(stacked_linear, **options), (x, weight, bias), dy
            )
            found += [y[:, ::2], dx[:, ::2], *(gradient[::2] for gradient in rest)]
        rank_one = functools.partial(batch_linear, member_dim=-2)
        y, dx, _, *rest = results(rank_one, (x, shared, r, s, bias), dy)
        return [*found, y[:, ::2], dx[:, ::2], *(gradient[::2] for gradient in rest)]

    before = healthy_members()
    for part in (x[:, 1], dy[:, 1], weight[1], r[1], s[1], bias[1]):
        part.fill_(poison)
    torch.testing.assert_close(healthy_members(), before)
