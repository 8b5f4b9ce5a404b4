"""Two real processes, over gloo on the loopback address, against one with the whole batch."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import linstack
from tests.support import run_python
from tests.two_processes import (
    ANY_MODELS,
    AROUND_A_WRAPPER,
    AROUND_ANY_MODELS,
    CORES,
    ENGINES,
    Model,
    any_models,
    ensemble,
    train,
    train_any_models,
    train_ensemble,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")

    def run(rank):
        run_python("-m", "tests.two_processes", rank, folder, env=LOOPBACK)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (0, 1)))
    return folder


@pytest.fixture(params=[0, 1], ids="rank {}".format)
def found(folder, request):
    return torch.load(folder / f"{request.param}.pt")


@pytest.mark.parametrize("engine", [*ENGINES, "one member"])
def test_gradients_clipping_and_steps_are_those_of_one_process(found, engine):
    members = 1 if engine == "one member" else 3
    expected = train(Model(members), members)[0]
    assert (expected["norms"] > 0.5).all()  # so that clipping has work to do
    assert expected.pop("kernel")
    assert found[engine].pop("kernel") == ("compiled" not in engine)
    assert_close(found[engine], expected, atol=2e-5, rtol=1e-4)


@engines
def test_frozen_members_stay_bit_identical(found, engine):
    stages = (found[engine][stage] for stage in ("before", "frozen", "thawed"))
    for before, frozen, thawed in zip(*stages, strict=True):
        rows = [0, 2] if len(before) == 3 else ...
        assert torch.equal(frozen[rows], before[rows])
        assert rows is ... or not torch.equal(frozen[1], before[1])
        assert not torch.equal(thawed[rows], before[rows])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@engines
def test_two_processes_save_and_one_loads(folder, engine):
    model, trained = Model(), Model()
    expected = train(trained, 3)[1]
    optimizer = torch.optim.AdamW(linstack.param_groups(model, weight_decay=0.1))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / engine)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    saved = torch.load(folder / "0.pt")[engine]["thawed"]
    assert_close(list(model.parameters()), saved, rtol=0, atol=0)
    states = optimizer.state_dict()["state"], expected.state_dict()["state"]
    assert_close(*states, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("engine", AROUND_A_WRAPPER)
def test_a_wrapper_trains_as_in_one_process_also_member_by_member(found, engine):
    assert_close(found[f"wrapper, {engine}"], [train_ensemble(ensemble(cls)) for cls in CORES])


@pytest.mark.parametrize("engine", AROUND_ANY_MODELS)
@pytest.mark.parametrize("kind", ANY_MODELS)
def test_an_ensemble_of_any_models_trains_as_in_one_process(found, kind, engine):
    assert_close(found[kind, engine], train_any_models(any_models(ANY_MODELS[kind])))


def test_what_needs_whole_tensors_refuses(found):
    refusals = found["refusals"]
    assert "use fully_shard" in refusals.pop("flattened")
    assert "pass the module that fully_shard was called on" in refusals.pop("gathered part")
    assert len(refusals) == 6
    assert all("not sharded" in message for message in refusals.values())


def test_layers_can_be_initialised_after_sharding(found):
    state = found["meta"]
    assert state["rank_one.r_group"].unique().tolist() == [-1, 1]
    assert 0 < state["stacks.weight"].abs().min() < state["stacks.weight"].abs().max() < 6**-0.5


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_the_torchrun_example(engine):
    launcher = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    example = "examples/distributed.py", "--engine", engine, "--epochs", 2
    output = run_python("-m", *launcher, "--nproc-per-node=2", *example, env=LOOPBACK)
    assert float(re.search(r"([\d.]+)%", output)[1]) > 80
