"""Transforms and autocast on each op, against the plain formulas."""

import pytest
import torch
from torch import nn, tensor
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from linstack import BatchLinear, StackedLinearLayer
from linstack.functional import batch_linear, stacked_linear
from tests.support import (
    SAVED_LAYOUTS,
    assert_second_order_matches,
    choices_of_leaves,
    rank_one_formula,
    saved_as,
    stacked_loop,
)

# name: (shape of one row of the input, options of the layer, options of the call)
FORMS = {
    "stacks": ((2, 3), None, {}),
    "subsets": ((3, 3), None, {"stack_subset": tensor([1, 0, 1]), "output_subset": tensor([3, 0])}),
    "mean": ((2, 3), None, {"reduce": "mean"}),
    "logsumexp": ((2, 3), None, {"reduce": "logsumexp"}),
    "routed logsumexp": ((1, 3), None, {"reduce": "logsumexp", "stack_subset": tensor([1, 0, 1])}),
    "rank-1": ((3,), {}, {}),
    "rank-1 sequences": ((2, 3), {}, {}),
    "rank-1 stacked": ((2, 3), {"member_dim": -2}, {}),
    "member": ((3,), {}, {"member": 1}),
}


class Model(nn.Module):
    def __init__(self, form, bias=True):
        super().__init__()
        self.row_shape, self.layout, self.options = FORMS[form]
        if self.layout is None:
            self.layer = StackedLinearLayer(2, 3, 4, bias)
        else:
            self.layer = BatchLinear(3, 4, 2, bias, **self.layout)

    def forward(self, x):
        return self.layer(x, **self.options)

    def x(self, rows=5):
        return torch.randn(rows, *self.row_shape).to(self.layer.weight)

    def operands(self):
        layer = self.layer
        scales = () if self.layout is None else (layer.r_group, layer.s_group)
        return self.x(), *(p.detach() for p in (layer.weight, *scales, layer.bias))

    def functions(self):
        """Ours and the plain formula, as functions of `operands`."""
        pair = (
            (stacked_linear, stacked_loop)
            if self.layout is None
            else (batch_linear, rank_one_formula)
        )
        options = self.options | (self.layout or {})
        return [lambda *operands, f=f: f(*operands, **options) for f in pair]


@pytest.fixture(params=FORMS)
def model(request):
    return Model(request.param)


def _loss(function):
    return lambda *operands: function(*operands).sin().sum()


def _everything(operands):
    return tuple(range(len(operands)))


def _dual_tangent(function, operands):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(t, t.cos()) for t in operands]
        return forward_ad.unpack_dual(function(*duals)).tangent


def _second_derivatives(function, operands):
    leaves = [t.clone().requires_grad_() for t in operands]
    first = torch.autograd.grad(_loss(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)


def _checkpointed(function, operands):
    leaves = [t.clone().requires_grad_() for t in operands]
    # On a GPU, backward would recompute in a thread that does not know the forced backend.
    with torch.autograd.set_multithreading_enabled(False):
        loss = checkpoint(_loss(function), *leaves, use_reentrant=False)
        return torch.autograd.grad(loss, leaves)


TRANSFORMS = {
    "jvp": lambda f, ops: torch.func.jvp(f, ops, tuple(t.cos() for t in ops)),
    "forward mode": _dual_tangent,
    "jacrev": lambda f, ops: torch.func.jacrev(f, _everything(ops))(*ops),
    "hessian": lambda f, ops: torch.func.hessian(_loss(f), 1)(*ops),
    "vmap": lambda f, ops: torch.vmap(f)(*(torch.stack([t, t.cos()]) for t in ops)),
    "vmap(grad)": lambda f, ops: torch.vmap(
        lambda x: torch.func.grad(_loss(f), _everything(ops))(x, *ops[1:])
    )(torch.stack([ops[0], -ops[0]])),
    "batched backward": lambda f, ops: torch.autograd.functional.jacobian(f, ops, vectorize=True),
    "double backward": _second_derivatives,
    "checkpoint": _checkpointed,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(backend, model, name):
    operands = model.to(backend.device).operands()
    ours, plain = (TRANSFORMS[name](function, operands) for function in model.functions())
    assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_second_order_for_every_choice_of_leaves(backend, model):
    operands = model.to(backend.device).operands()
    for needed in choices_of_leaves(len(operands)):
        assert_second_order_matches(*model.functions(), operands, needed)


def test_the_hessian_of_a_frozen_layer_by_its_input(backend, model):
    x, *parameters = model.to(backend.device).operands()
    ours, plain = (
        torch.autograd.functional.hessian(lambda x, f=f: _loss(f)(x, *parameters), x[:2])
        for f in model.functions()
    )
    assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", SAVED_LAYOUTS)
def test_saved_tensors_that_come_back_in_another_layout(backend, form, layout):
    if layout == "with gaps" and "LayerNorm" in repr(form):
        pytest.skip("torch's own layer norm misreads statistics that have gaps")
    inputs = form.to(backend.device).inputs()
    with saved_as(layout):
        found = form.results(form, inputs)
    assert_close(found, form.results(form, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_gradcheck(model):
    operands = [t.requires_grad_() for t in model.double().operands()]
    function = model.functions()[0]
    assert torch.autograd.gradcheck(
        function, operands, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, operands)


def test_double_backward_when_operands_are_one_tensor(backend):
    def tied(function):
        return lambda t: function(t, t, t, t, t.exp())

    operands = (backend.randn(3, 3) / 2,)
    found = [_second_derivatives(tied(f), operands) for f in (batch_linear, rank_one_formula)]
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_functional_call(model):
    x, zeros = model.x(), {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    y = torch.func.functional_call(model, zeros, x)
    assert y.unique().numel() == 1
    assert model(x).unique().numel() > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["jvp", "forward mode", "vmap(grad)", pytest.param("jacrev", marks=pytest.mark.thorough)],
)
def test_transforms_inside_compiled_code(model, name):
    torch.compiler.reset()
    (ours, plain), operands = model.functions(), model.operands()
    compiled = torch.compile(lambda: TRANSFORMS[name](ours, operands), backend="aot_eager")
    assert_close(compiled(), TRANSFORMS[name](plain, operands))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, form, bias, dtype):
    model = Model(form, bias).to(device)
    x, parameters = model.x(), list(model.parameters())
    with torch.autocast(device, dtype):
        y = model(x)
    assert y.dtype == dtype
    found = [(z.float(), *torch.autograd.grad(z.sum(), parameters)) for z in (y, model(x))]
    assert_close(*found, atol=0.1, rtol=0.03)


def test_tensors_that_are_more_than_their_memory(model):
    class Marked(torch.Tensor):
        pass

    x = model.x()
    assert type(model(x.as_subclass(Marked))) is Marked
    assert_close(model(torch.complex(x, -x).conj().imag), model(x))


def test_the_flop_counter_sees_the_product():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        StackedLinearLayer(2, 3, 4)(torch.randn(5, 2, 3))
    assert counter.get_total_flops() == 2 * 5 * 2 * 3 * 4
