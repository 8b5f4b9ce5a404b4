"""`Ensemble(models)` is the loop over the models."""

import copy
import gc
import io
import re
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import Ensemble
from tests.any_models import (
    CANNOT_BE_STACKED,
    ZOO,
    Critic,
    LinearWithANorm,
    Made,
    cnn,
    transformer,
    with_statistics,
)
from tests.ensembles import (
    X,
    assert_members_equal,
    both_forms,
    loop,
    step,
    vectorised,
    ways,
    with_a_twin,
)
from tests.support import chains_behind, ran_on_a_kernel

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("at_any_cost"),
]


@both_forms
@pytest.mark.parametrize("members", [None, [2, 0]], ids=["all", "view"])
@pytest.mark.parametrize("name", ZOO)
def test_outputs_gradients_and_buffers_are_the_loops(name, members, stacked):
    case = ZOO[name]
    originals, models = case.models()
    if stacked and name in CANNOT_BE_STACKED:
        with pytest.raises(ValueError, match="cannot stack the models"):
            Ensemble(originals, stacked=True)
        return
    ensemble = Ensemble(originals, stacked=stacked)
    run = ensemble if members is None else linstack.member_view(ensemble, members)
    chosen = nn.ModuleList(models[m] for m in members or range(3))
    close = {"atol": 1e-4, "rtol": 1e-4}
    for seed, training in enumerate([True, True, False, True]):
        run.train(training)
        chosen.train(training)
        inputs = case.inputs()
        with ways() as said:
            found = step(run, ensemble.parameters(), inputs, seed)
        expected = step(lambda *xs: loop(chosen, *xs), chosen.parameters(), inputs, seed)
        assert_close(found, expected, **close)
        assert_members_equal(run, chosen, **close)
        if not case.told:
            assert said == ["vectorised"]
        elif seed == 0 and members is None:
            assert re.search(f"member by member, because .*{case.told}", said[0]), said

    # A state that a call left is each member's own, also in the members that it did not run.
    inputs, plain = case.inputs(), linstack.unstack(ensemble)
    expected = step(lambda *xs: loop(models, *xs), (), inputs, 9)
    assert_close(step(ensemble, (), inputs, 9), expected, **close)
    if name != "closure":  # A copy of a function shares its cells.
        assert_close(step(lambda *xs: loop(plain, *xs), (), inputs, 9), expected, **close)


def _wide_critics():
    return [
        nn.Sequential(LinearWithANorm(20, 33), nn.Linear(33, 70), nn.GELU(), nn.Linear(70, 2))
        for _ in range(3)
    ]


