"""The Batch convolutions, against the originals and against one convolution for each row."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_batch_layer
from linstack._backends.aten import convolution
from tests.support import (
    HAS_TORCHSCRIPT,
    assert_second_order_matches,
    choices_of_leaves,
    members_of_rows,
    peak_bytes,
)

# name: (the class and its source, the options, the spatial sizes)
KINDS = {
    "1d": ("Conv1d", {"stride": 2, "padding": 1}, (9,)),
    "2d": ("Conv2d", {"padding": "same", "dilation": 2}, (6, 7)),
    "grouped": ("Conv2d", {"groups": 2, "bias": False}, (6, 7)),
    "transposed": ("ConvTranspose2d", {"stride": 2, "output_padding": 1, "groups": 2}, (4, 3)),
}
kinds = pytest.mark.parametrize(("name", "options", "sizes"), KINDS.values(), ids=KINDS)


@pytest.fixture(params=["scaled rows", "scaled weights"])
def path(request, monkeypatch):
    if request.param == "scaled weights":
        for name in ("_LEAST_BLOCK_CPU", "_LEAST_BLOCK_ACCELERATOR", "_ELEMENTS_A_WEIGHT"):
            monkeypatch.setattr(convolution, name, 0)


def _layer(name, options, **more):
    return getattr(linstack, f"Batch{name}")(4, 6, 3, 3, **options, **more)


def _row_by_row(layer, x, members):
    def column(vector):
        return vector.view(-1, *[1] * (x.dim() - 2))

    rows = [
        layer.child(row * column(layer.r_group[m])) * column(layer.s_group[m])
        + (0 if layer.bias is None else column(layer.bias[m]))
        for row, m in zip(x, members, strict=True)
    ]
    return torch.stack(rows)


def _step(function, layer, x):
    y = function(x.requires_grad_())
    return y, torch.autograd.grad(y.tanh_().sum(), [x, *layer.parameters()])


@kinds
def test_the_originals_seed_state_repr_and_values(device, path, name, options, sizes):
    layers = []
    for cls in (getattr(linstack, f"Batch{name}"), original_batch_layer(f"Batch{name}")):
        torch.manual_seed(3)
        layers.append(cls(4, 6, 3, 3, **options, device=device, dtype=torch.float64))
    ours, theirs = layers
    assert (list(ours.state_dict()), repr(ours)) == (list(theirs.state_dict()), repr(theirs))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(8, 4, *sizes).to(ours.weight)
    assert_close(_step(ours, ours, x), _step(theirs, theirs, x))
    assert_close(ours(x.long()), theirs(x.long()))
    if len(sizes) == 2:
        x = x.to(torch.float32, memory_format=torch.channels_last)
        assert ours.float()(x).stride(1) == 1


@kinds
@pytest.mark.parametrize(
    ("rows", "member"), [(1, None), (2, None), (6, None), (7, None), (2, -1), (3, [2, 0, 2])]
)
def test_each_row_meets_its_member(path, name, options, sizes, rows, member):
    layer, x = _layer(name, options).double(), torch.randn(rows, 4, *sizes).double()
    members = members_of_rows(rows, 3) if member is None else torch.tensor(member).expand(rows)
    assert_close(
        _step(lambda x: layer(x, member=member), layer, x),
        _step(lambda x: _row_by_row(layer, x, members), layer, x),
    )
    assert len(layer(x[:0])) == 0
    with torch.no_grad():
        assert_close(layer(x, member=member), _row_by_row(layer, x, members))


@kinds
def test_from_a_trained_layer_and_back(path, name, options, sizes):
    mode = {} if "Transpose" in name else {"padding_mode": "reflect"}
    source, x = getattr(nn, name)(4, 6, 3, **options, **mode), torch.randn(6, 4, *sizes)
    method = {"ConvTranspose2d": "from_conv_transpose2d"}.get(name, f"from_{name.lower()}")
    build = getattr(getattr(linstack, f"Batch{name}"), method)
    assert_close(build(source, 3, init="ones")(x), source(x))
    layer = build(source, num_estimators=3)
    for member, plain in enumerate(linstack.unstack(layer)):
        assert repr(plain) == repr(source)
        assert_close(plain(x), layer(x, member=member))


@pytest.mark.slow
@kinds
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_copies_compilers_and_transforms(path, name, options, sizes):
    torch.compiler.reset()
    layer, example, x = _layer(name, options), torch.randn(6, 4, *sizes), torch.randn(7, 4, *sizes)
    batch = {"inputs": {0: torch.export.Dim("batch")}}
    for other in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        *([torch.jit.trace(layer, example)] if HAS_TORCHSCRIPT else []),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.export.export(layer, (example,), dynamic_shapes=batch).module(),
        lambda x: torch.vmap(layer)(x[None])[0],
    ):
        assert_close(other(x), layer(x))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert layer.to("meta")(x.to("meta")).is_meta


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(path, rows, dtype):
    layer = linstack.BatchConv1d(2, 2, 2, 3, dtype=dtype)
    names, operands = zip(*layer.named_parameters(), strict=True)
    operands = torch.randn(rows, 2, 3, dtype=dtype, requires_grad=True), *operands

    def function(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, operands)


@pytest.mark.slow
@kinds
def test_second_order_for_every_choice_of_leaves(path, name, options, sizes):
    layer = _layer(name, options)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    operands = torch.randn(6, 4, *sizes), *parameters

    def ours(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    def original(x, *values):
        return torch.func.functional_call(theirs, dict(zip(names, values, strict=True)), x)

    theirs = original_batch_layer(f"Batch{name}")(4, 6, 3, 3, **options)
    for needed in choices_of_leaves(len(operands)):
        assert_second_order_matches(ours, original, operands, needed)


def test_a_hook_on_the_child_takes_effect(path):
    layer, x = _layer("Conv2d", {"bias": False}), torch.randn(3, 4, 5, 5)
    expected = 2 * layer(x)
    layer.conv.register_forward_hook(lambda _, __, y: 2 * y)
    assert_close(layer(x), expected)


@pytest.mark.parametrize("shape", [(4, 5, 5), (3, 1, 5, 5)])
def test_no_silent_broadcast(shape):
    with pytest.raises(RuntimeError, match=r"\(rows, 4, height, width\), got"):
        _layer("Conv2d", {})(torch.randn(shape))


@pytest.mark.parametrize(("rows", "share"), [(16, 0.8), (128, 0.5)])
def test_less_memory_than_the_original(rows, share):
    x, peaks = torch.randn(rows, 16, 32, 32), []
    for cls in (linstack.BatchConv2d, original_batch_layer("BatchConv2d")):
        model = nn.Sequential(*(cls(16, 16, 3, 4, padding=1) for _ in range(6)))
        peaks.append(peak_bytes(lambda model=model: _step(model, model, x), "cpu"))
    assert peaks[0] < share * peaks[1]
