"""What any release stored opens whole. The files in tests/stored/ must never be written again."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack

from .support import ROOT

FILES = sorted((ROOT / "tests" / "stored").glob("*.pt"))
# How the layer in each file was built.
LAYERS = {
    "stacked": ("StackedLinearLayer", 3, 4, 5),
    "batch": ("BatchLinear", 4, 5, 3),
    "conv1d": ("BatchConv1d", 2, 4, 3, 3),
    "conv2d": ("BatchConv2d", 2, 4, 3, 3),
    "conv-transpose2d": ("BatchConvTranspose2d", 2, 4, 3, 3),
    "layer-norm": ("StackedLayerNorm", 3, 4),
    "batch-norm": ("StackedBatchNorm1d", 3, 4),
}


def _entries(path):
    stored = torch.load(path, weights_only=False)
    return stored if isinstance(stored, list) else [stored]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_modules_and_state_dicts(path):
    for stored in _entries(path):
        assert_close(stored["module"].state_dict(), stored["state_dict"], rtol=0, atol=0)
        assert_close(stored["module"](stored["x"]), stored["y"])
        if built := LAYERS.get(path.stem.rpartition("-")[0]):
            layer = getattr(linstack, built[0])(*built[1:]).eval()
            layer.load_state_dict(stored["state_dict"])
            assert_close(layer(stored["x"]), stored["y"])
            assert repr(layer) == repr(stored["module"])


def test_every_public_module_is_stored():
    public = [getattr(linstack, name) for name in linstack.__all__]
    modules = {cls for cls in public if isinstance(cls, type) and issubclass(cls, nn.Module)}
    assert modules <= {type(stored["module"]) for path in FILES for stored in _entries(path)}
