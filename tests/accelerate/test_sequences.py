"""`accelerate` finds runs of layers, and the model stays the user's to change."""

import abc
import copy
import io
import pickle
import warnings

import pytest
import tabm
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_batch_linear, original_stacked
from linstack import accelerate
from tests.fusing.test_chains import assert_matches_its_layers
from tests.support import (
    assert_as_accurate_under_autocast,
    chains_behind,
    peak_bytes,
    ran_on_a_kernel,
    run_python,
)


def _mlp():
    hidden = nn.Linear(4, 20), nn.Dropout(0.2), nn.LayerNorm(20), nn.LeakyReLU()
    return nn.Sequential(*hidden, nn.Linear(20, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 2))


def _nested():
    return nn.Sequential(_mlp()[:3], nn.Identity(), nn.Sequential(_mlp()[3:]))


def _tabm(arch_type, **options):
    sizes = {"n_num_features": 4, "d_out": 2, "d_block": 20, "k": 3} | options
    return tabm.TabM.make(arch_type=arch_type, **sizes)


def _of(layer):
    return nn.Sequential(layer(4, 20), nn.GELU(), layer(20, 2))


MODELS = {
    "plain": (_mlp, (9, 4)),
    "sequences": (_mlp, (3, 2, 5, 4)),
    "one row": (_mlp, (4,)),
    "nested": (_nested, (9, 4)),
    "stack": (lambda: linstack.stack([_mlp() for _ in range(3)]), (9, 1, 4)),
    "convert": (lambda: linstack.convert(_mlp(), 3), (9, 4)),
    "wrapper": (lambda: linstack.BatchEnsemble(_mlp(), 3, True, True), (9, 4)),
    "tabm": (lambda: _tabm("tabm"), (9, 4)),
    "tabm-mini": (lambda: _tabm("tabm-mini"), (9, 4)),
    "tabm-packed": (lambda: _tabm("tabm-packed"), (9, 4)),
    "scvi-tools": (lambda: _of(lambda *sizes: original_stacked()(3, *sizes)), (9, 3, 4)),
    "torch-uncertainty": (lambda: _of(lambda *sizes: original_batch_linear()(*sizes, 3)), (9, 4)),
}
models = pytest.mark.parametrize(("build", "x_shape"), MODELS.values(), ids=MODELS)


def _seeded(model, x):
    torch.manual_seed(1)
    return model(x)


@models
def test_one_chain_with_torchs_masks(build, x_shape):
    model, x = build(), torch.randn(x_shape, requires_grad=True)
    fused = accelerate(copy.deepcopy(model))
    ys = [_seeded(each, x) for each in (fused, model)]
    gradients = [
        torch.autograd.grad(y.sin().sum(), [x, *each.parameters()], retain_graph=True)
        for y, each in zip(ys, (fused, model), strict=True)
    ]
    assert_close((ys[0], gradients[0]), (ys[1], gradients[1]), atol=1e-4, rtol=1e-4)
    (chain,) = chains_behind(ys[0])
    assert sum("product" in kind for kind in chain) >= 2


@models
def test_the_tree_the_keys_and_copies_stay(build, x_shape):
    model, x = build(), torch.randn(x_shape)
    before = dict(model.named_modules()), list(model.state_dict()), repr(model)
    accelerate(model, fast_dropout=True)
    assert (dict(model.named_modules()), list(model.state_dict()), repr(model)) == before
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(_seeded(twin, x), _seeded(model, x))
        assert chains_behind(twin(x)) == chains_behind(model(x)) != []


def _doubling(module, *rest):
    return 2 * rest[-1] if len(rest) == 2 else (2 * rest[0][0],)