@both_forms
@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2]])
def test_every_backend_against_float64(backend, members, stacked):
    ensemble, models = with_a_twin([m.to(backend.device) for m in _wide_critics()], stacked)
    exact, x = [models[member].double() for member in members], backend.randn(5, 2, 20)
    view = linstack.member_view(ensemble, members)
    with vectorised():
        y = view(x)
    (expected,) = loop(exact, x.double())
    assert ran_on_a_kernel(y) == (backend.name in ("cpu", "triton"))
    assert_close(y, expected.float())
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_members_equal(view, exact, atol=1e-4, rtol=1e-4, check_dtype=False)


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
        lambda: Made(lambda m, x: distributions.Normal(x - 1, 1).rsample().relu()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_member_draws_its_own_dropout_and_a_seed_repeats_it(build, dtype):
    model, x = build().to(dtype), torch.ones(64, 64, dtype=dtype)
    ensemble = Ensemble([copy.deepcopy(model) for _ in range(2)])
    torch.manual_seed(3)
    with vectorised():
        first, second = y = ensemble(x)
    assert 0.25 < ((first == 0) != (second == 0)).float().mean() < 0.75
    assert not torch.equal(ensemble(x), y)
    torch.manual_seed(3)
    assert torch.equal(ensemble(x), y)


@both_forms
def test_what_the_models_share_stays_shared(stacked):
    trunk = nn.Linear(4, 4)
    ensemble = Ensemble([nn.Sequential(trunk, nn.Linear(4, 2)) for _ in range(3)], stacked=stacked)
    with vectorised():
        ensemble(X).sum().backward()
    assert ensemble[1][0] is trunk
    assert trunk.weight.grad is not None
    assert len([*ensemble.parameters()]) == (4 if stacked else 8)
    selected = linstack.select_members(ensemble, [1, 1, 2])
    for first, second, _ in (copy.deepcopy(ensemble), selected, linstack.unstack(ensemble)):
        assert first[0] is second[0] is not trunk
        assert first[1] is not second[1]


@both_forms
def test_a_shared_buffer_follows_when_the_ensemble_is_moved(stacked):
    table = torch.randn(3, 4)
    models = [Made(lambda m, x: m.a(x) @ m.buffer.T, buffer=table) for _ in range(3)]
    ensemble, expected = Ensemble(models, stacked=stacked), loop(models, X)
    ensemble(X)
    with vectorised():
        assert_close([ensemble.double()(X.double()).float()], expected)


@pytest.mark.parametrize("build", [with_statistics, lambda: Made(lambda m, x: m.a(x).cpu())])
def test_map_gives_members_their_own_data(build):
    ensemble, models = with_a_twin(build() for _ in range(3))
    xs, scale = torch.randn(6, 3, 4), torch.randn(6, 1)

    def loss(model, batch, scale):
        return {"loss": (model(batch["x"]) * scale).square().mean()}

    expected = torch.stack([loss(m, {"x": xs[:, k]}, scale)["loss"] for k, m in enumerate(models)])
    for in_dims in [(1, None), ({"x": -2}, None)]:
        with vectorised():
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
    with vectorised():
        found, value = Ensemble(models)(X[:4]), models[0](X[:4]).sample()
    expected = torch.stack([model(X[:4]).log_prob(value) for model in models])
    if is_joined:
        assert found.sample().shape == (4, *value.shape)
        assert_close(found.log_prob(value), expected)
    else:
        assert_close(torch.stack([each.log_prob(value) for each in found]), expected)


def test_other_objects_come_as_a_list_and_equal_values_once():
    models = [Made(lambda m, x: (SimpleNamespace(y=m.a(x)), "name", None)) for _ in range(2)]
    with vectorised():
        objects, name, nothing = Ensemble(models)(X)
    assert_close([each.y for each in objects], [model.a(X) for model in models])
    assert (name, nothing) == ("name", None)


class _Opaque:
    pass


def test_objects_that_cannot_be_compared_always_come_as_a_list():
    ensemble = Ensemble([Made(lambda m, x: (m.a(x), _Opaque())) for _ in range(2)])
    assert [len(ensemble(X)[1]) for _ in range(2)] == [2, 2]


def test_an_output_is_the_users_own():
    ensemble = Ensemble([Made(lambda m, x: (m.a(x).sigmoid(), m.a.bias, x)) for _ in range(2)])
    before, x = copy.deepcopy(ensemble.state_dict()), X.clone()
    sum(y.zero_().view(-1).sum() for y in ensemble(x)).backward()
    assert_close([ensemble.state_dict(), x], [before, X])


class _Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right


torch.utils._pytree.register_pytree_node(
    _Pair, lambda pair: ([pair.left, pair.right], None), lambda children, _: _Pair(*children)
)


def test_an_output_may_be_any_pytree():
    models = [Made(lambda m, x: _Pair(m.a(x), {"b": m.b(x)})) for _ in range(2)]
    with vectorised():
        pair = Ensemble(models)(X)
    expected = [torch.stack([getattr(model, name)(X) for model in models]) for name in "ab"]
    assert_close([pair.left, pair.right["b"]], expected)


def _fills_in(m, batch):
    batch["y"] = m.a(batch["x"])
    return batch


def test_members_that_fill_in_and_return_their_argument():
    models = [Made(_fills_in) for _ in range(3)]
    ensemble, expected = Ensemble(models), torch.stack([model.a(X) for model in models])
    for _ in range(4):
        assert_close(ensemble({"x": X})["y"], expected)
    with vectorised():
        assert_close(ensemble.map(lambda m, batch: m({**batch}), {"x": X})["y"], expected)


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
    ensemble, models = with_a_twin(build() for _ in range(3))
    with pytest.raises(error) as own:
        models[0](x)
    with pytest.raises(error, match=re.escape(str(own.value))):
        ensemble(x)
    assert_members_equal(ensemble, models)


def test_outputs_that_cannot_be_stacked_are_named():
    models = [Made(lambda m, x: x[m.buffer], buffer=torch.arange(6) < k) for k in (1, 2)]
    with pytest.raises(ValueError, match=r"one shape in all members, got \[\(1, 4\), \(2, 4\)\]"):
        Ensemble(models)(X)
    models = [Made(lambda m, x: [x] * m.buffer.item(), buffer=torch.tensor(k)) for k in (1, 2)]
    with pytest.raises(ValueError, match="outputs of one structure"):
        Ensemble(models)(X)


def test_one_model_several_times_draws_several_masks():
    ensemble = Ensemble([nn.Sequential(nn.Linear(4, 64), nn.Dropout())] * 3)
    with vectorised():
        y = ensemble(X)
    assert not torch.equal(y[0], y[1])
    with pytest.raises(TypeError, match="several models, got one Sequential"):
        Ensemble(ensemble[0])


@both_forms
def test_it_trains_as_the_models_do_with_a_polyak_target(stacked):
    ensemble, models = with_a_twin([with_statistics() for _ in range(3)], stacked)
    ends = []
    for online, run in ((ensemble, lambda m: m(X)), (models, lambda m: loop(m, X)[0])):
        target, optimizer = copy.deepcopy(online), torch.optim.SGD(online.parameters(), 0.01, 0.9)
        for _ in range(3):
            optimizer.zero_grad()
            (run(online) - 1).square().sum().backward()
            optimizer.step()
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.3)
        ends.append([run(online.eval()), run(target.eval())])
    assert_close(*ends, atol=1e-4, rtol=1e-4)


