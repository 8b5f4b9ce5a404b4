"""`convert`, and the `BatchEnsemble` wrapper."""

import collections
import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from benchmarks.peers import original_batch_linear
from linstack import BatchConv1d, BatchEnsemble, BatchLinear, batch_ensemble, convert, unstack
from tests.support import HAS_TORCHSCRIPT


def _converted(model):
    return [name for name, module in model.named_modules() if hasattr(module, "r_group")]


def _network():
    features = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), nn.Flatten(2))
    head = nn.Sequential(nn.Conv1d(3, 2, 1), nn.Flatten(), nn.Linear(32, 5), nn.Linear(5, 2, False))
    return nn.Sequential(collections.OrderedDict(features=features, head=head))


def test_conversion_keeps_function_parameters_and_state(device):
    model = _network().to(device, torch.float64).eval()
    model.head[2].requires_grad_(False)
    x, weight = torch.randn(7, 2, 4, 4).to(model.head[2].weight), model.head[2].weight
    expected = model(x)
    assert convert(model, 3, init="ones") is model
    assert _converted(model) == ["features.0", "head.0", "head.2", "head.3"]
    assert_close(model(x), expected)
    assert model.head[2].weight is weight
    assert [p.requires_grad for p in model.head[2].parameters()] == [True, True, False, False]
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"exclude": "head"}, ["features.0"]),
        ({"exclude": [nn.Conv2d, "*.3"]}, ["head.0", "head.2"]),
        ({"include": ["head.[02]"]}, ["head.0", "head.2"]),
        ({"include": nn.Conv1d}, ["head.0"]),
        ({"include": "head", "exclude": nn.Linear}, ["head.0"]),
    ],
)
def test_filters(filters, expected):
    assert _converted(convert(_network(), 2, **filters)) == expected


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'haed' in exclude"):
        convert(_network(), 2, exclude="haed")


@pytest.mark.parametrize("wanted", ["head.1", nn.Flatten])
def test_an_include_that_matches_nothing_convertible_is_reported(wanted):
    with pytest.warns(UserWarning, match=r"in include has no effect: it matches .*\(Flatten\)"):
        convert(_network(), 2, include=[wanted, "head.2"])


@pytest.mark.parametrize("options", [{"init": 0.1}, {"keep_weights": False}])
def test_options_of_a_conversion_that_does_not_happen_are_reported(options):
    with pytest.warns(UserWarning, match="have no effect on the layers that BatchLinear has"):
        BatchEnsemble(BatchLinear(2, 2, 3), 3, **options)


def test_a_second_call_converts_only_the_rest():
    model = convert(convert(_network(), 2, include="head.2"), 2)
    assert _converted(model) == ["features.0", "head.0", "head.2", "head.3"]


@pytest.mark.parametrize("keep_weights", [True, False])
def test_ties_hold(keep_weights):
    twice = nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(4, 4), twice, twice, nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight, model[4].bias = model[0].weight, model[3].bias
    convert(model, 2, keep_weights=keep_weights)
    assert model[1] is model[2]
    assert model[3].weight is model[0].weight
    assert model[4].bias is model[3].bias


def test_fresh_weights_are_those_that_the_original_draws():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    torch.manual_seed(1)
    expected = nn.Sequential(*(original_batch_linear().from_linear(layer, 3) for layer in model))
    torch.manual_seed(1)
    convert(model, 3, keep_weights=False)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("last", "options", "error", "message"),
    [
        (nn.LazyLinear(2), {}, ValueError, "1 .LazyLinear. to have its weights"),
        (BatchLinear(2, 2, 5), {}, ValueError, "for 3 members, but 1 .BatchLinear. has 5"),
        (nn.TransformerEncoderLayer(2, 1), {}, ValueError, "batch_first=False"),
        (nn.ReLU(), {"init": "one"}, ValueError, "got 'one'"),
        (nn.ReLU(), {"include": [3]}, TypeError, "got 3"),
        (nn.ReLU(), {"exclude": "0"}, ValueError, "no layer to convert"),
    ],
)
def test_all_or_nothing(last, options, error, message):
    model = nn.Sequential(nn.Linear(2, 2), last)
    with pytest.raises(error, match=message):
        convert(model, 3, **options)
    assert type(model[0]) is nn.Linear


def test_a_bare_layer_cannot_be_replaced_in_place():
    with pytest.raises(ValueError, match="Sequential"):
        convert(nn.Linear(2, 2), 3)


class _Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self._project(self.called(x.to(self.called.weight.dtype)))

    def _project(self, x):
        return F.linear(x, self.read.weight)