class _Shifted(nn.Tanh):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "hook": lambda m: m[2].register_forward_hook(_doubling),
    "pre-hook": lambda m: m[4].register_forward_pre_hook(_doubling),
    "hook on the whole": lambda m: m.register_forward_hook(_doubling),
    "backward hook": lambda m: m[3].register_full_backward_hook(lambda _, dx, __: (2 * dx[0],)),
    "backward pre-hook": lambda m: m[3].register_full_backward_pre_hook(lambda _, dy: (-dy[0],)),
    "replaced": lambda m: m.__setitem__(3, nn.Softplus()),
    "subclass": lambda m: m.__setitem__(5, _Shifted()),
    "appended": lambda m: m.append(nn.Mish()),
    "deleted": lambda m: m.__delitem__(5),
    "own forward": lambda m: setattr(m[5], "forward", torch.sin),
    "p": lambda m: setattr(m[1], "p", 0.6),
    "p of one": lambda m: setattr(m[6], "p", 1),
    "slope": lambda m: setattr(m[3], "negative_slope", 0.5),
    "eps": lambda m: setattr(m[2], "eps", 0.5),
    "eval": lambda m: m.eval(),
    "one dropout in training": lambda m: m.eval()[6].train(),
    "no bias": lambda m: setattr(m[4], "bias", None),
    "new weight": lambda m: setattr(m[4], "weight", nn.Parameter(m[4].weight.flip(-1))),
    "weight norm": lambda m: parametrizations.weight_norm(
        m[4]
    ).parametrizations.weight.original0.data.mul_(2),
    "pruned": lambda m: prune.l1_unstructured(m[4], "weight", 0.5),
}


def _step(model, x):
    y = _seeded(model, x)
    return y, *torch.autograd.grad(y.sin().sum(), x)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [("plain", False), ("stack", False), pytest.param("plain", True, marks=pytest.mark.slow)],
)
def test_a_change_is_honoured_at_the_next_call(name, change, is_compiled):
    build, x_shape = MODELS[name]
    model, x = build(), torch.randn(x_shape, requires_grad=True)
    runs = pair = [accelerate(copy.deepcopy(model)), model]
    if is_compiled:
        torch.compiler.reset()
        runs = [torch.compile(lambda x: pair[0](x), backend="aot_eager"), model]
    # By default Dynamo notices no new hook, on any model.
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        before = _step(runs[0], x)
        for each in pair:
            change(each)
        ours, theirs = (_step(run, x) for run in runs)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours[1], before[1], atol=1e-4)


def test_hooks_on_inner_sequences_on_every_module_and_under_stack():
    nested, stack = accelerate(_nested()), accelerate(MODELS["stack"][0]())
    x, seen = torch.randn(5, 1, 4), []
    nested[2][0].register_forward_hook(lambda module, *_: seen.append(module))
    stack[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    assert len(chains_behind(nested(x))) == 2
    stack(x)
    assert seen == [nested[2][0], (5, 3, 4)]
    seen.clear()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        nested(x)
    assert set(seen) == set(nested.modules())


def test_a_forward_that_is_replaced_in_the_class(monkeypatch):
    model, x = accelerate(nn.Sequential(nn.Linear(4, 5), nn.ReLU())), torch.randn(3, 4)
    model(x)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x)
    assert_close(model(x), -model[0](x))


def test_runs_on_both_sides_of_other_modules():
    others = nn.BatchNorm1d(2), nn.Linear(2, 4), nn.Softplus()
    model = nn.Sequential(*_mlp(), *others, *_mlp())
    assert len(chains_behind(assert_matches_its_layers(model, torch.randn(9, 4)))) == 2
    embedded = accelerate(nn.Sequential(nn.Embedding(5, 4), *_mlp()))
    assert len(chains_behind(embedded(torch.tensor([[0, 4]])))) == 1


