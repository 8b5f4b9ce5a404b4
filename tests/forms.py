"""Every layer in every way of calling it, each as a module of an input and an index."""

import torch
from torch import nn

import linstack
from linstack.functional import stacked_linear

MEMBERS = 3


def _stacks():
    return linstack.StackedLinearLayer(MEMBERS, 4, 5)


def _rank_one(**options):
    return linstack.BatchLinear(4, 5, MEMBERS, **options)


def _mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2))


def _fused(model):
    return lambda: linstack.accelerate(model())


def _stack():
    return linstack.stack([_mlp() for _ in range(MEMBERS)])


def _rank_one_mlp(**options):
    return nn.Sequential(_rank_one(**options), nn.SiLU(), linstack.BatchLinear(5, 2, 3, **options))


def _drawn(layer):
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


def _plain(layer, x, index):
    return layer(x)


def _by_member(layer, x, index):
    return layer(x, member=index[:, 0])


def _with(**options):
    return lambda layer, x, index: layer(x, **options)


def _routed(**options):
    return lambda layer, x, index: layer(x, stack_subset=index, **options)


def _gated(layer, x, index):
    return layer(x, stack_subset=index, reduce="sum", gates=x[..., 0].sin(), ignore_index=-1)


def _for_each_sequence(layer, x, index):
    return layer(x, stack_subset=index[:, :1], ignore_index=2)


def _shared(reduce):
    return lambda layer, x, index: stacked_linear(x, layer.weight, layer.bias, reduce=reduce)


# name: (the layer, the shape of one row of the input, the call)
LINEAR = {
    "stacks": (_stacks, (3, 4), _plain),
    "one input": (_stacks, (2, 1, 4), _plain),
    "subsets": (_stacks, (2, 4), _with(stack_subset=[2, -3], output_subset=[4, 0, 0])),
    "routed": (_stacks, (2, 4), _routed()),
    "gated": (_stacks, (2, 4), _gated),
    "adapters": (_stacks, (3, 4), _for_each_sequence),
    "sum": (_stacks, (3, 4), _with(reduce="sum")),
    "logsumexp": (_stacks, (3, 4), _with(reduce="logsumexp")),
    "thin mean": (lambda: linstack.StackedLinearLayer(3, 4, 1), (3, 4), _with(reduce="mean")),
    "routed logsumexp": (_stacks, (1, 4), _routed(reduce="logsumexp")),
    "shared logsumexp": (lambda: nn.Linear(4, 5), (3, 4), _shared("logsumexp")),
    "shared mean": (lambda: nn.Linear(4, 5), (3, 4), _shared("mean")),
    "rank-1": (_rank_one, (4,), _plain),
    "rank-1 sequences": (lambda: _rank_one(bias=False), (2, 4), _plain),
    "rank-1 stacked": (lambda: _rank_one(member_dim=-2), (1, 4), _plain),
    "one member": (_rank_one, (4,), _with(member=1)),
    "members": (_rank_one, (4,), _by_member),
    "stack": (_stack, (1, 4), _plain),
    "wrapper": (lambda: linstack.BatchEnsemble(_mlp(), MEMBERS, True, True), (4,), _plain),
}
CHAINS = {
    "layer norm": (lambda: _drawn(linstack.StackedLayerNorm(MEMBERS, 4)), (3, 4), _plain),
    "fused": (_fused(_mlp), (4,), _plain),
    "fused stack": (_fused(_stack), (1, 4), _plain),
    "fused rank-1": (_fused(lambda: _rank_one_mlp(member_dim=-2)), (3, 4), _plain),
}
ON_THE_KERNEL = LINEAR | CHAINS
FORMS = ON_THE_KERNEL | {
    "conv1d": (lambda: linstack.BatchConv1d(2, 4, 3, MEMBERS), (2, 5), _plain),
    "conv2d": (lambda: linstack.BatchConv2d(2, 4, 3, MEMBERS, padding=1), (2, 3, 3), _by_member),
    "transposed": (lambda: linstack.BatchConvTranspose2d(2, 4, 2, MEMBERS), (2, 2, 2), _plain),
    "batch norm": (lambda: _drawn(linstack.StackedBatchNorm1d(MEMBERS, 4)), (4, 3, 4), _plain),
}


class Form(nn.Module):
    def __init__(self, name):
        super().__init__()
        build, self.row_shape, self.call = FORMS[name]
        self.name, self.layer = name, build()

    def forward(self, x, index):
        return self.call(self.layer, x, index)

    def inputs(self, rows=7):
        like = next(self.parameters())
        x = torch.randn(rows, *self.row_shape).to(like).requires_grad_()
        return x, torch.randint(-MEMBERS, MEMBERS, (rows, 2)).to(like.device)

    def results(self, run, inputs):
        """The output of `run`, which stands for this module, and every gradient."""
        y = run(*inputs)
        return y, *torch.autograd.grad(y.sin().sum(), [inputs[0], *self.parameters()])