class _Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("ignore:.*gets no members")
def test_layers_that_would_not_work_stay_shared_and_are_reported():
    hooked = nn.Linear(4, 4)
    hooked.register_forward_hook(lambda _, __, y: y + 1)
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    normed = parametrizations.weight_norm(nn.Linear(4, 4))
    model, x = (
        nn.Sequential(_Reader(), _Doubled(4, 4), hooked, normed, block).eval(),
        torch.randn(6, 3, 4),
    )
    expected = model(x)
    with pytest.warns(
        UserWarning, match=r"0\.read \(_Reader reads.* 1 .* 2 .* 3 .*self_attn\.out_proj"
    ):
        convert(model, 2, init="ones", all_layers=False)
    assert _converted(model) == ["0.called", "4.linear1", "4.linear2"]
    assert_close(model(x), expected)


def test_the_wrapper_refuses_a_bypass_that_conversion_cannot_see():
    class Looper(nn.ModuleList):
        def forward(self, x):
            return sum(F.linear(x, layer.weight) for layer in self)

    model = BatchEnsemble(Looper([nn.Linear(2, 2)]), 3, convert_layers=True)
    with pytest.raises(ValueError, match=r"reads the weight of 0 .* never calls it"):
        model(torch.randn(3, 2))


def test_members_come_in_blocks():
    layer = BatchLinear(4, 4, 3, bias=False, init="ones")
    layer.weight.data.copy_(torch.eye(4))
    layer.s_group.data.mul_(torch.tensor([[1], [2], [3]]))
    model, x = batch_ensemble(layer, 3), torch.randn(2, 4)
    assert list(model.state_dict()) == [f"core_model.{key}" for key in layer.state_dict()]
    assert_close(model.eval()(x=x), torch.cat([x, 2 * x, 3 * x]))
    assert len(model.train()(x)) == 2
    assert len(BatchEnsemble(layer, 3, repeat_training_inputs=True)(x)) == 6


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    name: str


class _Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = BatchLinear(2, 2, 3)

    def forward(self, first, mask=None, *rest, **named):
        return {"first": first, "mask": mask, "rest": rest, **named}


def test_any_arguments_in_any_containers():
    x, mask, scalar = torch.randn(2, 4), torch.ones(2, 2), torch.tensor(1)
    model = BatchEnsemble(_Echo(), 3, untiled=["mask", "table"]).eval()
    encoding = collections.UserDict(ids=x)
    output = model(
        Pair([x, 5], x), mask, Batch(x, "a"), encoding=encoding, table=x, scalar=scalar, row=x[:1]
    )
    tiled = output["first"].right
    assert torch.equal(tiled, x.repeat(3, 1))
    assert output["first"].left[0] is output["rest"][0].x is output["encoding"]["ids"] is tiled
    assert output["mask"] is mask
    assert output["table"] is encoding["ids"] is x
    assert (output["scalar"] is scalar, len(output["row"]), output["first"].left[1]) == (True, 1, 5)
    with pytest.raises(ValueError, match=r"2 rows in causal.*\(5, 5\).*untiled"):
        model(x, causal=torch.ones(5, 5))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("causal", [False, True])
def test_a_transformer_with_masks(causal):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = BatchEnsemble(encoder, 3, convert_layers=True, untiled=["mask"]).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {
        "src_key_padding_mask": padding,
        "mask": torch.ones(5, 5).triu(1).bool() if causal else None,
    }
    with torch.no_grad():
        found = model(x, **masks).view(3, 2, 5, 8)
        for member, plain in enumerate(unstack(model)):
            assert_close(found[member][~padding], plain(x, **masks)[~padding])


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (BatchLinear(2, 2, 3), {"num_estimators": 0}, "at least 1, got 0"),
        (BatchConv1d(2, 2, 1, 4), {}, "for 3 members"),
        (nn.Linear(2, 2), {}, "none of linstack's Batch layers"),
        (nn.ReLU(), {"convert_layers": True}, "no layer to convert"),
        (BatchLinear(2, 2, 3, member_dim=-2), {}, "member_dim=-2"),
        (BatchLinear(2, 2, 3), {"untiled": ["maks"]}, "got 'maks'"),
    ],
)
def test_wrapper_errors(layer, options, message):
    with pytest.raises(ValueError, match=message):
        BatchEnsemble(nn.Sequential(layer), **{"num_estimators": 3} | options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_wrapper_in_copies_and_compilers():
    torch.compiler.reset()
    model = BatchEnsemble(_network(), 3, convert_layers=True).eval()
    example, x = torch.randn(2, 2, 4, 4), torch.randn(5, 2, 4, 4)
    batch = {"args": ({0: torch.export.Dim("batch")},)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = [torch.jit.trace(model, example)] if HAS_TORCHSCRIPT else []
    for other in (
        *traced,
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (example,), dynamic_shapes=batch).module(),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(other(x), model(x))
