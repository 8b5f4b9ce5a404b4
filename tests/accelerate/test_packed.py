"""torch-uncertainty's `PackedLinear`, accelerated and under the member verbs."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_packed_layer
from linstack import accelerate
from tests.support import assert_as_accurate_under_autocast, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def _packed(*sizes, **options):
    return original_packed_layer()(*sizes, **{"alpha": 2, "num_estimators": 4} | options)


def _step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("implementation", ["einsum", "full", "conv1d"])
@pytest.mark.parametrize("rows", [(5,), (2, 3), (1,)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"gamma": 2}, {"first": True}, {"last": True}, {"last": True, "gamma": 2, "bias": False}],
    ids=str,
)
def test_same_results(backend, device, implementation, rows, options):
    original = _packed(12, 20, implementation=implementation, **options).to(device)
    x = torch.randn(*rows, original.groups * original.in_features, device=device).requires_grad_()
    faster = accelerate(copy.deepcopy(original))
    assert_close(_step(faster, x), _step(original, x), atol=1e-4, rtol=1e-4)
    assert faster(x).is_contiguous() or not original(x).is_contiguous()


def test_it_runs_on_the_kernel_also_from_a_pickle_and_leaves_the_rest_to_the_original():
    faster, x = accelerate(_packed(12, 20)), torch.randn(5, 24)
    assert ran_on_a_kernel(pickle.loads(pickle.dumps(faster))(x))
    assert faster(x[0]).shape == (40,)
    with pytest.raises(RuntimeError, match="einsum"):
        faster(torch.randn(5, 28))
    sparse = _packed(12, 20, implementation="sparse")
    assert torch.equal(sparse(x), accelerate(sparse)(x))


def test_under_autocast():
    original = _packed(12, 20, last=True)
    faster = accelerate(copy.deepcopy(original))
    assert_as_accurate_under_autocast(faster, original, torch.randn(5, 24))


def _model(*between):
    first, last = _packed(5, 8, first=True), _packed(8, 2, last=True, gamma=2)
    return accelerate(nn.Sequential(first, *between, _packed(8, 8, gamma=2), nn.Tanh(), last))


def test_clipping_takes_each_member_by_itself():
    model, x = _model(), torch.randn(6, 5)
    alone = []
    for member in range(4):
        loss = model(x).unflatten(0, (4, 6))[member].square().sum()
        alone.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        )
    model(x).square().sum().backward()
    norms = torch.stack(alone).norm(dim=1)
    limit = norms.median().item()
    assert_close(linstack.clip_grad_norm_(model, limit), norms)
    clipped = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert_close(clipped, (limit / norms).clamp(max=1) @ torch.stack(alone))


def test_clipping_packed_convolutions_in_any_layout():
    convolution = original_packed_layer("PackedConv2d")(4, 4, 3, 2, 4, last=True)
    convolution.to(memory_format=torch.channels_last)
    convolution(torch.randn(1, 8, 5, 5))[2].sum().backward()
    assert linstack.clip_grad_norm_(convolution, 0.5).nonzero().tolist() == [[2]]
    assert_close(linstack.clip_grad_norm_(convolution, 9)[2].item(), 0.5)


def test_clipping_refuses_a_norm_between_packed_layers():
    model = _model(norm := nn.BatchNorm1d(16))
    with pytest.raises(ValueError, match=r"whether the members share 1 \(BatchNorm1d\)"):
        linstack.clip_grad_norm_(model, 1)
    norm.per_member = ()
    assert not linstack.clip_grad_norm_(model, 1).any()


def test_only_weights_decay():
    decayed, others = linstack.param_groups(_model(nn.BatchNorm1d(16)), weight_decay=0.1)
    assert [p.dim() for p in decayed["params"]] == [3] * 3
    assert ([p.dim() for p in others["params"]], others["weight_decay"]) == ([1] * 5, 0)


@pytest.mark.parametrize(
    "verb",
    [
        lambda m: linstack.freeze(m, torch.optim.SGD(m.parameters()), members=0),
        lambda m: linstack.optim.SGD(m, [1, 1, 1, 0]),
        lambda m: linstack.keep_members_(m, None, [0]),
        lambda m: linstack.select_members(m, [0]),
        lambda m: linstack.init_members_(m, nn.init.ones_),
        linstack.unstack,
    ],
)
def test_the_other_verbs_refuse(verb):
    with pytest.raises(ValueError, match=r"0 \(PackedLinear\)"):
        verb(_model())
