"""What torch offers to any module works on each of ours."""

import copy

import safetensors.torch
import torch
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.forms import Form


def _as_function(form):
    """Of the input and each parameter, in float64. Batch norm must not update under a transform."""
    x, index = form.double().eval().inputs(4)
    names, parameters = zip(*form.named_parameters(), strict=True)

    def function(x, *parameters):
        return functional_call(form, dict(zip(names, parameters, strict=True)), (x, index))

    return function, (x, *parameters)


def test_first_and_second_derivatives_match_finite_differences(form):
    function, operands = _as_function(form)
    assert torch.autograd.gradcheck(
        function, operands, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_torch_func_agrees_with_autograd(form):
    function, operands = _as_function(form)
    everything = tuple(range(len(operands)))
    jacobians = torch.autograd.functional.jacobian(function, operands)
    assert_close(torch.func.jacrev(function, everything)(*operands), jacobians)

    tangents = tuple(map(torch.randn_like, operands))
    slope = sum(torch.tensordot(j, t, t.dim()) for j, t in zip(jacobians, tangents, strict=True))
    assert_close(torch.func.jvp(function, operands, tangents)[1], slope)

    def loss(*operands):
        return function(*operands).sin().sum()

    others = [(t.detach() / 2).requires_grad_() for t in operands]
    each = [torch.autograd.grad(loss(*own), own) for own in (operands, others)]
    both = map(torch.stack, zip(operands, others, strict=True))
    found = torch.vmap(torch.func.grad(loss, everything))(*both)
    assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))


def test_activation_checkpointing(form):
    x, index = form.inputs()
    expected = form.results(form, (x, index))[1:]
    for reentrant in (False, True):
        x.grad = None
        form.zero_grad()
        checkpoint(form, x, index, use_reentrant=reentrant).sin().sum().backward()
        assert_close([x.grad, *(p.grad for p in form.parameters())], expected)


def test_an_activation_in_place_keeps_the_hook_that_fsdp_needs(backend, form, as_if_distributed):
    inputs, hooked = form.to(backend.device).inputs(), []

    def run(*inputs):
        y = form(*inputs)
        y.register_hook(hooked.append)
        return y.tanh_()

    expected = form.results(lambda *inputs: form(*inputs).tanh(), inputs)
    assert_close(form.results(run, inputs), expected)
    assert len(hooked) == 1


def test_autocast(form, device):
    inputs = form.to(device).inputs()
    y, *gradients = form.results(torch.autocast(device, torch.bfloat16)(form), inputs)
    assert y.dtype == (torch.float32 if "norm" in form.name else torch.bfloat16)
    for found, expected in zip((y.float(), *gradients), form.results(form, inputs), strict=True):
        assert found.dtype == torch.float32
        assert (found - expected).norm() < 0.1 * expected.norm() + 0.02


def test_inference_mode(form):
    inputs = form.inputs()
    with torch.inference_mode():
        y = form(*(tensor.clone() for tensor in inputs))
    assert_close(y, form(*inputs))


def test_the_meta_device(form):
    with torch.device("meta"):
        empty = Form(form.name)
    found, expected = (each.results(each, each.inputs()) for each in (empty, form))
    assert [(t.shape, t.is_meta) for t in found] == [(t.shape, True) for t in expected]

    empty.to_empty(device="cpu").load_state_dict(form.state_dict())
    inputs = form.inputs()
    assert_close(empty(*inputs), form(*inputs))


def test_safetensors(form, tmp_path):
    other, inputs = copy.deepcopy(form), form.inputs()
    for tensor in other.state_dict().values():
        tensor.zero_()
    safetensors.torch.save_file(form.state_dict(), tmp_path / "model.safetensors")
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(other.eval()(*inputs), form.eval()(*inputs))