@pytest.mark.parametrize("rows", [0, 2, 7])
def test_rows_that_the_members_do_not_divide(rows):
    model, x = MODELS["convert"][0](), torch.randn(rows, 4, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_close(_step(accelerate(copy.deepcopy(model)), x), _step(model, x))


@pytest.mark.parametrize("name", ["plain", "stack", "convert", "tabm"])
@pytest.mark.parametrize(
    "x", [torch.ones(9, 2, 5), torch.ones(()), torch.ones(9, 1, 4).double(), None], ids=range(4)
)
def test_bad_input_gets_the_error_of_the_layers(name, x):
    model, errors = MODELS[name][0](), []
    for each in (accelerate(copy.deepcopy(model)), model):
        with pytest.raises(
            (RuntimeError, ValueError, TypeError, AttributeError, AssertionError)
        ) as caught:
            each(x)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_work_in_place_is_as_the_layers_allow():
    model, x = (
        accelerate(nn.Sequential(nn.ReLU(True), nn.Linear(4, 4), nn.ReLU())),
        -torch.ones(2, 4),
    )
    model(x)
    assert not x.any()

    block = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4))
    x, found = torch.randn(3, 4, requires_grad=True), []
    for each in (accelerate(copy.deepcopy(block)), block):
        h = x.clone()
        h += each(h).relu_()
        found.append(torch.autograd.grad(h.sin().sum(), x))
    assert_close(*found)


def test_a_weight_that_changes_before_backward_raises():
    model = accelerate(_mlp())
    y = model(torch.randn(3, 4))
    with torch.no_grad():
        model[4].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_it_cannot_fuse_it_says_once():
    model, x = _mlp().double(), torch.randn(3, 4).double()
    fused = accelerate(copy.deepcopy(model), fast_dropout=True)
    with pytest.warns(UserWarning, match=r"one by one.*got torch\.float64 on cpu") as said:
        ys = [_seeded(fused, x) for _ in range(2)]
    assert len(said) == 1
    assert torch.equal(ys[0], _seeded(model, x))


@models
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_under_autocast_it_stays_fused_with_the_same_dtypes(build, x_shape, x_dtype, is_compiled):
    model, x = build(), torch.randn(x_shape).to(x_dtype)
    fused = accelerate(copy.deepcopy(model))
    if is_compiled:
        torch.compiler.reset()
        model.eval()  # Compiled code need not draw the same masks.
        fused.eval().compile(fullgraph=True, backend="aot_eager")
    with linstack.use_backend("cpu"):
        y = assert_as_accurate_under_autocast(fused, model, x)
    assert is_compiled or len(chains_behind(y)) == 1


def test_under_autocast_to_float16_the_layers_run_as_before():
    model, x = _mlp(), torch.randn(9, 4)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(_seeded(accelerate(copy.deepcopy(model)), x), _seeded(model, x))


@pytest.mark.parametrize("name", ["plain", "tabm-mini"])
def test_under_autocast_triton_gets_the_run_in_one_dtype(triton_backend, name):
    build, x_shape = MODELS[name]
    model, x = build().eval().to(triton_backend.device), triton_backend.randn(x_shape)
    y = assert_as_accurate_under_autocast(accelerate(copy.deepcopy(model)), model, x, torch.float16)
    assert chains_behind(y)


@pytest.mark.parametrize("fast_dropout", [False, True])
def test_fx_sees_the_layers_and_their_mode(fast_dropout):
    model, x = accelerate(_nested(), fast_dropout=fast_dropout), torch.randn(3, 4)
    assert_close(torch.fx.symbolic_trace(model).eval()(x), model.eval()(x))


@pytest.mark.torchscript
@pytest.mark.parametrize("fast_dropout", [False, True])
def test_script_sees_the_layers(fast_dropout):
    model, x = accelerate(_nested(), fast_dropout=fast_dropout).eval(), torch.randn(3, 4)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))


@models
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.as_tensor results", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("fast_dropout", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_compiled_it_stays_fused_and_exported_it_is_plain(
    build, x_shape, fast_dropout, kernel_calls
):
    torch.compiler.reset()
    model = accelerate(build(), fast_dropout=fast_dropout)
    x = torch.randn(x_shape, requires_grad=True)
    expected = _step(model, x)
    kernel_calls.clear()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(_step(compiled, x), expected, atol=1e-4, rtol=1e-4)
    assert [call.name for call in kernel_calls if not call.op] == [
        "chain forward",
        "chain backward",
    ]
    expected = model.eval()(x)
    kernel_calls.clear()
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    assert not kernel_calls


