"""A run of layers as one chain on the CPU kernel, against the separate layers in float64."""

import copy
import itertools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import accelerate
from linstack._backends import cpu
from tests.support import (
    SAVED_LAYOUTS,
    assert_second_order_matches,
    chains_behind,
    choices_of_leaves,
    saved_as,
    threads,
)

pytestmark = pytest.mark.filterwarnings("ignore:linstack found nothing.* in StackedLayerNorm")
ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky relu": lambda: nn.LeakyReLU(0.2),
    "elu": lambda: nn.ELU(0.7),
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}
_KINKED = nn.ReLU, nn.LeakyReLU, nn.ELU
PRODUCTS = {
    "plain": lambda members, i, o, bias: nn.Linear(i, o, bias),
    "stacked": lambda members, i, o, bias: linstack.StackedLinearLayer(members, i, o, bias),
    "rank-1": lambda members, i, o, bias: linstack.BatchLinear(i, o, members, bias, member_dim=-2),
    "blocked": lambda members, i, o, bias: linstack.BatchLinear(i, o, members, bias),
}


def mlp(kind, members, widths, between, bias=True):
    """`between` names the modules after each product but the last."""

    def module(name, width):
        if name == "norm":
            is_stacked = kind in ("stacked", "rank-1")
            return linstack.StackedLayerNorm(members, width) if is_stacked else nn.LayerNorm(width)
        return nn.Dropout(0.25) if name == "dropout" else ACTIVATIONS[name]()

    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        model.extend(module(name, inputs) for name in (between if len(model) else ()))
        model.append(PRODUCTS[kind](members, inputs, outputs, bias))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def input_for(kind, rows, members, width):
    return torch.randn((rows * members, width) if kind == "blocked" else (rows, members, width))


