"""`linstack.optim`: each member's run is that of torch's optimizer on that model alone."""

import contextlib
import copy
import functools
import io
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import linstack
from linstack import optim
from linstack._backends import cpu
from tests.support import threads

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
SETTINGS = {
    "AdamW": {
        "lr": [0.01, 0.001, 0.03, 0],
        "betas": [(0.9, 0.999), (0, 0.5), (0.5, 0.9), (0.8, 0.99)],
        "eps": [1e-4, 1e-2, 1e-3, 1e-4],
        "weight_decay": [0, 3, 0.1, 1],
    },
    "SGD": {
        "lr": [0.01, 0.001, 0.003, 0],
        "momentum": [0, 0.9, 0.5, 0.9],
        "weight_decay": [0, 3, 0.1, 1],
    },
}
BUILDS = {
    "stack": linstack.stack,
    "Ensemble": linstack.Ensemble,
    "stacked Ensemble": functools.partial(linstack.Ensemble, stacked=True),
}
names = pytest.mark.parametrize("name", SETTINGS)
builds = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def plain():
    return nn.Sequential(nn.Linear(4, 6, False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def outputs(model):
    """With the members along dim 0, if it has any."""
    x = X.to(next(model.parameters()))
    is_a_stack = any(isinstance(m, linstack.StackedLinearLayer) for m in model.modules())
    return model(x[:, None]).transpose(0, 1) if is_a_stack else model(x)


def train(model, optimizer, steps=5, scheduler=None, clip=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        (outputs(model) - 1).abs().square().sum().backward()
        clip()
        optimizer.step()
        if scheduler:
            scheduler.step()


def alone(name, model, member):
    settings = {key: values[member] for key, values in SETTINGS[name].items()}
    if "betas" in settings:
        settings["betas"] = tuple(map(float, settings["betas"]))
    return getattr(torch.optim, name)(model.parameters(), **settings)


def assert_members_are(together, models, **tolerance):
    found = [member.state_dict() for member in linstack.unstack(together)]
    assert_close(found, [model.state_dict() for model in models], **tolerance)


@names
@builds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sweep_equals_separate_runs(name, build, dtype, device):
    limits = [0.5, 100, 2, math.inf]
    models = [plain().to(device, dtype) for _ in limits]
    together = build(copy.deepcopy(models))
    optimizer = getattr(optim, name)(together, **SETTINGS[name])
    clip = functools.partial(linstack.clip_grad_norm_, together, limits)
    train(together, optimizer, 6, lr_scheduler.ExponentialLR(optimizer, 0.8), clip)
    for member, model in enumerate(models):
        own = alone(name, model, member)
        clip = functools.partial(nn.utils.clip_grad_norm_, [*model.parameters()], limits[member])
        train(model, own, 6, lr_scheduler.ExponentialLR(own, 0.8), clip)
    assert_members_are(together, models, **{"atol": 1e-4, "rtol": 0} if dtype.itemsize == 4 else {})


class _Rows(nn.Module):
    per_member = ("values",)

    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(values)


def _step_on_given_gradients(name, values, gradients, around=contextlib.nullcontext):
    """The values after ours, and after torch's optimizer on each row in 64 bits."""
    model = _Rows(values.clone())
    wide = torch.promote_types(values.dtype, torch.float64)
    rows = [nn.ParameterList([row.to(wide).clone()]) for row in values]
    optimizer = getattr(optim, name)(model, **SETTINGS[name])
    others = [alone(name, row, member) for member, row in enumerate(rows)]
    for gradient in gradients:
        model.values.grad = gradient
        with around():
            optimizer.step()
        for row, other, own in zip(rows, others, gradient, strict=True):
            row[0].grad = own.to(wide).clone()
            other.step()
    return model.values.detach(), torch.stack([row[0].detach() for row in rows])


@names
def test_the_kernel_on_drawn_shapes(cpu_tile, name, monkeypatch, record_property):
    calls, update = [], cpu.EXTENSION.update
    monkeypatch.setattr(cpu.EXTENSION, "update", lambda *a: calls.append(update(*a)))

    @given(
        st.lists(st.sampled_from([0, 1, 2, 3, 7, 16]), max_size=3), st.sampled_from([1, 33, 1001])
    )
    def check(sizes, last):
        values, *gradients = (torch.randn(4, *sizes, last).squeeze(-1) for _ in range(4))
        calls.clear()
        with threads(3):
            ours, exact = _step_on_given_gradients(name, values, gradients)
        assert len(calls) == 3
        assert_close(ours, exact.float(), rtol=1e-5, atol=1e-6)
        record_property("drawn", 1)

    check()


@names
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("strided", ["values", "gradients"])
def test_what_the_kernel_does_not_take(name, dtype, strided):
    values, *gradients = (torch.randn(4, 5, 6, dtype=dtype) for _ in range(4))
    if strided == "values":
        values = values.mT.contiguous().mT
    else:
        gradients = [gradient.mT.contiguous().mT for gradient in gradients]
    ours, exact = _step_on_given_gradients(name, values, gradients)
    assert_close(
        ours.to(exact.dtype),
        exact,
        rtol=8 * torch.finfo(dtype).eps,
        atol=2e-3 if dtype.itemsize == 2 else 1e-6,
    )


@names
def test_a_diverged_member_spoils_no_other(backend, name):
    values, *gradients = (torch.randn(4, 13) for _ in range(3))
    gradients[0][1] = math.nan
    ours, exact = _step_on_given_gradients(name, values, gradients)
    assert ours.isnan().any(1).tolist() == [False, True, False, False]
    assert_close(ours, exact.float(), equal_nan=True)


@names
@builds
def test_on_another_device_nothing_is_read(name, build):
    """A meta tensor raises if it is read."""
    together = build([plain() for _ in range(4)]).to("meta")
    optimizer, operators = getattr(optim, name)(together, **SETTINGS[name]), []
    for parameter in together.parameters():
        parameter.grad = torch.empty_like(parameter)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    with Watching():
        optimizer.step()
    assert len(operators) > 4


@names
def test_a_step_between_the_passes_is_noticed(cpu_backend, name):
    layer = linstack.StackedLinearLayer(4, 4, 2)
    optimizer = getattr(optim, name)(layer)
    train(layer, optimizer, 1)
    y = layer(X[:, None].clone().requires_grad_())
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


SCHEDULERS = {
    "cosine": lambda o, rate: lr_scheduler.CosineAnnealingLR(o, 6),
    "one cycle": lambda o, rate: lr_scheduler.OneCycleLR(o, 2 * rate, total_steps=9),
    "warm-up": lambda o, rate: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.StepLR(o, 2)], [2]
    ),
}


@names
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers_scale_every_members_rate(name, schedule):
    models, rates = [plain().double() for _ in range(4)], SETTINGS[name]["lr"]
    together = linstack.stack(copy.deepcopy(models))
    optimizer = getattr(optim, name)(together, **SETTINGS[name])
    train(together, optimizer, 6, schedule(optimizer, max(rates)))
    for member, model in enumerate(models):
        train(model, own := alone(name, model, member), 6, schedule(own, rates[member]))
    assert_members_are(together, models)


def test_what_is_shared_gets_the_means_and_what_is_frozen_keeps_its_values():
    layer = linstack.BatchLinear(4, 2, 3)
    before, optimizer = (
        copy.deepcopy(layer),
        optim.SGD(layer, [1, 0.5, 4.5], weight_decay=[0, 0, 3]),
    )
    layer(X[:3]).sum().backward()
    with linstack.freeze(layer, optimizer, members=[2], shared=False):
        optimizer.step()
    assert_close(before.weight - layer.weight, 2 * (layer.weight.grad + before.weight))
    assert_close((before.bias - layer.bias)[:, 0], torch.tensor([1, 0.5, 0]))


def test_a_group_that_is_added_has_its_own_rate():
    optimizer = optim.SGD(linstack.StackedLinearLayer(2, 4, 2), [1, 3])
    given, inherited = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    optimizer.add_param_group({"params": given, "lr": 0.5})
    optimizer.add_param_group({"params": inherited})
    (given + inherited).sum().backward()
    optimizer.step()
    assert_close([given.tolist(), inherited.tolist()], [[-0.5] * 2, [-2.0] * 2])


def test_another_packages_members():
    import tabm

    model = tabm.TabM.make(n_num_features=4, d_out=1, k=3, d_block=8, arch_type="tabm-packed")
    before, optimizer = copy.deepcopy(model.eval()), optim.AdamW(model, [0.1, 0, 0.1])
    train(model, optimizer, 2)
    assert (model(X) == before(X)).all(0).flatten().tolist() == [False, True, False]


@names
@builds
@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_a_checkpoint_holds_all_settings(name, build, way):
    together = build([plain() for _ in range(4)])
    optimizer = getattr(optim, name)(together, **SETTINGS[name])
    train(together, optimizer, 2)
    if way == "state_dict":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed = getattr(optim, name)(twin := copy.deepcopy(together))
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        duplicate = copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        twin, resumed = duplicate((together, optimizer))
    train(together, optimizer, 2)
    train(twin, resumed, 2)
    assert_close(twin.state_dict(), together.state_dict(), rtol=0, atol=0)


@names
def test_it_resumes_from_torchs_optimizer(name):
    together = linstack.stack([plain() for _ in range(4)])
    train(together, theirs := alone(name, together, 1), 2)
    before, twin = together[3].bias.clone(), copy.deepcopy(together)
    ours = getattr(optim, name)(twin, [2, 1, 0, 2])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(together, theirs, 1)
    train(twin, ours, 1)
    factors = torch.tensor([1, 0.5, 0, 1])[:, None]
    assert_close(twin[3].bias - before, factors * (together[3].bias - before), atol=1e-7, rtol=1e-3)


def test_a_state_that_does_not_fit_is_refused():
    layers = [linstack.StackedLinearLayer(count, 4, 2) for count in (3, 2)]
    optimizer = optim.AdamW(layers[1], [1, 2])
    train(layers[0], uniform := optim.AdamW(layers[0]), 1)
    states = {
        "for each of 2 members": optim.AdamW(layers[0], [1, 2, 3]),
        r"exp_avg to have shape \(2, 2, 4\), got \(3, 2, 4\)": uniform,
        "without amsgrad": torch.optim.AdamW(layers[1].parameters(), amsgrad=True),
        "decoupled": torch.optim.Adam(layers[1].parameters(), weight_decay=1),
    }
    for message, other in states.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 2


def test_a_gradient_scaler_unscales_and_skips():
    layer = linstack.StackedLinearLayer(2, 4, 1)
    optimizer, scaler = optim.SGD(layer, [1, 2]), torch.amp.GradScaler("cpu")
    before = layer.bias.clone()
    for factor in (math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * layer(X[:1, None]).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close((before - layer.bias).flatten(), torch.tensor([1.0, 2]))


def test_a_closure_gives_the_gradients_and_the_loss():
    layer = linstack.StackedLinearLayer(2, 4, 1)
    optimizer, before = optim.SGD(layer, [1, 2]), layer.bias.clone()
    with torch.no_grad():
        assert optimizer.step(lambda: layer(X[:1, None]).sum().backward() or 7) == 7
    assert_close((before - layer.bias).flatten(), torch.tensor([1.0, 2]))


def test_sparse_gradients_are_for_sgd():
    models = [nn.Embedding(5, 2, sparse=True) for _ in range(2)]
    together, before = linstack.Ensemble(models), torch.stack([m.weight.detach() for m in models])
    together(torch.tensor([3])).sum().backward()
    with pytest.raises(RuntimeError, match=r"no sparse gradient, got one of shape \(5, 2\)"):
        optim.AdamW(together).step()
    optim.SGD(together, [1, 2], momentum=0.5).step()
    changes = before - torch.stack([m.weight for m in models])
    assert_close(changes.sum(2), torch.tensor([[0, 0, 0, 2.0, 0], [0, 0, 0, 4, 0]]))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_settings_may_be_arrays(form):
    settings = {"lr": form([0.5, 0.25]), "betas": form([[0.5, 0.75], [0.25, 0.875]])}
    group = optim.AdamW(linstack.StackedLinearLayer(2, 4, 2), **settings).param_groups[0]
    assert (group["lr"], group["lr_factors"]) == (0.5, (1, 0.5))
    assert group["betas"] == ((0.5, 0.25), (0.75, 0.875))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": [1, 2]}, r"lr for each of 3 members, got \[1, 2\]"),
        ({"lr": -1}, "lr to be finite and at least 0, got -1"),
        ({"lr": [1, -2, 3]}, "got -2"),
        ({"lr": "1e-3"}, "got '1e-3'"),
        ({"lr": None}, "got None"),
        ({"lr": [1, math.inf, 3]}, "got inf"),
        ({"eps": math.nan}, "got nan"),
        ({"weight_decay": torch.ones(3, 1)}, r"got \[1.0\]"),
        ({"betas": (0.9, 1)}, "from 0 to below 1, got 1"),
        ({"betas": 0.9}, "a pair for each of 3 members, got 0.9"),
        ({"betas": ([0.9, 0.8, 0.7], 0.99)}, "a pair for each of 3 members"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        optim.AdamW(linstack.StackedLinearLayer(3, 4, 2), **settings)


def test_it_needs_a_model_with_members():
    with pytest.raises(TypeError, match="Module, got generator"):
        optim.SGD(linstack.StackedLinearLayer(3, 4, 2).parameters())
    with pytest.raises(ValueError, match="expected an Ensemble"):
        optim.SGD(plain())


@pytest.mark.parametrize(("key", "value"), [("lr", [1, 2, 3]), ("weight_decay", [1]), ("eps", -1)])
def test_a_bad_change_of_a_group_changes_no_parameter(key, value):
    layer = linstack.StackedLinearLayer(3, 4, 2)
    optimizer, before = optim.AdamW(layer), copy.deepcopy(layer.state_dict())
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    optimizer.param_groups[1][key] = value
    with pytest.raises(ValueError, match=key):
        train(layer, optimizer, 1)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_the_kernel_raises_for_a_state_of_another_size(cpu_backend):
    layer = linstack.StackedLinearLayer(3, 4, 2)
    train(layer, optimizer := optim.AdamW(layer), 1)
    optimizer.state[layer.bias]["exp_avg"], before = torch.zeros(2, 2), layer.weight.clone()
    with pytest.raises(RuntimeError, match=r"state to have shape \(6\), got \(4\)"):
        optimizer.step()
    assert torch.equal(layer.weight, before)


def test_a_parameter_may_move_to_another_group_but_not_be_replaced():
    layer = linstack.StackedLinearLayer(2, 4, 1)
    optimizer, before = optim.SGD(layer, [1, 2]), layer.bias.clone()
    optimizer.param_groups[0]["params"] = []
    optimizer.add_param_group({"params": layer.bias})
    layer(X[:1, None]).sum().backward()
    optimizer.step()
    assert_close((before - layer.bias).flatten(), torch.tensor([1.0, 2]))
    optimizer.param_groups[1]["params"] = [copy.deepcopy(layer.bias)]
    with pytest.raises(RuntimeError, match=r"shape \(2, 1\) has been replaced"):
        optimizer.step()


def test_a_cuda_graph_is_refused(monkeypatch):
    layer = linstack.StackedLinearLayer(2, 4, 1).double()
    optimizer = optim.AdamW(layer)
    outputs(layer).sum().backward()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="cannot capture linstack's AdamW"):
        optimizer.step()
