"""Exported and traced programs take any batch, and hold standard operators only."""

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

_BATCH = torch.export.Dim("batch")
_DYNAMIC = {"x": {0: _BATCH}, "index": {0: _BATCH}}


def _inputs(form, rows):
    return tuple(tensor.detach() for tensor in form.inputs(rows))


def _check_other_batches(run, form):
    for rows in (1, 13):
        inputs = _inputs(form, rows)
        assert_close(run(*inputs), form(*inputs), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_export(form, strict):
    program = torch.export.export(
        form.eval(), _inputs(form, 8), dynamic_shapes=_DYNAMIC, strict=strict
    )
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    _check_other_batches(program.module(), form)


@pytest.mark.filterwarnings("ignore:.*(LeafSpec|axis name)")
def test_onnx(form):
    model = torch.onnx.export(
        form.eval(), _inputs(form, 8), dynamic_shapes=_DYNAMIC, verbose=False
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(x, index):
        return torch.from_numpy(session.run(None, {"x": x.numpy(), "index": index.numpy()})[0])

    _check_other_batches(run, form)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.as_tensor results")
def test_trace(form):
    _check_other_batches(torch.jit.trace(form.eval(), _inputs(form, 8)), form)
