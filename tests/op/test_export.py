"""Exported and traced programs take any batch, and hold standard operators only."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from tests.forms import Form

_BATCH = torch.export.Dim("batch")
_DYNAMIC = {"x": {0: _BATCH}, "index": {0: _BATCH}}


def _inputs(form, rows):
    return tuple(tensor.detach() for tensor in form.inputs(rows))


def _check_other_batches(run, form):
    for rows in (1, 13):
        inputs = _inputs(form, rows)
        assert_close(run(*inputs), form(*inputs), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_export(form, strict):
    program = torch.export.export(
        form.eval(), _inputs(form, 8), dynamic_shapes=_DYNAMIC, strict=strict
    )
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    _check_other_batches(program.module(), form)


def _onnx(form):
    program = torch.onnx.export(form, _inputs(form, 8), dynamic_shapes=_DYNAMIC, verbose=False)
    return program.model_proto


def _onnx_by_tracing(form):
    file, axes = io.BytesIO(), {name: {0: "batch"} for name in _DYNAMIC}
    options = {"dynamo": False, "input_names": list(axes), "dynamic_axes": axes}
    torch.onnx.export(form, _inputs(form, 8), file, **options)
    return onnx.load_from_string(file.getvalue())


def _in_onnxruntime(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        feed = zip(session.get_inputs(), inputs, strict=False)  # an unused index may be gone
        return torch.from_numpy(session.run(None, {at.name: t.numpy() for at, t in feed})[0])

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the exporters' own
@pytest.mark.parametrize(
    "export", [_onnx, pytest.param(_onnx_by_tracing, marks=pytest.mark.thorough)]
)
def test_onnx(form, export):
    model = export(form.eval())
    assert {node.domain for node in model.graph.node} == {""}
    _check_other_batches(_in_onnxruntime(model), form)


@pytest.mark.filterwarnings("ignore")
def test_onnx_on_enormous_and_masked_logits():
    form = Form("logsumexp").eval()
    form.layer.bias.detach()[:, 0] = -torch.inf
    x, index = _inputs(form, 5)
    assert_close(
        _in_onnxruntime(_onnx(form))(x * 1e4, index), form(x * 1e4, index), atol=0.01, rtol=0
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.as_tensor results")
@pytest.mark.torchscript
def test_trace(form):
    _check_other_batches(torch.jit.trace(form.eval(), _inputs(form, 8)), form)
