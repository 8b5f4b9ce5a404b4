"""`Ensemble(models)` is the loop over the models."""

import copy
import gc
import io
import random
import re
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, reject
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import Ensemble
from linstack._ensemble.containers import tensors_in
from linstack._ensemble.mapped.mode import Vectorising

from .any_models import ZOO, Critic, LinearWithANorm, Made, cnn, transformer, with_statistics
from .support import chains_behind, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
looping = pytest.mark.usefixtures("_may_loop")
X = torch.linspace(-2, 2, 24).view(6, 4).sin()


@pytest.fixture
def _may_loop():
    warnings.filterwarnings("ignore", ".*member by member")


def _loop(models, *args):
    outputs = zip(*(tensors_in(model(*args)) for model in models), strict=True)
    return [torch.stack(same) for same in outputs]


def _step(run, parameters, inputs, seed):
    """The outputs, the gradients of the inputs, and the inputs as the call has left them."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    random.seed(seed)
    np.random.seed(seed)
    outputs = tensors_in(run(*inputs))
    for parameter in parameters:
        parameter.grad = None
    loss = sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in outputs)
    if loss.requires_grad:
        loss.backward()
    return outputs, [x.grad for x in inputs], inputs


def _assert_members_equal(ensemble, models, members=None, **tolerance):
    """In parameters, buffers and gradients."""
    stacked = ensemble.stacked.state_dict(keep_vars=True)
    for member, model in zip(members or range(len(models)), models, strict=True):
        for name, expected in model.state_dict(keep_vars=True).items():
            row = member if stacked[name].dim() > expected.dim() else ...
            assert_close(stacked[name][row], expected, **tolerance)
            if expected.grad is not None:
                assert_close(stacked[name].grad[row], expected.grad, **tolerance)
            elif stacked[name].grad is not None:
                assert not stacked[name].grad[row].any()


@pytest.mark.parametrize("members", [None, [2, 0]], ids=["all", "view"])
@pytest.mark.parametrize("name", ZOO)
def test_outputs_gradients_and_buffers_are_the_loops(name, members):
    case = ZOO[name]
    originals, models = case.models()
    ensemble = Ensemble(originals)
    run = ensemble if members is None else linstack.member_view(ensemble, members)
    chosen = nn.ModuleList(models[m] for m in members or range(3))
    close = {"atol": 1e-4, "rtol": 1e-4}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "There is a performance drop")  # This is torch's own.
        for seed, training in enumerate([True, True, False, True]):
            ensemble.train(training)
            chosen.train(training)
            inputs = case.inputs()
            found = _step(run, run.parameters(), inputs, seed)
            expected = _step(lambda *xs: _loop(chosen, *xs), chosen.parameters(), inputs, seed)
            assert_close(found, expected, **close)
            _assert_members_equal(ensemble, chosen, members, **close)
    told = [str(warning.message) for warning in caught if warning.category is UserWarning]
    if case.told:
        assert len(told) == 1
        assert re.search(f"member by member, because .*{case.told}", told[0])
    elif members is None:
        assert told == []

    # A state that a call left is each member's own, also in the members that it did not run.
    inputs = case.inputs()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = linstack.unstack(ensemble)
        expected = _step(lambda *xs: _loop(models, *xs), (), inputs, 9)
        assert_close(_step(ensemble, (), inputs, 9), expected, **close)
        assert_close(_step(lambda *xs: _loop(plain, *xs), (), inputs, 9), expected, **close)


def _wide_critics():
    return [
        nn.Sequential(LinearWithANorm(20, 33), nn.Linear(33, 70), nn.GELU(), nn.Linear(70, 2))
        for _ in range(3)
    ]


@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2]])
def test_every_backend_against_float64(backend, members):
    models = [model.to(backend.device) for model in _wide_critics()]
    ensemble, x = Ensemble(models), backend.randn(5, 2, 20)
    exact = [models[member].double() for member in members]
    y = linstack.member_view(ensemble, members)(x)
    (expected,) = _loop(exact, x.double())
    assert ran_on_a_kernel(y) == (backend.name in ("cpu", "triton"))
    assert_close(y, expected.float())
    y.square().sum().backward()
    expected.square().sum().backward()
    _assert_members_equal(ensemble, exact, members, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_a_run_is_one_chain_whether_it_is_written_with_modules_or_functions():
    y = Ensemble([Critic(), Critic()])(X[:, :3], X[:, :2])
    assert chains_behind(y) == [["product", "shift", "relu"] * 2 + ["product", "shift"]]
    y = Ensemble([LinearWithANorm(4, 8, p=0.1) for _ in range(2)])(X)
    assert chains_behind(y) == [
        ["product", "shift", "seeded dropout", "norm", "scale", "shift", "mish"]
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dropout(),
        lambda: nn.Sequential(nn.Linear(64, 64), nn.Dropout()),
        lambda: nn.Sequential(nn.Linear(64, 64), nn.Softplus(), nn.Dropout1d()),
        lambda: Made(lambda m, x: x * torch.randint(2, (64, 64))),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_member_draws_its_own_dropout_and_a_seed_repeats_it(build, dtype):
    model, x = build().to(dtype), torch.ones(64, 64, dtype=dtype)
    ensemble = Ensemble([copy.deepcopy(model) for _ in range(2)])
    torch.manual_seed(3)
    first, second = y = ensemble(x)
    assert 0.25 < ((first == 0) != (second == 0)).float().mean() < 0.75
    assert not torch.equal(ensemble(x), y)
    torch.manual_seed(3)
    assert torch.equal(ensemble(x), y)


def test_the_models_are_left_alone_and_what_they_share_is_not_copied():
    trunk = nn.Linear(4, 4)
    models = [nn.Sequential(trunk, nn.Linear(4, 2)) for _ in range(3)]
    ensemble = Ensemble(models)
    ensemble(X).sum().backward()
    assert ensemble.stacked[0] is trunk
    assert trunk.weight.grad is not None
    assert models[0][1].weight.grad is None
    assert [tuple(p.shape) for p in ensemble.parameters()] == [(4, 4), (4,), (3, 2, 4), (3, 2)]
    for other in (copy.deepcopy(ensemble), linstack.select_members(ensemble, [1, 0, 2])):
        assert other.stacked[0] is not trunk
        assert other.stacked[0].weight.shape == (4, 4)
    first, second, _ = linstack.unstack(ensemble)
    assert first[0] is second[0] is not trunk


def test_a_shared_buffer_stays_shared_when_the_ensemble_is_moved():
    table = torch.randn(3, 4)
    models = [Made(lambda m, x: m.a(x) @ m.buffer.T, buffer=table) for _ in range(3)]
    y = Ensemble(models).double()(X.double())
    assert_close([y.float()], _loop(models, X))


def test_later_settings_and_hooks_take_effect():
    ensemble = Ensemble([nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(1.0)) for _ in range(2)])
    y, seen = ensemble(X), []
    ensemble.stacked[1].negative_slope = 0.0
    assert_close(ensemble(X), y.relu())
    with ensemble.stacked[0].register_forward_hook(lambda module, args, z: seen.append(z)):
        with pytest.warns(UserWarning, match=r"0 \(Linear\) has a hook"):
            ensemble(X)
        assert_close(torch.stack(seen), y)
    assert chains_behind(ensemble(X))


@looping
@pytest.mark.parametrize("build", [with_statistics, lambda: Made(lambda m, x: m.a(x).cpu())])
def test_map_gives_members_their_own_data(build):
    models = [build() for _ in range(3)]
    ensemble, xs, scale = Ensemble(models), torch.randn(6, 3, 4), torch.randn(6, 1)

    def loss(model, batch, scale):
        return {"loss": (model(batch["x"]) * scale).square().mean()}

    expected = torch.stack([loss(m, {"x": xs[:, k]}, scale)["loss"] for k, m in enumerate(models)])
    for in_dims in [(1, None), ({"x": -2}, None)]:
        assert_close(ensemble.map(loss, {"x": xs}, scale, in_dims=in_dims)["loss"], expected)
    read = ensemble.map(lambda m, x: m(x).sum().item(), xs.transpose(0, 1), in_dims=0)
    assert read == pytest.approx([m(xs[:, k]).sum().item() for k, m in enumerate(models)], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "in_dims", "message"),
    [
        ((X,), 0, r"3 members along dim 0 .* \(6, 4\)"),
        ((X,), 2, r"along dim 2"),
        ((X, X), (None,), r"one entry for each argument, got \(None,\)"),
        ((5,), 0, "5, which holds no tensor"),
    ],
)
def test_map_refuses_wrong_in_dims(arguments, in_dims, message):
    with pytest.raises(ValueError, match=message):
        Ensemble([Critic() for _ in range(3)]).map(print, *arguments, in_dims=in_dims)


@pytest.mark.parametrize(
    ("make", "is_joined"),
    [
        (lambda h: distributions.Normal(h, 2.0), True),
        (lambda h: distributions.Categorical(logits=h), True),
        (lambda h: distributions.Independent(distributions.Normal(h, h.exp()), 1), True),
        (lambda h: distributions.MultivariateNormal(h, scale_tril=torch.eye(4)), False),
    ],
)
def test_a_distribution_gains_the_dimension_or_comes_as_a_list(make, is_joined):
    models = [Made(lambda m, x: make(m.a(x))) for _ in range(4)]
    found, value = Ensemble(models)(X[:4]), models[0](X[:4]).sample()
    expected = torch.stack([model(X[:4]).log_prob(value) for model in models])
    if is_joined:
        assert found.sample().shape == (4, *value.shape)
        assert_close(found.log_prob(value), expected)
    else:
        assert_close(torch.stack([each.log_prob(value) for each in found]), expected)


def test_other_objects_come_as_a_list_and_equal_values_once():
    models = [Made(lambda m, x: (SimpleNamespace(y=m.a(x)), "name", None)) for _ in range(2)]
    objects, name, nothing = Ensemble(models)(X)
    assert_close([each.y for each in objects], [model.a(X) for model in models])
    assert (name, nothing) == ("name", None)


def test_an_output_is_the_users_own():
    ensemble = Ensemble([Made(lambda m, x: (m.a(x).sigmoid(), m.a.bias, x)) for _ in range(2)])
    before, x = copy.deepcopy(ensemble.state_dict()), X.clone()
    sum(y.zero_().view(-1).sum() for y in ensemble(x)).backward()
    assert_close([ensemble.state_dict(), x], [before, X])


_KEPT = []


class _Keeps(nn.Linear):
    def forward(self, x):
        _KEPT.append(super().forward(x))


def test_what_is_kept_outside_the_model_is_each_members_own():
    models, kept = [_Keeps(4, 2) for _ in range(3)], []
    with pytest.warns(UserWarning, match="outside the model"):
        Ensemble(models)(X)
    with pytest.warns(UserWarning, match="outside the model"):
        Ensemble(models).map(lambda m: kept.append(nn.Linear.forward(m, X)))
    assert_close([_KEPT, kept], [[nn.Linear.forward(model, X) for model in models]] * 2)


def test_an_argument_that_the_model_changes_is_changed_by_each_member():
    models, log = [Made(lambda m, x, log: log.append(m.a(x))) for _ in range(3)], []
    with pytest.warns(UserWarning, match="changes one of its arguments"):
        assert Ensemble(models)(X, log) is None
    assert_close(log, [model.a(X) for model in models])


@pytest.mark.parametrize(
    ("build", "x", "error"),
    [
        (with_statistics, torch.ones(6, 5), RuntimeError),
        (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(3, 1)), X, RuntimeError),
        (lambda: nn.Embedding(3, 2), torch.tensor([3]), IndexError),
        (lambda: nn.Embedding(3, 2), torch.tensor([-1]), IndexError),
    ],
)
def test_a_bad_input_gets_the_models_own_error(build, x, error):
    models = [build() for _ in range(3)]
    ensemble = Ensemble(models)
    with pytest.raises(error) as own:
        models[0](x)
    with pytest.raises(error, match=re.escape(str(own.value))):
        ensemble(x)
    _assert_members_equal(ensemble, models)


@looping
def test_outputs_that_cannot_be_stacked_are_named():
    models = [Made(lambda m, x: x[m.buffer], buffer=torch.arange(6) < k) for k in (1, 2)]
    with pytest.raises(ValueError, match=r"one shape in all members, got \[\(1, 4\), \(2, 4\)\]"):
        Ensemble(models)(X)
    models = [Made(lambda m, x: [x] * m.buffer.item(), buffer=torch.tensor(k)) for k in (1, 2)]
    with pytest.raises(ValueError, match="outputs of one structure"):
        Ensemble(models)(X)


def _tied(is_tied):
    model = Made(None)
    model.b.weight = model.a.weight if is_tied else model.b.weight
    return model


def _scaled(factor):
    return Made(lambda m, x: x * factor)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda: [Critic(8), Critic(9)], r"weight of fc1 \(Linear\) is \(8, 5\) .* \(9, 5\)"),
        (lambda: [nn.ReLU(), nn.ReLU(), nn.Tanh()], "ReLU in model 0 and Tanh in model 2"),
        (lambda: [nn.Dropout(0.1), nn.Dropout(0.2)], r"p of the model \(Dropout\) is 0.1 .* 0.2"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)], "bias .* None in model 1"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2).double()], "float64"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)], "frozen in model 1"),
        (lambda: [nn.Dropout(), nn.Dropout().eval()], "training .* False in model 1"),
        (lambda: [Made(None), Made(None, c=nn.ReLU())], "c is absent in model 0 and ReLU"),
        (lambda: [Made(F.relu), Made(F.elu)], "function of the model"),
        (lambda: [Made(None, cfg=SimpleNamespace(p=p)) for p in (1, 2)], r"cfg\.p .* 1 .* 2"),
        (lambda: [_scaled(1), _scaled(2)], "function .* 1 in model 0 and 2"),
        (lambda: [_tied(False), _tied(True)], "not tied in model 0 and tied to weight of a"),
        (lambda: [a := Critic(), Critic(), a], "model 2 shares weight of fc1"),
        (lambda: [nn.LazyLinear(2)], "Call each model once"),
        (lambda: [nn.Embedding(2, 2, sparse=True)], "sparse=False"),
        pytest.param(
            lambda: [torch.jit.script(nn.Linear(2, 2))],
            "compile the Ensemble",
            marks=pytest.mark.torchscript,
        ),
        (list, "at least one model"),
    ],
)
def test_models_that_differ_or_do_not_suit_are_named(models, message):
    with pytest.raises(ValueError, match=message):
        Ensemble(models())


def test_one_model_several_times_is_told_and_one_model_alone_is_copied():
    model = with_statistics().eval()
    with pytest.warns(UserWarning, match="build each model anew"):
        ensemble = Ensemble([model] * 3)
    assert_close([ensemble(X)], _loop([model] * 3, X))
    assert Ensemble([model]).stacked[0].weight.shape == (1, 4, 4)
    with pytest.raises(TypeError, match="several models, got one Sequential"):
        Ensemble(model)


def test_a_layer_that_is_added_later_needs_members():
    ensemble = Ensemble([with_statistics() for _ in range(3)])
    ensemble.stacked.append(nn.Linear(2, 5))
    with pytest.raises(
        ValueError, match=r"3 members in weight of 4 \(Linear\), got shape \(5, 2\)"
    ):
        ensemble(X)


def test_it_trains_as_the_models_do_with_a_polyak_target():
    models = nn.ModuleList(with_statistics() for _ in range(3))
    ensemble = Ensemble(models)
    ends = []
    for online, run in ((ensemble, lambda m: m(X)), (models, lambda m: _loop(m, X)[0])):
        target, optimizer = copy.deepcopy(online), torch.optim.SGD(online.parameters(), 0.01, 0.9)
        for _ in range(3):
            optimizer.zero_grad()
            (run(online) - 1).square().sum().backward()
            optimizer.step()
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.3)
        ends.append([run(online.eval()), run(target.eval())])
    assert_close(*ends, atol=1e-4, rtol=1e-4)


def test_state_dicts_and_pickles():
    ensemble, file = Ensemble([cnn() for _ in range(3)]), io.BytesIO()
    x = torch.randn(5, 1, 8, 8)
    ensemble(x)
    torch.save(ensemble.eval(), file)
    assert b"linstack._" not in file.getvalue()
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), ensemble(x))
    fresh = Ensemble([cnn() for _ in range(3)]).eval()
    fresh.load_state_dict(ensemble.state_dict())
    assert_close(fresh(x), ensemble(x))
    with pytest.raises(RuntimeError, match="the checkpoint has 3 members, and the model has 2"):
        Ensemble([cnn(), cnn()]).load_state_dict(ensemble.state_dict())


@pytest.mark.parametrize("name", ["critic", "branch", "transformer", "cnn", "one row"])
@pytest.mark.parametrize(
    "way", ["checkpoint", "inference", "autocast", "second order", "grad", "threads"]
)
def test_in_other_surroundings(name, way):
    if name == "branch":
        warnings.filterwarnings("ignore", ".*member by member")
    models = nn.ModuleList(ZOO[name].models()[0]).train(name != "cnn")
    ensemble, inputs = Ensemble(models), ZOO[name].inputs()
    close = {"atol": 1e-4, "rtol": 1e-3}
    expected = _loop(models, *inputs)[0]
    if way == "inference":
        with torch.inference_mode():
            assert_close(ensemble(*inputs), expected, **close)
    elif way == "autocast":
        with torch.autocast("cpu"):
            assert_close(ensemble(*inputs), _loop(models, *inputs)[0], atol=0.05, rtol=0.05)
    elif way == "threads":
        with ThreadPoolExecutor(4) as pool:
            assert_close(
                [*pool.map(lambda _: ensemble(*inputs), range(8))], [expected] * 8, **close
            )
    if way == "second order" and name != "transformer":  # Torch's fused attention has none.
        for y, model in ((ensemble(*inputs), ensemble), (expected, models)):
            wanted = [*model.parameters()]
            first = torch.autograd.grad(y.sin().sum(), wanted, create_graph=True, allow_unused=True)
            sum(g.square().sum() for g in first if g is not None).backward()
    elif way == "grad":
        values = dict(ensemble.named_parameters())
        loss = torch.func.grad(
            lambda v: torch.func.functional_call(ensemble, v, inputs).sin().sum()
        )
        for key, gradient in loss(values).items():
            values[key].grad = gradient
        expected.sin().sum().backward()
    else:
        y = (
            ensemble
            if way != "checkpoint"
            else lambda *x: checkpoint(ensemble, *x, use_reentrant=False)
        )
        y(*inputs).sin().sum().backward()
        expected.sin().sum().backward()
    _assert_members_equal(ensemble, models, **close)


def test_autocast_makes_the_casts_that_it_makes_for_one_model():
    def losses(m, x):
        y = m.conv(m.a(x).T).T
        return y, F.cross_entropy(y, torch.arange(6) % 4), F.l1_loss(y, m.b(x)), y.tanh()

    models = [Made(losses, conv=nn.Conv1d(4, 4, 1)) for _ in range(2)]
    with torch.autocast("cpu"):
        found, expected = Ensemble(models)(X), _loop(models, X)
    assert [y.dtype for y in found] == [
        torch.bfloat16,
        torch.float32,
        torch.float32,
        torch.bfloat16,
    ]
    assert_close(list(found), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_runs_are_fused_in_mixed_precision(dtype):
    def ends_outside(m, x):
        with torch.autocast("cpu", enabled=dtype is torch.float32):
            y = m.b(m.norm(m.a(x)).tanh())
        return y, m.a(x)

    models = [Made(ends_outside, norm=nn.LayerNorm(4)).to(dtype) for _ in range(2)]
    found = Ensemble(models)(X.to(dtype))
    assert chains_behind(found[0])[0].count("product") == 2
    assert_close(list(found), _loop(models, X.to(dtype)), atol=0.03, rtol=0.03)


@looping
def test_a_step_between_a_call_and_its_backward_pass_is_an_error():
    ensemble = Ensemble(ZOO["branch"].models()[0])
    y = ensemble(X)
    with torch.no_grad():
        ensemble.stacked.a.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@looping
@pytest.mark.parametrize("name", ["critic", "branch"])
def test_a_call_keeps_no_tensor_alive(name):
    ensemble, inputs = Ensemble(ZOO[name].models()[0]), ZOO[name].inputs()
    ensemble(*inputs)
    inputs = [x.clone() for x in inputs]
    memory = weakref.ref(inputs[0].untyped_storage())
    gc.disable()
    try:
        ensemble(*inputs)
        del inputs
        assert memory() is None
    finally:
        gc.enable()


@looping
def test_members_may_have_members_of_their_own():
    for build in (
        lambda: nn.Sequential(linstack.BatchLinear(4, 2, num_estimators=2)),
        lambda: Ensemble([nn.Linear(4, 2) for _ in range(5)]),
        lambda: linstack.accelerate(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))),
    ):
        models = [build() for _ in range(3)]
        ensemble = linstack.select_members(Ensemble(models), [2, 0])
        assert_close([ensemble(X)], _loop([models[2], models[0]], X))
        assert_close([ensemble(X)], _loop(linstack.unstack(ensemble), X))


def test_update_bn_gives_each_member_its_statistics():
    models = [with_statistics() for _ in range(3)]
    ensemble = Ensemble(models)
    with pytest.warns(UserWarning, match="member by member"):
        torch.optim.swa_utils.update_bn([X, X + 1], ensemble)
    for model in models:
        torch.optim.swa_utils.update_bn([X, X + 1], model)
    _assert_members_equal(ensemble, models)
    assert ran_on_a_kernel(ensemble(X))


@looping
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_padded_positions_get_what_each_encoder_gives_them(needs_gradients):
    warnings.filterwarnings("ignore", ".*nested tensors")
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    models = [nn.TransformerEncoder(layer, 1).eval() for _ in range(2)]
    inputs = X.view(2, 3, 4), None, torch.arange(3) >= torch.tensor([[3], [2]])
    with torch.set_grad_enabled(needs_gradients):
        assert_close([Ensemble(models)(*inputs)], _loop(models, *inputs))


@looping
def test_a_repeated_member_has_a_state_of_its_own():
    originals, models = ZOO["list"].models()
    ensemble = Ensemble(originals)
    for x in (X, X + 1):
        ensemble(x)
        models[1](x)
    twice, expected = linstack.select_members(ensemble, [1, 1]), models[1](-X)
    assert_close(twice(-X), expected.expand(2, -1, -1))


def test_the_attention_of_a_transformer_draws_dropout():
    model = transformer(p=0.5)
    first, second = Ensemble([copy.deepcopy(model) for _ in range(2)])(torch.ones(2, 3).long())
    assert not torch.allclose(first, second)


def _compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager"} | options)


@looping
@pytest.mark.parametrize(
    ("name", "is_whole"),
    [
        ("critic", True),
        ("tied", True),
        ("structures", torch.__version__ >= "2.13"),  # Before that, Dynamo cannot copy an object.
        pytest.param("cnn", True, marks=pytest.mark.slow),
        pytest.param("transformer", True, marks=pytest.mark.slow),
        *((name, False) for name in ("buffers", "shared statistics", "lstm", "gradient hook")),
    ],
)
def test_compiled(name, is_whole):
    warnings.filterwarnings("ignore", "There is a performance drop")
    originals, models = map(nn.ModuleList, ZOO[name].models())
    ensemble = Ensemble(originals)
    compiled = _compiled(ensemble, fullgraph=is_whole)
    for seed, training in enumerate([True, False]):
        inputs = ZOO[name].inputs()
        found = _step(compiled.train(training), ensemble.parameters(), inputs, seed)
        expected = _step(
            lambda *xs: _loop(models.train(ensemble.training), *xs),
            models.parameters(),
            inputs,
            seed,
        )
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        _assert_members_equal(ensemble, models, atol=1e-4, rtol=1e-4)


def _twice(model, x):
    return model(x) * 2


def test_compiled_code_calls_the_kernel_and_maps(kernel_calls):
    models, xs = [with_statistics() for _ in range(3)], torch.randn(3, 6, 4)
    ensemble = Ensemble(models)
    compiled = _compiled(lambda xs: ensemble.map(_twice, xs, in_dims=0), fullgraph=True)
    assert_close(
        compiled(xs), torch.stack([_twice(*pair) for pair in zip(models, xs, strict=True)])
    )
    kernel_calls.clear()
    compiled(xs).sum().backward()
    assert [call.name for call in kernel_calls] == ["forward"] * 2 + ["backward"] * 2


def test_a_model_that_breaks_the_graph_runs_uncompiled():
    models = [Made(lambda m, x: (print(end=""), m.b(m.a(x)))[1]) for _ in range(2)]
    y = _compiled(Ensemble(models))(X)
    assert chains_behind(y)
    assert_close([y], _loop(models, X))


def test_export():
    models = [transformer().eval() for _ in range(2)]
    tokens = torch.randint(9, (3, 4))
    exported = torch.export.export(Ensemble(models), (tokens,)).module()
    assert_close([exported(tokens.flip(0))], _loop(models, tokens.flip(0)), atol=1e-5, rtol=1e-4)


def test_a_model_of_torchs_layers_runs_its_code_only_until_it_is_known(monkeypatch):
    models = [
        nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Tanh(), nn.Linear(5, 2)) for _ in "abc"
    ]
    ensemble, calls = Ensemble(models).eval(), []
    run = Vectorising.run
    monkeypatch.setattr(Vectorising, "run", lambda *given: calls.append(1) or run(*given))
    (expected,) = _loop([model.eval() for model in models], X)
    for members in ([0, 1, 2], [0, 1, 2], [2, 0], [2, 0, 1]):
        assert_close(linstack.member_view(ensemble, members)(X), expected[members])
    assert len(calls) == 1
    assert not torch.equal(ensemble.train()(X), ensemble(X))
    ensemble.stacked[2] = nn.Identity()
    assert not torch.allclose(ensemble.eval()(X), expected)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ensemble(X.T)


def test_the_critics_of_stable_baselines():
    from gymnasium.spaces import Box
    from stable_baselines3.sac.policies import SACPolicy

    spaces = [(Box(-1, 1, (3,)), Box(-1, 1, (2,), seed=seed)) for seed in range(3)]
    critics = [SACPolicy(*own, lambda _: 0.1, net_arch=[8, 8]).critic for own in spaces]
    inputs = X[:, :3], X[:, :2]
    for critic in critics:
        sum(critic(*inputs)).sum().backward()
        critic.optimizer.step()
    ensemble = Ensemble(critics)
    assert critics[0].optimizer.state
    assert not ensemble.stacked.optimizer.state
    assert_close(list(values := ensemble(*inputs)), _loop(critics, *inputs))
    assert len(chains_behind(sum(values))) == 2
    assert_close(ensemble.map(type(critics[0]).q1_forward, *inputs), values[0])


def _without_gradient(function):
    def run(m, a, b):
        with torch.no_grad():
            return function(m, a, b)

    return run


# Each takes the model and two earlier values. The kernels take most, and the rest end a run.
OPERATIONS = [
    *[lambda m, a, b: m.a(a), lambda m, a, b: m.b(a), lambda m, a, b: m.shared(a)] * 2,
    lambda m, a, b: F.linear(a, m.b.weight),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: F.layer_norm(a, (4,), eps=0.1),
    lambda m, a, b: F.relu(a),
    lambda m, a, b: F.leaky_relu(a, 0.3, inplace=True),
    lambda m, a, b: F.silu(a, inplace=True),
    lambda m, a, b: F.elu(a, 0.5),
    lambda m, a, b: F.gelu(a, approximate="tanh"),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: torch.tanh(a),
    lambda m, a, b: F.dropout(a, 0.5, training=False),
    lambda m, a, b: a + b,
    lambda m, a, b: a.add_(b.detach().clone()),
    lambda m, a, b: a.view(-1).view(a.shape),
    lambda m, a, b: a.detach(),
    _without_gradient(lambda m, a, b: m.a(a)),
    _without_gradient(lambda m, a, b: F.mish(a)),
]
_INSTRUCTIONS = st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 5)] * 2, st.booleans())


def _run_program(m, x, program):
    values = [x * 1]
    for operation, first, second, forgets in program:
        first = -1 if first > 2 else first % len(values)
        values.append(operation(m, values[first], values[second % len(values)]))
        if forgets:
            del values[-2]
    return values


_ADD_IN_PLACE, _LINEAR = OPERATIONS[-5], OPERATIONS[0]


@given(st.lists(_INSTRUCTIONS, min_size=1, max_size=9))
@example([(_LINEAR, 0, 0, False), (_ADD_IN_PLACE, 0, 1, False)])
def test_drawn_programs_that_reuse_forget_and_overwrite_their_values(program):
    torch.manual_seed(0)
    shared = nn.Linear(4, 4).requires_grad_(False)
    models = nn.ModuleList(
        Made(lambda m, x: _run_program(m, x, program), shared=shared, norm=nn.LayerNorm(4, 0.1))
        for _ in range(2)
    )
    ensemble = Ensemble(models)
    try:
        expected = _step(lambda x: _loop(models, x), (), [X], 0)
    except RuntimeError:
        reject()  # The program overwrites what its own backward pass needs.
    with warnings.catch_warnings():
        # vmap cannot add the members' own values into one tensor that they share, so that loops.
        if any(operation is _ADD_IN_PLACE for operation, *_ in program):
            warnings.filterwarnings("ignore", ".*member by member.*inplace arithmetic")
        assert_close(_step(ensemble, (), [X], 0), expected, atol=1e-4, rtol=1e-4)
    _assert_members_equal(ensemble, models, atol=1e-4, rtol=1e-4)