@both_forms
@pytest.mark.parametrize("into_stacked", [False, True])
def test_either_form_loads_the_state_dict_of_either(stacked, into_stacked):
    def build(count, stacked):
        trunk = nn.BatchNorm2d(1)
        members = Ensemble([nn.Sequential(trunk, cnn()) for _ in range(count)], stacked=stacked)
        return nn.Sequential(members)

    model, fresh, x = build(3, stacked), build(3, into_stacked).eval(), torch.randn(5, 1, 8, 8)
    model(x)
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh(x), model.eval()(x))
    for count in (2, 5):
        message = f"has 3 members, and the model has {count}|{'Missing' if count > 3 else 'Unexp'}"
        with pytest.raises(RuntimeError, match=message):
            build(count, into_stacked).load_state_dict(model.state_dict())


@both_forms
def test_pickles(stacked):
    ensemble, file = Ensemble([cnn() for _ in range(3)], stacked=stacked), io.BytesIO()
    x = torch.randn(5, 1, 8, 8)
    ensemble(x)
    torch.save(ensemble.eval(), file)
    assert b"linstack._" not in file.getvalue()
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(opened(x), ensemble(x))
    for parameter in opened.parameters():
        parameter.data.zero_()
    assert not opened[1](x).any()


@both_forms
@pytest.mark.parametrize("name", ["critic", "branch", "transformer", "cnn", "one row"])
@pytest.mark.parametrize(
    "way", ["checkpoint", "inference", "autocast", "second order", "grad", "threads"]
)
def test_in_other_surroundings(name, way, stacked):
    ensemble, models = with_a_twin(ZOO[name].models()[0], stacked)
    ensemble.train(name != "cnn"), models.train(name != "cnn")
    inputs = ZOO[name].inputs()
    close = {"atol": 1e-4, "rtol": 1e-3}
    expected = loop(models, *inputs)[0]
    if way == "inference":
        with torch.inference_mode():
            assert_close(ensemble(*inputs), expected, **close)
    elif way == "autocast":
        with torch.autocast("cpu"):
            assert_close(ensemble(*inputs), loop(models, *inputs)[0], atol=0.05, rtol=0.05)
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
    assert_members_equal(ensemble, models, **close)


def test_autocast_makes_the_casts_that_it_makes_for_one_model():
    def losses(m, x):
        y = m.conv(m.a(x).T).T
        return y, F.cross_entropy(y, torch.arange(6) % 4), F.l1_loss(y, m.b(x)), y.tanh()

    models = [Made(losses, conv=nn.Conv1d(4, 4, 1)) for _ in range(2)]
    ensemble = Ensemble(models)
    with torch.autocast("cpu"):
        with pytest.raises(ValueError, match="batch_size"):
            ensemble(X[:5])
        with vectorised():
            found, expected = ensemble(X), loop(models, X)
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
    with vectorised():
        found = Ensemble(models)(X.to(dtype))
    assert chains_behind(found[0])[0].count("product") == 2
    assert_close(list(found), loop(models, X.to(dtype)), atol=0.03, rtol=0.03)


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


