"""Trains on an installed linstack, and prints where it lies and what it ran on.

With --kernel it fails unless the C++ kernel ran. cibuildwheel runs it on each wheel.
"""

import sys

import torch

import linstack

layer, x = linstack.StackedLinearLayer(3, 40, 50), torch.randn(600, 3, 40)
with linstack.use_backend("cpu" if "--kernel" in sys.argv else "auto"):
    found = [layer(x, reduce="logsumexp"), layer(x).logsumexp(1)]
expected = (torch.einsum("nsi,soi->nso", x, layer.weight) + layer.bias).logsumexp(1)
gradients = [torch.autograd.grad(y.mean(0).sum(), layer.weight) for y in (*found, expected)]
torch.testing.assert_close([*found, *gradients[:2]], [expected, expected, *gradients[2:] * 2])
print(linstack.__file__)
print(linstack.backends().get("cpu", "aten"))