def _seeded(model, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_(x.requires_grad)
    return model(x), [t for t in (x, *model.parameters()) if t.requires_grad]


def assert_matches_its_layers(model, x, layout=lambda dy: dy):
    """The result and each gradient err by about as much as the separate layers' do."""
    exact_model, is_smooth = copy.deepcopy(model).double(), []
    for module in exact_model.modules():
        if isinstance(module, _KINKED):
            module.register_forward_pre_hook(
                lambda _, args: is_smooth.append(((args[0].abs() > 1e-4) | (args[0] == 0)).all(-1))
            )
    with linstack.use_backend("aten"):
        runs = [_seeded(exact_model, x.double()), _seeded(model, x)]
    state, fused = torch.get_rng_state(), accelerate(copy.deepcopy(model))
    runs.append(_seeded(fused, x))
    assert torch.equal(torch.get_rng_state(), state)
    y = runs[-1][0]
    with torch.no_grad():
        assert_close(_seeded(fused, x)[0], y)

    dy = torch.randn(y.shape)
    for rows in is_smooth:  # Rounding can put a value on the other side of a kink.
        dy = dy * rows.unsqueeze(-1)
    dy = layout(dy)
    found = [(y, *torch.autograd.grad(y, wanted, dy.to(y.dtype))) for y, wanted in runs]
    for position, (want, own, got) in enumerate(zip(*found, strict=True)):
        assert (got.shape, got.dtype) == (own.shape, own.dtype)
        allowed = 8 * (own - want).norm() + 1e-5 * want.norm() + 1e-5
        assert (got - want).norm() <= allowed, f"result {position}"
    return y


_WIDTHS = st.sampled_from([1, 3, 7, 8, 15, 16, 17, 33, 64, 70, 130, 300])


@hypothesis.given(data=st.data())
def test_drawn_models(cpu_tile, data, record_property):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    kind, members = draw(st.sampled_from(list(PRODUCTS))), draw(st.sampled_from([1, 2, 3, 9]))
    between = [draw(st.sampled_from(list(ACTIVATIONS)))]
    between = draw(st.permutations(between + draw(st.sampled_from(_OTHERS))))
    # A norm of a few values divides rounding errors by almost nothing.
    hidden = _WIDTHS.filter(lambda width: width > 7 or "norm" not in between)
    widths = [draw(_WIDTHS), *draw(st.lists(hidden, min_size=1, max_size=3)), draw(_WIDTHS)]
    model = mlp(kind, members, widths, between, draw(st.booleans()))
    model = model[: draw(st.integers(2, len(model)))]
    x = input_for(kind, draw(st.sampled_from([1, 2, 5, 13, 64, 290])), members, widths[0])
    if kind in ("stacked", "rank-1") and draw(st.booleans()):
        x = x[:, :1]
    layouts = st.sampled_from(list(SAVED_LAYOUTS.values()))
    x = draw(layouts)(x)
    for parameter in model.parameters():
        parameter.data = draw(layouts)(parameter.data)
    leaves = [x, *model.parameters()]
    for leaf in leaves:
        leaf.requires_grad_(draw(st.booleans()))
    draw(st.sampled_from(leaves)).requires_grad_()
    with threads(draw(st.sampled_from([1, 2, 5]))):
        assert_matches_its_layers(model, x, draw(layouts))
    record_property("drawn", 1)


_OTHERS = [[], ["dropout"], ["norm"], ["dropout", "norm"]]


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize(
    "between",
    [["relu", "dropout"], ["dropout", "norm", "relu"], ["norm", "elu", "dropout"]],
    ids=["TabM", "DroQ", "DRVI"],
)
def test_the_usual_orders_are_one_node(cpu_backend, kind, between):
    model, x = mlp(kind, 3, [5, 40, 24, 2], between), input_for(kind, 9, 3, 5).requires_grad_()
    y = assert_matches_its_layers(model, x)
    assert len(chains_behind(y)) == 1
    assert all(node is None or node.variable.is_leaf for node, _ in y.grad_fn.next_functions)
    assert y.stride() == model(x).stride()


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("kind", ["plain", "stacked", "rank-1"])
@pytest.mark.parametrize(
    ("rows", "members", "widths"),
    [
        (3, 1, [600, 700, 500]),  # The threads share each product.
        (3, 2, [600, 700, 500]),
        (1100, 2, [9, 50, 3]),  # A task has several blocks.
        (2, 300, [9, 50, 3]),  # A block has several groups.
        (9, 2, [3, 8192, 2]),  # A strip has one row.
    ],
)
def test_each_way_to_share_out_the_work(cpu_tile, count, kind, rows, members, widths):
    model = mlp(kind, members, widths, ["dropout", "norm", "silu"])
    x = input_for(kind, rows, members, widths[0]).requires_grad_()
    with threads(count):
        ys = [assert_matches_its_layers(model, x) for _ in range(2)]
    assert len(chains_behind(ys[0])) == 1
    assert torch.equal(*ys)


@pytest.mark.parametrize("kind", ["plain", "stacked", "rank-1"])
@pytest.mark.parametrize("widths", [[4, 4096, 2, 1], [1, 2, 4096, 3]], ids=str)
def test_a_tiny_layer_sums_its_gradient_over_all_blocks(cpu_tile, kind, widths):
    # The wide layer leaves room for so few rows in a block that the tiny one takes scalar loops.
    x = input_for(kind, 130, 2, widths[0]).requires_grad_()
    y = assert_matches_its_layers(mlp(kind, 2, widths, ["silu"]), x)
    assert len(chains_behind(y)) == 1


@pytest.mark.parametrize(
    ("widths", "between"),
    [([3, 8193, 2], ["relu"]), ([3, 9, 2], ["tanh"] * 20), ([2, 140_000, 2], [])],
)
def test_past_the_limits_of_one_chain(cpu_backend, widths, between):
    model = mlp("stacked", 2, widths, between, bias=False)
    assert_matches_its_layers(model, torch.randn(3, 2, widths[0], requires_grad=True))


def _curve(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, x, torch.ones_like(y))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_over_its_whole_range(cpu_tile, name):
    sizes = torch.cat([torch.logspace(-30, 12, 2000), torch.linspace(0, 100, 20_000)])
    x = torch.stack([sizes, -sizes]).view(-1, 100)
    model = nn.Sequential(nn.LeakyReLU(1), ACTIVATIONS[name]())
    exact, ours = _curve(model, x.double()), _curve(accelerate(model), x)
    assert chains_behind(ours[0]) == [["leaky relu", name]]
    assert ((ours[0] - exact[0]).abs() <= 4e-7 * x.abs().clamp(max=exact[0].abs() + 1)).all()
    assert_close(ours[1].double(), exact[1], atol=5e-7, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", [*ACTIVATIONS, "norm", "dropout"])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(cpu_tile, name, value):
    model, x = mlp("stacked", 2, [5, 19, 3], [name]), torch.randn(7, 2, 5)
    x[3, 1, 2] = value
    with linstack.use_backend("aten"):
        theirs = _seeded(model, x)[0]
    ours = _seeded(accelerate(model), x)[0]
    assert chains_behind(ours)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    assert_close(ours[ours.isfinite()], theirs[ours.isfinite()])


@pytest.mark.parametrize("shape", [(300, 3, 50), (2, 5, 1, 256), (3, 8192), (70, 3, 9)], ids=str)
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_stacked_layer_norm_alone(cpu_tile, shape, offset):
    norm, x = linstack.StackedLayerNorm(3, shape[-1]), torch.randn(shape) + offset
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    y = assert_matches_its_layers(norm, x.requires_grad_())
    assert chains_behind(y) == [["norm", "scale", "shift"]]


@pytest.mark.parametrize("kind", PRODUCTS)
def test_second_order(kind):
    model = mlp(kind, 2, [3, 9, 2], ["dropout", "norm", "mish"], bias=False)
    fused = accelerate(copy.deepcopy(model))
    names, parameters = zip(*model.named_parameters(), strict=True)
    operands = input_for(kind, 4, 2, 3), *parameters

    def call(module):
        def run(x, *values):
            torch.manual_seed(1)
            return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

        return run

    assert chains_behind(call(fused)(*operands))
    for needed in choices_of_leaves(len(operands))[:: 1 + 2 ** len(operands) // 30]:
        assert_second_order_matches(call(fused), call(model), operands, needed)


@pytest.mark.parametrize("layout", SAVED_LAYOUTS)
def test_saved_tensors_may_come_back_in_any_layout(cpu_backend, layout):
    model = mlp("rank-1", 3, [5, 20, 2], ["dropout", "norm", "gelu"])
    fused, x = accelerate(model), torch.randn(6, 3, 5, requires_grad=True)
    with saved_as(layout):
        runs = [_seeded(fused, x)]
    runs.append(_seeded(fused, x))
    assert chains_behind(runs[0][0])
    assert_close(*(torch.autograd.grad(y.sin().sum(), wanted) for y, wanted in runs))


def test_a_layer_that_is_used_twice(cpu_backend):
    layer = nn.Linear(6, 6)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    assert len(chains_behind(assert_matches_its_layers(model, torch.randn(4, 6)))) == 1


def _arguments(**changes):
    """A valid backward call for a product, a shift and ReLU."""
    return {
        "codes": ((0, 0.0), (3, 0.0), (7, 0.0)),
        "x": torch.ones(4, 2, 3),
        "tensors": (torch.ones(2, 5, 3), torch.ones(2, 5), None),
        "keeps": (True,),
        "kept": torch.ones(40),
        "dy": torch.ones(4, 2, 5),
        "dx": torch.empty(4, 2, 3),
        "gradients": (torch.empty(2, 5, 3), None, None),
    } | changes


@pytest.mark.parametrize(
    "changes",
    [
        {"codes": ()},
        {"codes": [(0, 0.0)]},
        {"codes": ((99, 0.0),)},
        {"codes": ((0, "a"),)},
        {"codes": ((7, 0.0),) * 9, "tensors": (None,) * 9},
        {"codes": ((0, 0.0), (3, 0.0), (5, 0.5))},
        {"codes": ((0, 0.0), (3, 0.0), (6, 0.5))},
        {"codes": ((6, 1.5),), "tensors": (torch.tensor([1]),)},
        {"x": None},
        {"x": torch.ones(4, 3, 3)},
        {"x": torch.ones(0, 2, 3)},
        {"x": torch.ones(4, 2, 3).double()},
        {"tensors": (torch.ones(2, 5, 3),)},
        {"tensors": (None, None, None)},
        {"tensors": (torch.ones(2, 5, 4), torch.ones(2, 5), None)},
        {"tensors": (torch.ones(2, 5, 3), torch.ones(3, 5), None)},
        {"keeps": ()},
        {"keeps": (False,)},
        {"kept": None},
        {"kept": torch.ones(39)},
        {"kept": torch.ones(1).expand(40)},
        {"dy": None},
        {"dy": torch.ones(3, 2, 5)},
        {"dx": torch.empty(4, 1, 3)},
        {"dx": torch.empty(3, 2, 4).permute(2, 1, 0)},
        {"gradients": (torch.empty(2, 5, 2), None, None)},
        {"gradients": (None, None, torch.empty(2, 5))},
    ],
    ids=lambda changes: " ".join(changes),
)
def test_the_extension_raises_on_a_bad_call(cpu_backend, changes):
    valid = _arguments()
    cpu.EXTENSION.chain_backward(*valid.values())
    assert (valid["dx"] == 5).all()
    with pytest.raises((RuntimeError, TypeError, IndexError, SystemError)):
        cpu.EXTENSION.chain_backward(*_arguments(**changes).values())


@pytest.mark.parametrize(("member_dim", "shape"), [(0, (96,)), (0, (8, 9)), (-2, (24, 4))])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_rank_one_layer_on_few_rows_trains_as_a_chain(cpu_tile, member_dim, shape, has_bias):
    layer = linstack.BatchLinear(300, 260, 4, has_bias, member_dim=member_dim)
    x, found = torch.randn(*shape, 300, requires_grad=True), []
    for each, name in ((layer, "cpu"), (copy.deepcopy(layer).double(), "reference")):
        with linstack.use_backend(name):
            y = each(x.to(each.r_group.dtype))
        found.append((y, *torch.autograd.grad(y.sin().sum(), [x, *each.parameters()])))
    assert chains_behind(found[0][0])
    assert_close(*found, atol=1e-3, rtol=1e-3, check_dtype=False)
