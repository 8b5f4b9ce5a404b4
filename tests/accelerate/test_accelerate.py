"""`accelerate` on the installed layers. tests/accelerate/test_drvi.py has scvi-tools."""

import copy
import functools
import logging
import pickle
import warnings

import pytest
import tabm
import torch
from torch import nn, tensor
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from benchmarks.peers import original_batch_linear, original_stacked
from linstack import accelerate, use_backend
from tests.support import (
    assert_as_accurate_under_autocast,
    assert_second_order_matches,
    choices_of_leaves,
    ran_on_a_kernel,
)

FOREIGN = {
    "stacked": (lambda: original_stacked()(3, 20, 30), (8, 3, 20)),
    "batch": (lambda: original_batch_linear()(20, 30, 3), (8, 20)),
    "TabM packed": (lambda: tabm.LinearEnsemble(20, 30, k=3), (8, 3, 20)),
    "TabM": (lambda: tabm.LinearBatchEnsemble(20, 30, k=3, scaling_init="normal"), (8, 3, 20)),
}
foreign = pytest.mark.parametrize(("build", "x_shape"), FOREIGN.values(), ids=FOREIGN)


def _step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


@foreign
def test_same_results(device, build, x_shape):
    original, x = build().to(device), torch.randn(x_shape, device=device, requires_grad=True)
    faster = accelerate(copy.deepcopy(original))
    assert_close(_step(faster, x), _step(original, x), atol=2e-4, rtol=1e-4)
    assert faster(x).stride() == original(x).stride()
    assert device != "cpu" or (ran_on_a_kernel(faster(x)) and not ran_on_a_kernel(original(x)))


@foreign
def test_second_order_for_every_choice_of_leaves(build, x_shape):
    original = build()
    names, parameters = zip(*original.named_parameters(), strict=True)

    def call(layer, x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    pair = [functools.partial(call, m) for m in (accelerate(copy.deepcopy(original)), original)]
    operands = torch.randn(x_shape), *parameters
    assert ran_on_a_kernel(pair[0](*operands))
    for needed in choices_of_leaves(len(operands)):
        assert_second_order_matches(*pair, operands, needed)


@foreign
def test_everything_else_stays(build, x_shape, caplog):
    layer, calls = build(), []
    model, cls, text = nn.Sequential(layer), type(layer), repr(layer)
    parameters = dict(model.named_parameters())
    layer.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    with caplog.at_level(logging.INFO, "linstack"):
        assert accelerate(model) is model
    assert caplog.messages == [f"accelerated 0 ({cls.__name__})"]
    assert torch.equal(torch.get_rng_state(), state)
    assert (model[0] is layer, isinstance(layer, cls), repr(layer)) == (True, True, text)
    assert all(parameters[name] is p for name, p in model.state_dict(keep_vars=True).items())
    once = type(layer)
    assert type(accelerate(model)[0]) is once
    model(torch.randn(x_shape))
    assert calls == [1]


@foreign
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_stay_fast_and_use_their_own_parameters(build, x_shape, clone):
    layer, x = accelerate(build()), torch.randn(x_shape)
    twin, expected = clone(layer), layer(x)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(x), expected)
    assert ran_on_a_kernel(twin(x))


def _outcome(layer, *arguments):
    try:
        return layer(*arguments)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    ("kind", "x_shape", "subsets"),
    [
        ("stacked", (8, 1, 20), ()),
        ("stacked", (8, 3, 7), ()),
        ("stacked", (8, 3, 20), ([0, 1],)),
        ("stacked", (8, 2, 20), (None, (0, 1))),
        ("stacked", (8, 2, 20), (tensor([4, 4]), tensor([2, -3]))),
        ("stacked", (8, 2, 20), (None, tensor([2, 3]))),
        ("batch", (1, 20), ()),
        ("batch", (2, 20), ()),
        ("batch", (6, 6, 20), ()),
        ("batch", (6, 1), ()),
        ("TabM packed", (8, 1, 20), ()),
        ("TabM packed", (2, 8, 3, 20), ()),
        ("TabM", (8, 1, 20), ()),
        ("TabM", (8, 3, 1), ()),
        ("TabM", (3, 20), ()),
    ],
)
def test_a_foreign_layer_keeps_its_own_quirks(kind, x_shape, subsets):
    original, x = FOREIGN[kind][0](), torch.randn(x_shape)
    ours, theirs = (
        _outcome(m, x, *subsets) for m in (accelerate(copy.deepcopy(original)), original)
    )
    if isinstance(theirs, type):
        assert ours is theirs
    else:
        assert_close(ours, theirs)