@pytest.mark.parametrize("name", ["stack", "convert"])
def test_the_member_verbs(name):
    build, x_shape = MODELS[name]
    model, x, row = build().eval(), torch.randn(x_shape), torch.randn(5, 4)
    fused = accelerate(copy.deepcopy(model))
    assert [type(member) for member in linstack.unstack(fused)] == [nn.Sequential] * 3
    for use in (
        lambda m: linstack.unstack(m)[1](row),
        lambda m: linstack.member_view(m, 2)(row[:, None]),
        lambda m: linstack.select_members(m, [2, 1, 0])(x),
    ):
        assert_close(use(fused), use(model))
    optimizer = torch.optim.SGD(fused.parameters(), 0.1)
    linstack.freeze(fused, optimizer, members=[1])
    before = copy.deepcopy(linstack.unstack(fused))
    fused(x).sum().backward()
    optimizer.step()
    assert not torch.equal(linstack.unstack(fused)[0][0].bias, before[0][0].bias)
    assert torch.equal(linstack.unstack(fused)[1][0].bias, before[1][0].bias)


def test_accelerated_models_can_be_stacked_and_converted():
    plain, x = [_mlp().eval() for _ in range(3)], torch.randn(6, 4)
    fused = [accelerate(copy.deepcopy(model)) for model in plain]
    y = linstack.stack(fused)(x[:, None])
    assert_close(y, torch.stack([model(x) for model in plain], 1))
    assert len(chains_behind(y)) == 1
    assert len(chains_behind(linstack.BatchEnsemble(fused[0], 3, True, True)(x))) == 1


def test_a_tabm_step_keeps_less_than_half_the_memory():
    model, x = _tabm("tabm", k=32, d_block=128), torch.randn(128, 4)
    fused = accelerate(copy.deepcopy(model), fast_dropout=True)
    ours, plain = (peak_bytes(lambda m=m: m(x).sum().backward(), "cpu") for m in (fused, model))
    assert ours < 0.45 * plain


def _results(model, y, **options):
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(y.float().sin().sum(), wanted, **options)


@pytest.mark.parametrize("name", ["plain", "stack", "convert", "tabm", "scvi-tools"])
@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_bias_may_change_between_the_passes(name, through_data, create_graph):
    build, x_shape = MODELS[name]
    model, x, found = build(), torch.randn(x_shape), []
    for each in (accelerate(copy.deepcopy(model)), model):
        y = _seeded(each, x)
        assert each is model or chains_behind(y)
        for module in each.modules():
            bias = module._parameters.get("bias")
            # Torch's layer norm does keep its bias.
            if bias is not None and (through_data or not isinstance(module, nn.LayerNorm)):
                (bias.data if through_data else bias.detach()).add_(3)
        gradients = _results(each, y, create_graph=create_graph)
        if create_graph:
            penalty = sum(gradient.square().sum() for gradient in gradients)
            gradients = _results(each, penalty / 1e3, materialize_grads=True)
        found.append(gradients)
    assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["nn.Linear", "stacked", "scvi-tools", "rank-1", "lone layer"])
def test_a_residual_in_place_under_autocast(name):
    layer = {
        "nn.Linear": lambda: nn.Linear(4, 4),
        "scvi-tools": lambda: original_stacked()(3, 4, 4),
        "rank-1": lambda: linstack.BatchLinear(4, 4, 3),
    }.get(name, lambda: linstack.StackedLinearLayer(3, 4, 4))
    block = layer() if name == "lone layer" else accelerate(nn.Sequential(layer(), nn.Tanh()))
    x, found = torch.randn(6, 3, 4), []
    for in_place in (True, True, False):
        with torch.autocast("cpu"):
            h = x.clone()
            h = h.add_(block(h)) if in_place else h + block(h)
        assert ran_on_a_kernel(h)
        found.append(_results(block, h))
    assert_close(found[:2], found[2:] * 2)


