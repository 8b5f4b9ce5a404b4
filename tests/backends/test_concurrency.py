"""Results repeat bit for bit, also among Python threads and in other processes."""

import functools
import hashlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import linstack
from linstack.functional import batch_linear, stacked_linear
from tests.support import results, run_python, threads

assert_identical = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def jobs(offset=0):
    """Each op, forward and backward, at a size that is shared out among threads."""
    torch.manual_seed(0)

    def randn(*shape):
        values = torch.randn(shape)
        return torch.cat([torch.zeros(offset), values.flatten()])[offset:].view(shape)

    index = torch.randint(4, (300, 4))
    stacked = randn(300, 4, 70), randn(4, 90, 70), randn(4, 90)
    rank_one = randn(1200, 70), randn(90, 70), randn(4, 70), randn(4, 90), randn(4, 90)
    calls = [
        (stacked_linear, {}, stacked, randn(300, 4, 90)),
        (stacked_linear, {"stack_subset": index}, stacked, randn(300, 4, 90)),
        (stacked_linear, {"reduce": "logsumexp"}, stacked, randn(300, 90)),
        (stacked_linear, {"reduce": "sum", "stack_subset": index}, stacked, randn(300, 90)),
        (batch_linear, {}, rank_one, randn(1200, 90)),
        (batch_linear, {"member": index.flatten()}, rank_one, randn(1200, 90)),
    ]
    return [
        functools.partial(results, functools.partial(function, **options), operands, dy)
        for function, options, operands, dy in calls
    ]


def digest(count):
    with linstack.use_backend("cpu"), threads(count):
        tensors = [tensor for job in jobs() for tensor in job()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "aten", "reference"])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_results_repeat_whatever_ran_before(name, count):
    nans = [torch.full(shape, torch.nan) for shape in [(600, 2, 600), (2, 600, 600)]]
    with linstack.use_backend(name), threads(count):
        first = [job() for job in jobs()]
        for _ in range(3):
            results(functools.partial(stacked_linear, reduce="logsumexp"), nans, nans[0][:, 0])
            assert_identical([job() for job in jobs()], first)


def test_the_kernels_results_do_not_depend_on_alignment():
    with linstack.use_backend("cpu"), threads(3):
        assert_identical([job() for job in jobs(offset=3)], [job() for job in jobs()])


def test_every_thread_treats_subnormal_numbers_as_the_caller_does():
    x, weight = torch.rand(512, 8, 64) * 1e-39, torch.rand(8, 64, 64)
    with linstack.use_backend("cpu"), threads(4):
        kept = stacked_linear(x, weight)  # the threads now exist
        try:
            if not torch.set_flush_denormal(True):
                pytest.skip("this processor cannot flush them")
            flushed = [stacked_linear(x, weight) for _ in range(20)]
        finally:
            torch.set_flush_denormal(False)
        assert kept.all()
        assert not any(y.any() for y in flushed)
        assert (x * 2).all()  # torch gets its threads back as they were


@pytest.mark.slow
def test_another_process_gets_the_same_bits():
    script = "from tests.backends.test_concurrency import digest; print(digest(3))"
    assert run_python("-c", script).strip() == digest(3)


def test_threads_that_each_force_a_backend():
    def run(name, job):
        with linstack.use_backend(name):
            return job()

    work = [(name, job) for job in jobs() for name in ("cpu", "aten", "cpu")]
    with threads(2):
        alone = [run(*each) for each in work]
        with ThreadPoolExecutor(5) as pool:
            assert_identical(list(pool.map(run, *zip(*work * 4, strict=True))), alone * 4)
    assert not torch.equal(alone[0][2], alone[1][2])  # so a wrong backend would show


def test_a_compiled_layer_follows_the_backend_of_each_thread(kernel_calls):
    torch.compiler.reset()
    layer = torch.compile(linstack.BatchLinear(4, 5, 3), fullgraph=True, backend="aot_eager")
    with linstack.use_backend("aten"), ThreadPoolExecutor(1) as pool:
        for calls in range(2):
            layer(torch.randn(6, 4))
            assert len(kernel_calls) == calls
            pool.submit(layer, torch.randn(6, 4)).result()


def test_a_thread_keeps_its_kernel_while_another_compiles(kernel_calls):
    layer, x = linstack.BatchLinear(4, 5, 3), torch.randn(6, 4)

    def slow_compiler(graph, _):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(layer, x).result()
        return graph

    torch.compile(lambda x: x + 1, backend=slow_compiler)(x)
    assert len(kernel_calls) == 1


def test_two_first_calls_of_a_wrapper_at_once():
    model = linstack.BatchEnsemble(nn.Sequential(linstack.BatchLinear(4, 5, 2)), 2).eval()
    with warnings.catch_warnings(), ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("error")
        batches = [torch.randn(rows, 3, 4) for rows in range(1, 20)]
        outputs = list(pool.map(model, batches))
    torch.testing.assert_close(outputs, [model.core_model(x.repeat(2, 1, 1)) for x in batches])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["cpu", "aten"])
def test_forked_workers_of_a_data_loader(name):
    work = jobs()
    with linstack.use_backend(name), threads(1):
        expected = [job() for job in work]
    with linstack.use_backend(name), threads(2):  # a worker inherits the forking thread's backend
        work[0]()  # the parent's pool of threads now exists, and the workers inherit its remains
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        loader = DataLoader(work, None, collate_fn=lambda job: job(), **options)
        assert_identical(list(loader), expected)
