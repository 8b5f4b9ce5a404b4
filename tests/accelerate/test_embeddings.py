"""The piecewise-linear embeddings of rtdl_num_embeddings, which every TabM carries."""

import copy
import pickle

import pytest
import torch
from rtdl_num_embeddings import PiecewiseLinearEmbeddings
from torch import nn
from torch.testing import assert_close

from linstack import accelerate
from tests.support import chains_behind, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("ignore:The .*feature has just two bin edges")
BINS = {"alike": [9, 9, 9], "unlike": [48, 2, 1, 17], "single": [1, 1], "two": [2]}


def _embeddings(counts=(5, 3), activation=False, version="B"):
    bins = [torch.arange(count + 1.0) - count // 2 for count in counts]
    module = PiecewiseLinearEmbeddings(bins, 6, activation=activation, version=version)
    nn.init.normal_(module.linear.weight)
    return module


def _step(module, x, **options):
    y = module(x)
    wanted = [t for t in (x, *module.parameters()) if t.requires_grad]
    return y, *torch.autograd.grad(y.sin().sum(), wanted, **options)


@pytest.mark.parametrize("counts", BINS.values(), ids=BINS)
@pytest.mark.parametrize(("version", "activation"), [("A", True), ("B", False), ("B", True)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_against_float64(cpu_tile, counts, version, activation, create_graph):
    """Some values lie on the edges of bins, and some beyond the first and the last."""
    plain, x = _embeddings(counts, activation, version), 8 * torch.randn(70, len(counts))
    x[::3] = x[::3].round()
    ours = _step(accelerate(copy.deepcopy(plain)), x, create_graph=create_graph)
    assert chains_behind(ours[0])[0][0] == "ramp"
    assert ours[0].stride()[:2] == plain(x).stride()[:2] or len(counts) == 1
    assert_close(ours, _step(plain.double(), x.double()), atol=1e-3, rtol=1e-4, check_dtype=False)


def test_the_gradient_of_the_input_is_the_originals_on_the_edges_too():
    plain, x = _embeddings(), torch.randn(30, 2).round().requires_grad_()
    assert_close(_step(accelerate(copy.deepcopy(plain)), x), _step(plain, x), atol=1e-4, rtol=1e-4)


def test_nan_and_infinity_spread_as_in_the_original():
    plain, x = _embeddings(), torch.tensor([[torch.nan, 0], [torch.inf, 1], [1, -torch.inf]])
    ours = accelerate(copy.deepcopy(plain))(x)
    assert chains_behind(ours)
    assert_close(ours, plain(x), equal_nan=True)


def _doubled(module, args, result):
    return 2 * result


CHANGES = {
    "a hook on the bins": lambda m: m.impl.register_forward_hook(_doubled),
    "a hook on the product": lambda m: m.linear.register_forward_hook(_doubled),
    "a hook on the line": lambda m: m.linear0.register_forward_hook(_doubled),
    "other bins": lambda m: m.impl.weight.mul_(-2),
    "trained bins": lambda m: setattr(m.impl, "bias", nn.Parameter(m.impl.bias)),
    "frozen": lambda m: m.linear.requires_grad_(False),
    "another activation": lambda m: setattr(m, "activation", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_honoured(change):
    plain, x = _embeddings(), torch.randn(9, 2)
    module = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(plain))))
    assert chains_behind(module(x))
    change(module), change(plain)
    assert_close(_step(module, x), _step(plain, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "x",
    [torch.ones(2, 9).T, torch.ones(9, 1), torch.ones(9, 3), torch.ones(0, 2), torch.ones(2)],
    ids=range(5),
)
def test_other_inputs_get_the_originals_result_or_error(x):
    plain, found = _embeddings(), []
    for module in (accelerate(copy.deepcopy(plain)), plain):
        try:
            found.append(module(x))
        except ValueError as error:
            found.append(torch.tensor(hash(str(error))))
    assert_close(*found)


@pytest.mark.by_cost
@pytest.mark.parametrize(("rows", "is_fused"), [(8, False), (20_000, True)])
def test_few_rows_are_left_to_the_original(rows, is_fused):
    plain, x = _embeddings(), torch.randn(rows, 2)
    y = accelerate(copy.deepcopy(plain))(x)
    assert ran_on_a_kernel(y) == is_fused
    assert_close(y, plain(x))