def test_a_residual_in_place_on_a_transposed_input():
    block, x, found = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(5, 3, 4), []
    for each in (accelerate(copy.deepcopy(block)), block):
        h = x.clone().transpose(0, 1)
        h += each(h)
        assert each is block or chains_behind(h)
        found.append(_results(each, h))
    assert_close(*found)


@pytest.mark.parametrize("name", ["plain", "convert", "tabm", "torch-uncertainty", "ensemble"])
@pytest.mark.parametrize("function", ["linear", "layer_norm", "dropout", "leaky_relu", "tanh"])
def test_a_function_that_is_replaced_in_torch(monkeypatch, name, function, request):
    build, x_shape = MODELS["plain" if name == "ensemble" else name]
    model, x = build().eval(), torch.randn(x_shape)
    fast = accelerate(copy.deepcopy(model), fast_dropout=True)
    if name == "ensemble":
        request.getfixturevalue("at_any_cost")
        fast = linstack.Ensemble([model])
    fast(x), fast(x)
    owner = torch if function == "tanh" else nn.functional
    original = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *a, **k: original(*a, **k) + 0.5)
    if name == "convert":
        assert_close(fast(x)[:3], linstack.member_view(model, 0)(x[:3]), atol=1e-5, rtol=1e-4)
        assert function != "linear" or model[0](x * 0).ne(model[0].bias[0]).all()
    assert_close(fast(x).reshape(-1), model(x).reshape(-1), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_function_that_was_replaced_before_the_import():
    run_python(
        "-c",
        """
import functools, torch
from torch import nn
relu = nn.functional.relu
nn.functional.relu = functools.wraps(relu)(lambda x, inplace: -relu(x))
import linstack
assert linstack.accelerate(nn.Sequential(nn.Linear(4, 40), nn.ReLU()))(torch.ones(3, 4)).sum() < 0
""",
    )


@pytest.mark.parametrize("base", [type, abc.ABCMeta])
def test_a_registry_of_subclasses_does_not_hear_of_ours(base):
    registry = []

    class Registering(base):
        def __new__(mcs, name, *rest, **options):
            registry.append(name)
            return super().__new__(mcs, name, *rest, **options)

    class Block(nn.Sequential, metaclass=Registering):
        def __init_subclass__(cls, key):
            registry.append(key)

    class Head(Block, key="head"):
        pass

    model = accelerate(Head(nn.Linear(4, 5), nn.ReLU()))
    assert registry == ["Block", "Head", "head"]
    assert isinstance(copy.deepcopy(model), Head)
    assert not isinstance(Head(), type(model))
    assert chains_behind(model(torch.randn(3, 4)))


@pytest.mark.parametrize("way", ["second order", "batched", "under autocast"])
def test_a_repeated_forward_pass_rounds_no_more_than_the_kernel(way):
    """Rounding the first product would switch every unit off, and so give a gradient of zero."""
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    nn.init.ones_(model[0].weight), nn.init.constant_(model[0].bias, -1)
    dtype = torch.float32 if way == "under autocast" else torch.bfloat16
    x = torch.tensor([[1, 2**-10]], dtype=dtype, requires_grad=True)
    y = accelerate(model.to(dtype))(x)
    assert chains_behind(y)
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    with torch.autocast("cpu", enabled=way == "under autocast"):
        if way == "batched":
            found = torch.autograd.grad(y, x, torch.ones(1, 1, 1).to(y), is_grads_batched=True)[0][
                0
            ]
        else:
            (found,) = torch.autograd.grad(y, x, create_graph=True)
    assert expected.all()
    assert_close(found, expected)