@foreign
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_input_narrow", [True, False])
def test_and_its_own_dtype_under_autocast(build, x_shape, dtype, has_bias, is_input_narrow):
    original, x = build(), torch.randn(x_shape).to(dtype if is_input_narrow else torch.float32)
    original.bias = original.bias if has_bias else None
    faster = accelerate(copy.deepcopy(original))
    with use_backend("cpu" if dtype == torch.bfloat16 else "aten"):
        y = assert_as_accurate_under_autocast(faster, original, x, dtype)
    assert ran_on_a_kernel(y) == (dtype == torch.bfloat16)


def test_a_subclass_is_accelerated_unless_it_has_its_own_forward():
    class Renamed(tabm.LinearEnsemble):
        pass

    class Doubled(tabm.LinearEnsemble):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.ModuleList([Renamed(4, 5, k=3), Doubled(4, 5, k=3)]), torch.randn(2, 3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            accelerate(model)
    assert not ran_on_a_kernel(model[0](x))
    with pytest.warns(UserWarning, match=r"1 \(Doubled\) as it is: it has its own forward"):
        accelerate(model)
    assert [ran_on_a_kernel(layer(x)) for layer in model] == [True, False]


def test_a_version_that_computes_something_else_is_left_alone(monkeypatch):
    forward = tabm.LinearEnsemble.forward
    monkeypatch.setattr(tabm.LinearEnsemble, "forward", lambda self, x: forward(self, x).relu())
    with pytest.warns(UserWarning, match="does not compute what linstack expects"):
        assert type(accelerate(tabm.LinearEnsemble(4, 5, k=3))) is tabm.LinearEnsemble


def test_parametrizations():
    build, x_shape = FOREIGN["stacked"]
    with pytest.warns(UserWarning, match="call accelerate first"):
        accelerate(parametrizations.weight_norm(build()))
    assert ran_on_a_kernel(parametrizations.weight_norm(accelerate(build()))(torch.randn(x_shape)))


@pytest.mark.parametrize("arch_type", ["tabm", "tabm-mini", "tabm-packed"])
def test_a_whole_tabm_model(arch_type):
    original = tabm.TabM.make(n_num_features=7, d_out=1, d_block=32, k=4, arch_type=arch_type)
    faster, x = accelerate(copy.deepcopy(original)), torch.randn(16, 7, requires_grad=True)
    found = []
    for model in (faster, original):
        torch.manual_seed(1)  # dropout is on
        found.append(_step(model, x))
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert ran_on_a_kernel(found[0][0])


@pytest.mark.slow
@foreign
def test_compiled_it_keeps_the_kernel_and_exported_it_needs_none(build, x_shape, kernel_calls):
    torch.compiler.reset()
    original, x = build(), torch.randn(x_shape, requires_grad=True)
    faster = accelerate(copy.deepcopy(original))
    compiled = torch.compile(faster, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(_step(compiled, x), _step(original, x), atol=2e-4, rtol=1e-4)
    assert kernel_calls
    kernel_calls.clear()
    assert_close(torch.export.export(faster, (x,)).module()(x), original(x))
    assert not kernel_calls


def test_compiled_it_leaves_to_the_original_what_that_broadcasts():
    torch.compiler.reset()
    original, x = original_batch_linear()(20, 30, 3), torch.randn(6, 1)
    faster = accelerate(copy.deepcopy(original))
    assert_close(torch.compile(faster, fullgraph=True, backend="aot_eager")(x), original(x))
