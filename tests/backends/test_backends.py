"""Choosing a backend, and what the CPU kernel promises beyond its values."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import linstack
from tests.support import run_python


def test_the_extension_is_loaded():
    assert linstack.backends().get("cpu") in ("avx512", "avx2", "neon")


@pytest.mark.parametrize("name", ["auto", "cpu", "aten", "reference"])
@pytest.mark.parametrize("reduce", [None, "logsumexp"])
def test_backward_uses_the_backend_of_its_forward(kernel_calls, name, reduce):
    with linstack.use_backend(name):
        y = linstack.StackedLinearLayer(3, 4, 5)(torch.randn(6, 3, 4), reduce=reduce)
    native = name in ("auto", "cpu")
    with linstack.use_backend("aten" if native else "cpu"):
        y.sum().backward()
    expected = ["logsumexp forward", "logsumexp backward"] if reduce else ["forward", "backward"]
    assert [call.name for call in kernel_calls] == (expected if native else [])


def test_gradients_that_nobody_asked_for_are_not_computed(kernel_calls):
    layer = linstack.BatchLinear(20, 30, 2).requires_grad_(False)
    layer(torch.randn(64, 20, requires_grad=True)).sum().backward()
    layer.bias.requires_grad_()
    layer(torch.randn(64, 20)).sum().backward()
    backward = [call.last_argument._asdict() for call in kernel_calls if call.name == "backward"]
    computed = [[name for name, value in each.items() if value is not None] for each in backward]
    assert computed == [["x"], ["bias"]]


def test_a_forced_backend_runs_or_raises():
    with linstack.use_backend("cpu"), pytest.raises(RuntimeError, match=r"got torch\.float64"):
        linstack.BatchLinear(4, 5, 3).double()(torch.randn(6, 4))
    with pytest.raises(ValueError, match="got 'gpu'"), linstack.use_backend("gpu"):
        pass


def test_the_choice_is_restored_and_stays_in_its_thread(kernel_calls):
    layer, x = linstack.BatchLinear(4, 5, 3), torch.randn(6, 4)
    with linstack.use_backend("aten"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), linstack.use_backend("cpu"):
            raise KeyError
        layer(x)
        assert not kernel_calls
        pool.submit(layer, x).result()
        assert len(kernel_calls) == 1


@pytest.mark.slow
def test_the_switch_for_the_instruction_set():
    narrowest = sys.modules["linstack._native"].instruction_sets()[-1]
    script = "import linstack; print(linstack.backends()['cpu'])"
    assert (
        run_python("-c", script, env=os.environ | {"LINSTACK_ISA": narrowest}).strip() == narrowest
    )
    with pytest.raises(AssertionError, match="got 'sse'"):
        run_python("-c", script, env=os.environ | {"LINSTACK_ISA": "sse"})


@pytest.mark.parametrize("reduce", [None, "logsumexp"])
@pytest.mark.parametrize(
    "cpu_tile",
    # The portable build has the macros of a newer Python.
    [
        f"cpu-{linstack.backends().get('cpu')}",
        pytest.param("portable-neon", marks=pytest.mark.thorough),
    ],
    indirect=True,
)
def test_calls_leave_the_count_of_references_alone(cpu_tile, reduce):
    layer, x = linstack.StackedLinearLayer(2, 3, 4), torch.randn(5, 2, 3, requires_grad=True)
    watched = None, True, False, torch.float32, x, layer.weight

    def counts_after(steps):
        for _ in range(steps):
            layer(x, reduce=reduce).sum().backward()
        while gc.collect():  # What earlier tests left may take several rounds to free.
            pass
        return torch.tensor([sys.getrefcount(each) for each in watched])

    before = counts_after(3)
    assert (counts_after(300) - before).abs().max() < 100  # a fault would add or take 300 or more


@pytest.mark.slow
def test_importing_and_training_load_nothing_heavy():
    script = """
import sys, torch, linstack
linstack.StackedLinearLayer(2, 3, 4)(torch.randn(5, 2, 3), reduce="logsumexp").sum().backward()
print(sorted({"triton", "torch._dynamo", "tabm", "scvi", "einops"} & set(sys.modules)))
"""
    assert run_python("-c", script).strip() == "[]"
