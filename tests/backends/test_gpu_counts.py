"""What a step would ask of a GPU, counted without one."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
from torch import nn

import linstack
from benchmarks.candidate import OURS
from benchmarks.gpu import counts
from benchmarks.gpu.counting import counting_on
from benchmarks.gpu.posing import CARDS, PRECISIONS
from benchmarks.suites import TABLES
from benchmarks.timing import MODES
from linstack.functional import batch_linear, stacked_linear
from tests.support import run_python

pytestmark = [
    pytest.mark.skipif("triton" not in linstack.backends(), reason="needs Triton"),
    pytest.mark.filterwarnings("ignore:linstack runs layers one by one"),
]
# In training these copy their index, so that the user may change it before the backward pass.
COPY_AN_INDEX = "some-stacks", "some-outputs", "stack-a-sequence", "member-a-sequence"
_OTHER_CARDS = [each for each in CARDS if each != 90]


def assert_no_more_work_than_the_peer(table, architecture, precision, shapes=slice(None), times=1):
    chosen = dataclasses.replace(TABLES[table], shapes=TABLES[table].shapes[shapes])
    with mock.patch.dict(TABLES, {table: chosen}):
        lines = list(counts.of_table(table, architecture, precision, times, with_triton=False))
    assert lines
    for line in lines:
        (peer,) = {who for who, _ in line.counts} - {OURS}
        for mode in MODES:
            ours, theirs = line.counts[OURS, mode], line.counts[peer, mode]
            copies = table in COPY_AN_INDEX and mode == "train"
            assert 0 < ours.launches <= theirs.launches + copies, (line.shape, mode)
            assert ours.bytes <= theirs.bytes * (1.001 if copies else 1), (line.shape, mode)
            assert ours.host_reads <= (theirs.host_reads if "drvi" in table else 0)


@pytest.mark.slow
@pytest.mark.parametrize("table", counts.PEERS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_auto_does_no_more_than_the_hand_written_peer(table, precision):
    assert_no_more_work_than_the_peer(table, 90, precision)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["dense", "rank-1", "routed", "logsumexp-shared"])
@pytest.mark.parametrize("architecture", _OTHER_CARDS)
def test_so_it_does_on_every_architecture(table, architecture):
    for precision in PRECISIONS:
        assert_no_more_work_than_the_peer(table, architecture, precision, slice(1))


def test_so_it_does_on_a_logsumexp_of_gigabytes():
    assert_no_more_work_than_the_peer("logsumexp-shared", 90, "tf32", slice(2), times=16)


def test_many_routed_rows_are_sorted_where_that_saves_far_more_traffic():
    for line in list(counts.of_table("routed", 80, "tf32", 16, with_triton=False))[:2]:
        ours, theirs = line.counts[OURS, "train"], line.counts["original", "train"]
        assert ours.bytes < theirs.bytes / 20
        assert ours.launches <= theirs.launches + 25
        assert ours.host_reads == 0


def _counted(function, *shapes):
    with counting_on(90) as counter:
        leaves = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]

        def train():
            y = function(*leaves)
            torch.autograd.grad(y, leaves, torch.empty_like(y))

        return counter.of_call(train)


def test_the_counter_sees_what_it_is_to_rule_out():
    assert _counted(lambda x: x * x.sum().item(), (4,)).host_reads == 1
    assert _counted(lambda x: x * len(x.tolist()), (4,)).host_reads == 1
    assert _counted(lambda x: x * torch.ones(4).to(x.device), (4,)).host_reads == 1
    found = _counted(lambda x: x.mT.neg(), (5, 50))
    assert (found.launches, found.bytes) == (2, 4 * 1000)


@pytest.mark.parametrize("index", [2, slice(1, 3)], ids=str)
@pytest.mark.parametrize("name", ["auto", "aten"])
def test_an_int_or_a_slice_needs_no_copy_from_the_host(index, name):
    def routed(*operands):
        return stacked_linear(*operands, stack_subset=index, output_subset=slice(2))

    with linstack.use_backend(name):
        assert not _counted(routed, (8, 2, 4), (3, 5, 4), (3, 5)).host_reads
        shapes = (8, 4), (5, 4), (3, 4), (3, 5)
        assert not _counted(lambda *t: batch_linear(*t, member=-1), *shapes).host_reads


def test_a_convolution_does_no_more_than_by_hand():
    layer = linstack.BatchConv2d(8, 8, 3, 4, device="meta")
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def by_hand(x, *values):
        r, s, bias = (
            values[names.index(n)].view(4, 1, 8, 1, 1) for n in ("r_group", "s_group", "bias")
        )
        z = nn.functional.conv2d(
            (x.unflatten(0, (4, -1)) * r).flatten(0, 1), values[names.index("conv.weight")]
        )
        return (z.unflatten(0, (4, -1)) * s + bias).flatten(0, 1)

    def ours(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    found, peer = (
        _counted(f, (64, 8, 16, 16), *(p.shape for p in parameters)) for f in (ours, by_hand)
    )
    assert found.launches <= peer.launches
    assert found.bytes <= peer.bytes


def _without_the_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return run_python("-m", *arguments, env=environment)


@pytest.mark.slow
def test_the_launches_on_triton():
    _without_the_interpreter("tests.backends.without_a_gpu", "launches")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        (90, "bfloat16", "shared logsumexp", "routed", "rank-1", "fused run with dropout"),
        (90, "float32", "per-stack logsumexp"),
        (86, "tf32", "shared logsumexp"),
        *(
            pytest.param((architecture, precision), marks=pytest.mark.thorough)
            for architecture in CARDS
            for precision in PRECISIONS
            if architecture >= 80
        ),
    ],
    ids=str,
)
def test_the_kernels_fit_and_do_not_spill(arguments):
    _without_the_interpreter("tests.backends.without_a_gpu", "kernels", *arguments)


@pytest.mark.slow
def test_the_command_prints_counts_beside_the_peers():
    options = "--precision", "tf32", "--compile-for"
    output = _without_the_interpreter("benchmarks", "gpu-counts", "some-stacks", *options)
    assert all(word in output for word in ("host reads", "by hand", "linstack triton"))
