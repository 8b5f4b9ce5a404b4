"""`stack`, `unstack` and the stacked norms."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close

import linstack
from linstack import StackedBatchNorm1d, StackedLayerNorm, stack, unstack
from tests.stored_models import Dueling
from tests.support import run_python


def _mlp(momentum=0.1):
    return nn.Sequential(
        nn.Linear(4, 8),
        nn.BatchNorm1d(8, momentum=momentum),
        nn.GELU(),
        nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8)),
        nn.Linear(8, 3),
        nn.LogSoftmax(-1),
    )


@pytest.mark.parametrize("momentum", [0.1, None])
def test_training_together_equals_training_alone(device, momentum):
    models = [_mlp(momentum).to(device, torch.float64) for _ in range(3)]
    together = stack(models)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (together, *models)]
    for _ in range(10):
        x = torch.randn(16, 3, 4, device=device).double()
        linstack.clip_grad_norm_(_backward(together, x), 0.5)
        for k, model in enumerate(models):
            nn.utils.clip_grad_norm_(_backward(model, x[:, k]).parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
    for k, (member, model) in enumerate(zip(unstack(together), models, strict=True)):
        assert repr(member) == repr(model)
        assert_close(member.state_dict(), model.state_dict())
        assert_close(together.eval()(x[:, :1])[:, k], model.eval()(x[:, 0]))


def _backward(model, x):
    model.zero_grad()
    model(x)[..., 0].sum().backward()
    return model


@pytest.mark.parametrize(
    ("stacked", "plain", "options"),
    [
        (StackedLayerNorm, nn.LayerNorm, {"eps": 0.1}),
        (StackedLayerNorm, nn.LayerNorm, {"bias": False}),
        (StackedLayerNorm, nn.LayerNorm, {"elementwise_affine": False}),
        (StackedBatchNorm1d, nn.BatchNorm1d, {"momentum": 0.3}),
        (StackedBatchNorm1d, nn.BatchNorm1d, {"affine": False, "momentum": None}),
        (StackedBatchNorm1d, nn.BatchNorm1d, {"track_running_stats": False}),
    ],
)
@pytest.mark.parametrize("stacks_in", [1, 4])
def test_norms_are_four_separate_modules(stacked, plain, options, stacks_in):
    layer, separate = stacked(4, 8, **options), [plain(8, **options) for _ in range(4)]
    for name, parameter in layer.named_parameters():
        for row, norm in zip(parameter.data.normal_(), separate, strict=True):
            getattr(norm, name).data.copy_(row)
    for training in (True, True, False):
        x = torch.randn(2, 5, stacks_in, 8) + torch.arange(stacks_in)[:, None]
        rows = x.flatten(0, 1).expand(-1, 4, -1).unbind(1)
        expected = [norm.train(training)(part) for norm, part in zip(separate, rows, strict=True)]
        assert_close(layer.train(training)(x), torch.stack(expected, 1).view(2, 5, 4, 8))
    assert_close([m.state_dict() for m in unstack(layer)], [m.state_dict() for m in separate])
    with pytest.raises(RuntimeError, match=r"\(\.\.\., 4 or 1, 8\), got \(5, 3, 8\)"):
        layer(torch.randn(5, 3, 8))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_update_bn_gives_each_member_its_own_statistics(momentum):
    models, batches = [_mlp(momentum) for _ in range(3)], torch.randn(5, 16, 3, 4)
    together = stack(models)
    together(batches[0] + 9)
    update_bn(batches, together)
    for k, (member, model) in enumerate(zip(unstack(together), models, strict=True)):
        update_bn(batches[:, :, k], model)
        assert_close(member.state_dict(), model.state_dict())
    assert (together[1].momentum, together[1].num_batches_tracked.tolist()) == (momentum, [5] * 3)


def test_other_tools_that_look_for_torchs_norms():
    together, x = stack([_mlp(), _mlp()]).eval(), torch.randn(16, 1, 4)
    assert isinstance(together[3][1], nn.LayerNorm)
    norm, expected = together[1], together(x)
    with pytest.warns(UserWarning, match=r"1 \(StackedBatchNorm1d\) stays as it is"):
        assert nn.SyncBatchNorm.convert_sync_batchnorm(together)[1] is norm
    assert_close(together(x), expected)
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(_mlp())[1]) is nn.SyncBatchNorm

    averaged = AveragedModel(together, use_buffers=True)
    averaged.update_parameters(together)
    assert_close(averaged(x), expected)
    torch.func.replace_all_batch_norm_modules_(together)
    assert norm.running_mean is None
    assert_close(together(x), together.train()(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("stacks_in", [1, 3])
def test_a_batch_norm_on_sequences_keeps_its_channels_second(training, stacks_in):
    models = [nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).train(training) for _ in range(3)]
    for model in models:
        nn.init.normal_(model[1].weight)
    together, x = stack(models), torch.randn(6, 5, stacks_in, 4)
    own = x.expand(-1, -1, 3, -1).unbind(2)
    assert_close(
        together(x), torch.stack([m(part) for m, part in zip(models, own, strict=True)], 2)
    )
    assert_close([m.state_dict() for m in unstack(together)], [m.state_dict() for m in models])
    with pytest.raises(RuntimeError, match=r"\(N, C, S, L\), got \(1, 6, 5, 3, 5\)"):
        together(x[None])


@pytest.mark.parametrize("first", [nn.ReLU(inplace=True), nn.Dropout(0.0, inplace=True)])
def test_a_first_module_may_work_in_place(first):
    models, x = [nn.Sequential(first, nn.Linear(3, 2)) for _ in range(3)], torch.randn(5, 3)
    assert_close(stack(models)(x[:, None].clone()), torch.stack([m(x.clone()) for m in models], 1))


class _OnlyBuilt(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Dropout(), nn.Linear(50, 1))
        self[1].weight.data.fill_(1)
        self[1].bias.data.zero_()


def test_the_parts_of_a_container_can_be_called():
    together = stack([nn.ModuleDict({"actor": _OnlyBuilt(), "critic": _mlp()}) for _ in range(2)])
    first, second = together["actor"](torch.ones(9, 1, 50)).unbind(1)
    assert not torch.equal(first, second)
    assert together["critic"](torch.randn(9, 1, 4)).shape == (9, 2, 3)


@pytest.mark.parametrize("stacked", [False, True])
def test_an_ensemble_loads_the_state_dict_of_a_stack(stacked):
    together, x = stack([_mlp() for _ in range(3)]), torch.randn(9, 4)
    together(x[:, None])
    ensemble = linstack.Ensemble([_mlp() for _ in range(3)], stacked=stacked).eval()
    ensemble.load_state_dict(together.state_dict())
    assert_close(ensemble(x), together.eval()(x[:, None]).transpose(0, 1))
    with pytest.raises(RuntimeError, match="checkpoint has 3 members, and the model has 2"):
        linstack.Ensemble([_mlp(), _mlp()], stacked=stacked).load_state_dict(together.state_dict())


def test_each_member_has_its_own_dropout_mask():
    model = nn.Sequential(nn.Dropout(), nn.Linear(50, 1))
    y = stack([model, copy.deepcopy(model)])(torch.ones(4, 1, 50))
    assert not torch.allclose(y[:, 0], y[:, 1])


def test_ties_frozen_state_and_mode_survive_both_ways():
    def build():
        model = nn.Sequential(*[nn.Linear(3, 3)] * 2, nn.Linear(3, 3)).eval()
        model[2].weight = model[0].weight
        model[2].bias.requires_grad_(False)
        return model

    together = stack([build(), build()])
    for model in (together, *unstack(together)):
        assert model[0] is model[1]
        assert model[2].weight is model[0].weight
        assert not model[2].bias.requires_grad
        assert not any(module.training for module in model.modules())


class _WithAMethod(nn.Sequential):
    def log_prob(self, x):
        return self(x).sum(1)


def _with(**attributes):
    model = nn.Sequential(nn.Linear(2, 2))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def _tied_through_a_view():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


def _after_linear(*modules):
    return [nn.Sequential(nn.Linear(2, 2), module) for module in modules]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([], "at least one model"),
        ([Dueling(), Dueling()], r"its forward is code of its own.*stack its parts.*Ensemble"),
        ([_WithAMethod(nn.Linear(2, 2))], "its log_prob is code of its own"),
        ([_with(forward=torch.tanh)], "its forward is code of its own"),
        ([_with(gain=nn.Parameter(torch.ones(2)))], "a tensor of its own, gain"),
        (_after_linear(*[nn.Linear(2, 2)] * 2), r"1 \(Linear\): its weight is shared.*Ensemble"),
        (_after_linear(*[nn.BatchNorm1d(2, affine=False)] * 2), "its running_mean is shared"),
        ([_tied_through_a_view()], "its weight is shared"),
        (_after_linear(nn.Dropout(), nn.Dropout().eval()), "training of 1 is True in model 0"),
        ([nn.ReLU()], "no linear or norm layer"),
        (_after_linear(nn.Conv1d(2, 2, 1)), r"1 \(Conv1d\)"),
        (_after_linear(nn.Flatten()), r"1 \(Flatten\)"),
        (_after_linear(nn.PReLU()), r"1 \(PReLU\)"),
        (_after_linear(nn.LayerNorm((2, 2))), r"1 \(LayerNorm\)"),
        (_after_linear(nn.Softmax(1)), "dim=1 would mix"),
        (
            _after_linear(nn.utils.parametrizations.orthogonal(nn.Linear(2, 2))),
            "ParametrizedLinear",
        ),
        (_after_linear(nn.utils.spectral_norm(nn.Linear(2, 2))), "it has hooks"),
        (_after_linear(linstack.StackedLinearLayer(2, 2, 2)), "has members already"),
        (_after_linear(nn.ReLU(), nn.Tanh()), "ReLU.* in model 0 and Tanh"),
        (_after_linear(nn.Dropout(0.1), nn.Dropout(0.2)), "p of 1 is 0.1 in model 0 and 0.2"),
        ([nn.Linear(2, 2), nn.Linear(2, 3)], "out_features of the model is 2"),
        ([nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)], "frozen in model 1"),
    ],
)
def test_what_cannot_be_stacked_is_refused_by_name(models, message):
    with pytest.raises(ValueError, match=message):
        stack(models)


def test_a_frozen_part_may_be_shared():
    trunk, x = nn.Linear(2, 2).requires_grad_(False), torch.randn(5, 2)
    models = _after_linear(trunk, trunk)
    assert_close(stack(models)(x[:, None]), torch.stack([model(x) for model in models], 1))


def test_a_stacked_model_compiles():
    torch.compiler.reset()
    model, x = stack([_mlp(), _mlp()]), torch.randn(6, 1, 4)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.slow
def test_unstacked_models_need_no_linstack(tmp_path):
    models = [stack([_mlp(), _mlp()]), linstack.BatchEnsemble(_mlp(), 2, convert_layers=True)]
    for model in models:
        linstack.freeze(model, torch.optim.SGD(model.parameters()), members=[0], shared=True)
    torch.save([unstack(model)[1] for model in models], tmp_path / "members.pt")
    script = f"""
import sys, torch
sys.modules["linstack"] = None
for model in torch.load({str(tmp_path / "members.pt")!r}, weights_only=False):
    print(tuple(model(torch.randn(5, 4)).shape))
"""
    assert run_python("-c", script).splitlines() == ["(5, 3)"] * 2


def test_a_hook_is_not_dropped_silently():
    layer = linstack.BatchLinear(2, 2, 2)
    for module in (layer, layer.linear):
        with (
            module.register_forward_hook(lambda *_: None),
            pytest.raises(ValueError, match="hooks"),
        ):
            unstack(layer)