@both_forms
def test_members_may_have_members_of_their_own(stacked):
    for build in (
        lambda: nn.Sequential(linstack.BatchLinear(4, 2, num_estimators=2)),
        lambda: Ensemble([nn.Linear(4, 2) for _ in range(5)]),
        lambda: linstack.accelerate(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))),
    ):
        models = [build() for _ in range(3)]
        ensemble = linstack.select_members(Ensemble(models, stacked=stacked), [2, 0])
        assert_close([ensemble(X)], loop([models[2], models[0]], X))
        assert_close([ensemble(X)], loop(linstack.unstack(ensemble), X))


@both_forms
def test_update_bn_gives_each_member_its_statistics(stacked):
    ensemble, models = with_a_twin([with_statistics() for _ in range(3)], stacked)
    torch.optim.swa_utils.update_bn([X, X + 1], ensemble)
    for model in models:
        torch.optim.swa_utils.update_bn([X, X + 1], model)
    assert_members_equal(ensemble, models)
    with vectorised():
        ensemble(X)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_padded_positions_get_what_each_encoder_gives_them(needs_gradients, is_frozen):
    warnings.filterwarnings("ignore", ".*nested tensors")
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    models = [
        nn.TransformerEncoder(layer, 1).eval().requires_grad_(not is_frozen) for _ in range(2)
    ]
    inputs = X.view(2, 3, 4), None, torch.arange(3) >= torch.tensor([[3], [2]])
    with torch.set_grad_enabled(needs_gradients):
        assert_close([Ensemble(models)(*inputs)], loop(models, *inputs))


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
    # Dynamo hides this warning of its own at a break of the graph, unless warnings are errors.
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager"} | options)


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(
    "name", ["critic", "tied", "shared statistics", pytest.param("cnn", marks=pytest.mark.slow)]
)
def test_compiled(name, is_whole, stacked):
    ensemble, models = with_a_twin(ZOO[name].models()[0], stacked)
    compiled = _compiled(ensemble, fullgraph=is_whole)
    for seed, training in enumerate([True, False]):
        inputs = ZOO[name].inputs()
        found = step(compiled.train(training), ensemble.parameters(), inputs, seed)
        models.train(training)
        expected = step(lambda *xs: loop(models, *xs), models.parameters(), inputs, seed)
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert_members_equal(ensemble, models, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize("is_whole", [False, True])
def test_compiled_code_maps_and_sees_a_later_change(stacked, is_whole):
    models = [Made(lambda m, x: {"y": (m.a(x) * m.gain, None)}, gain=2) for _ in range(3)]
    ensemble, xs = Ensemble(models, stacked=stacked), torch.randn(3, 6, 4)
    mapped = _compiled(
        lambda xs: ensemble.map(lambda m, x: m(x), xs, in_dims=0), fullgraph=is_whole
    )
    for models[2].gain in (2, 3):
        expected = [m(x)["y"][0] for m, x in zip(models, xs, strict=True)]
        assert_close(mapped(xs)["y"][0], torch.stack(expected))


@both_forms
def test_compiled_code_vectorises_or_else_traces_the_loop(stacked):
    ensemble, graphs = Ensemble([Critic() for _ in range(3)], stacked=stacked), []
    compiled = _compiled(ensemble, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert chains_behind(compiled(X[:, :3], X[:, :2]))
    assert not graphs
    ensemble[1].fc1.register_forward_hook(lambda module, args, y: -y)
    for _ in range(2):
        assert_close([compiled(X[:, :3], X[:, :2])], loop(ensemble, X[:, :3], X[:, :2]))
    assert len(graphs) == 1


def test_one_graph_sees_a_setting_that_is_changed_on_stacked():
    models = [nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(1.0)) for _ in range(2)]
    ensemble = Ensemble(models, stacked=True)
    y, compiled = ensemble(X), _compiled(ensemble, fullgraph=True)
    for slope in (0.5, 0.25, 0.0):
        ensemble.stacked[1].negative_slope = slope
        assert_close(compiled(X), F.leaky_relu(y, slope))


@pytest.mark.parametrize("kind", ["compiled function", "cond"])
def test_members_that_call_compiled_code(kind):
    twice = _compiled(lambda h: h * 2, fullgraph=True, backend="eager")
    forwards = {
        "compiled function": lambda m, x: twice(m.a(x)),
        "cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.a(x),)),
    }
    ensemble = Ensemble([Made(forwards[kind]) for _ in range(3)])
    with ways() as said:
        assert_close([ensemble(X) for _ in range(3)], loop(ensemble, X) * 3)
    assert "vectorised" not in said


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize("strict", [False, True])
def test_export(stacked, strict):
    ensemble, models = with_a_twin([transformer().eval() for _ in range(2)], stacked)
    tokens = torch.randint(9, (3, 4))
    exported = torch.export.export(ensemble, (tokens,), strict=strict).module()
    assert_close([exported(tokens.flip(0))], loop(models, tokens.flip(0)), atol=1e-5, rtol=1e-4)


def test_a_model_of_torchs_layers_runs_its_code_only_until_it_is_known():
    models = [
        nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Tanh(), nn.Linear(5, 2)) for _ in "abc"
    ]
    ensemble, calls = Ensemble(models), []
    ys = [(torch.manual_seed(1), ensemble(X))[1]]
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code))
    try:
        ys += [(torch.manual_seed(1), ensemble(X))[1] for _ in range(3)]
    finally:
        sys.setprofile(None)
    assert Ensemble.forward.__code__ in calls
    assert nn.Linear.forward.__code__ not in calls
    assert_close(ys, ys[:1] * 4)
    for _ in range(2):
        assert_close([ensemble.eval()(X)], loop(models, X))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ensemble(torch.ones(6, 5))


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
    assert_close(list(values := ensemble(*inputs)), loop(critics, *inputs))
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


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(_INSTRUCTIONS, min_size=1, max_size=9))
@example([(_LINEAR, 0, 0, False), (_ADD_IN_PLACE, 0, 1, False)])
def test_drawn_programs_that_reuse_forget_and_overwrite_their_values(program):
    torch.manual_seed(0)
    shared = nn.Linear(4, 4).requires_grad_(False)
    models = nn.ModuleList(
        Made(lambda m, x: _run_program(m, x, program), shared=shared, norm=nn.LayerNorm(4, 0.1))
        for _ in range(2)
    )
    ensemble, models = with_a_twin(models)
    try:
        expected = step(lambda x: loop(models, x), (), [X], 0)
    except RuntimeError:
        reject()  # The program overwrites what its own backward pass needs.
    with ways() as said:
        assert_close(step(ensemble, (), [X], 0), expected, atol=1e-4, rtol=1e-4)
    # vmap cannot add the members' own values into one tensor that they share.
    assert said == ["vectorised"] or any(each is _ADD_IN_PLACE for each, *_ in program)
    assert_members_equal(ensemble, models, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("labels_dim", [0, None])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum"},
        {"reduction": "none"},
        {"ignore_index": 1},
        {"ignore_index": 1, "label_smoothing": 0.2},
        {"weight": torch.tensor([1.0, 2, 3])},
    ],
    ids=str,
)
def test_a_cross_entropy_inside_map(stacked, labels_dim, options, at_any_cost):
    models = [nn.Sequential(nn.Linear(4, 3), nn.Tanh()) for _ in range(3)]
    ensemble = Ensemble(copy.deepcopy(models), stacked=stacked)
    x, labels = torch.randn(3, 6, 4, requires_grad=True), torch.randint(3, (3, 6))
    labels[2] = 1  # Where all labels are ignored, the mean is NaN and the gradient zero.
    labels = labels if labels_dim == 0 else labels[0].expand(3, -1)

    def loss(model, x, labels):
        return F.cross_entropy(model(x), labels, **options)

    expected = torch.stack(list(map(loss, models, x, labels)))
    given = labels if labels_dim == 0 else labels[0]
    for _ in range(2):
        found = ensemble.map(loss, x, given, in_dims=(0, labels_dim))
    assert chains_behind(found)
    assert_close(found, expected, equal_nan=True)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))
