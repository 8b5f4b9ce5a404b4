"""What each of two processes does for tests/test_distributed.py, and one process for comparison."""

import datetime
import itertools
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import linstack
from tests.support import ran_on_a_kernel, tensors_in

ROWS = 12  # of the whole batch


class Model(nn.Module):
    """Each kind of layer, and shared parameters. Three members do not divide among two."""

    def __init__(self, members=3):
        super().__init__()
        torch.manual_seed(0)
        self.conv = linstack.BatchConv1d(2, 2, 3, members, padding=1)
        self.rank_one = linstack.BatchLinear(8, 6, members, init="signs")
        self.norm = linstack.StackedLayerNorm(members, 6)
        self.stacks = linstack.StackedLinearLayer(members, 6, 6)
        self.routed = linstack.StackedLinearLayer(members, 6, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, x, member):
        x = self.rank_one(self.conv(x, member=member).flatten(1), member=member).tanh()
        x = self.stacks(self.norm(x[:, None]), reduce="logsumexp").tanh_()
        return self.head(self.routed(x, stack_subset=member).tanh())


def _sharded(model, parts=lambda model: [model], **options):
    mesh = options.pop("mesh", None) or init_device_mesh("cpu", (2,))
    for part in parts(model):
        fully_shard(part, mesh=mesh, **options)
    return model


def _along_the_last_even_dim(parameter):
    return Shard(parameter.dim() - 1) if parameter.shape[-1] % 2 == 0 else None


ENGINES = {
    "DDP": DistributedDataParallel,
    "DDP compiled": lambda m: torch.compile(DistributedDataParallel(m), backend="aot_eager"),
    "FSDP2": _sharded,
    "FSDP2 by layer": lambda model: _sharded(model, lambda m: [*m.children(), m]),
    "FSDP2 by leaf": lambda model: _sharded(model, lambda m: [m.rank_one.linear, m.conv.conv, m]),
    "FSDP2 along features": lambda m: _sharded(m, shard_placement_fn=_along_the_last_even_dim),
    "FSDP2 replicated": lambda model: _sharded(model, mesh=_replicas()),
}


def _replicas():
    return init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))


def _values(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


@linstack.use_backend("cpu")
def train(model, members, rows=slice(None)):
    """The second half of the batch, and so the second process, never uses member 0."""
    x = torch.randn(ROWS, 2, 4, generator=torch.Generator().manual_seed(1))[rows]
    member = torch.tensor([0, 1, 2, 0, 0, 1, 2, 1, 1, 2, 2, 1])[rows] % members
    optimizer = torch.optim.AdamW(linstack.param_groups(model, weight_decay=0.1), 0.01, eps=1e-3)
    parameters, found = list(model.parameters()), {}

    def backward():
        optimizer.zero_grad()
        loss = model(x, member).square().mean() * 20
        loss.backward()
        return loss

    found["kernel"] = ran_on_a_kernel(backward())
    found["gradients"] = _values(p.grad for p in parameters)
    found["norms"] = linstack.clip_grad_norm_(model, 0.5)
    found["clipped"] = _values(p.grad for p in parameters)
    optimizer.step()
    found["before"] = _values(parameters)

    with torch.no_grad():
        model(x, member)  # which leaves FSDP2 showing gathered parameters
    with linstack.freeze(model, optimizer, members=[0, -1], shared=True):
        backward()
        optimizer.step()
        optimizer.step(backward)
    found["frozen"] = _values(parameters)
    backward()
    optimizer.step()
    found["thawed"] = _values(parameters)
    return found, optimizer


def _refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return None


def _refusals():
    model = _sharded(Model())
    optimizer = torch.optim.SGD(model.parameters())
    flattened = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"))
    found = {
        "select_members": _refusal(lambda: linstack.select_members(model, [0])),
        "add_members": _refusal(lambda: linstack.add_members(model, 1)),
        "member_view": _refusal(lambda: linstack.member_view(model, 1)),
        "unstack": _refusal(lambda: linstack.unstack(model)),
        "convert": _refusal(lambda: linstack.convert(model, 3)),
        "init_members_": _refusal(lambda: linstack.init_members_(model.stacks, nn.init.ones_)),
        "flattened": _refusal(lambda: linstack.clip_grad_norm_(flattened, 1.0)),
    }
    model.unshard()
    found["gathered part"] = _refusal(lambda: linstack.freeze(model.stacks, optimizer, members=0))
    return found


class _Siamese(nn.Sequential):
    def forward(self, x):
        return torch.sub(*super().forward(torch.cat([x, 2 * x])).chunk(2))


CORES = nn.Sequential, _Siamese


def ensemble(cls=nn.Sequential):
    torch.manual_seed(0)
    layers = nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2)
    return linstack.BatchEnsemble(cls(*layers), 3, repeat_training_inputs=True, convert_layers=True)


def _around_the_core(engine):
    def apply(model):
        model.core_model = engine(model.core_model)
        return model

    return apply


AROUND_A_WRAPPER = {
    "DDP": ENGINES["DDP"],
    "DDP compiled": ENGINES["DDP compiled"],
    "DDP inside": _around_the_core(DistributedDataParallel),
    "FSDP2": _sharded,
    "FSDP2 by layer": lambda model: _sharded(model, lambda m: [*m.core_model[::3], m]),
    "FSDP2 inside": _around_the_core(_sharded),
}
AROUND_A_WRAPPER |= {
    f"{name}, fused": lambda model, engine=engine: engine(linstack.accelerate(model))
    for name, engine in AROUND_A_WRAPPER.items()
}


def train_ensemble(model, rows=slice(None)):
    """The parameters after two steps, of which the first is checked. A warning is an error."""
    x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(1))[rows]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*member")
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        if rows.start == 0:  # One process may log by itself.
            tanh = next(module for module in model.modules() if isinstance(module, nn.Tanh))
            tanh.register_forward_hook(lambda *_: None)
        with torch.no_grad():  # the processes' batches may differ in size
            model(x[: 1 + 2 * (rows.start == 0)])
    return _values(model.parameters())


def any_models(kind):
    torch.manual_seed(0)
    build, stacked = kind
    ensemble = linstack.Ensemble([build() for _ in range(3)], stacked=stacked)
    return ensemble if torch.__version__ >= "2.13" else nn.Sequential(ensemble)


def _with_a_norm():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2))


ANY_MODELS = {
    "vectorised": (_with_a_norm, False),
    "vectorised, stacked": (_with_a_norm, True),
    "in turn": (lambda: nn.LSTM(4, 2), False),
    "in turn, stacked": (lambda: nn.LSTM(4, 2), True),
}
AROUND_ANY_MODELS = ["DDP", "DDP compiled", "FSDP2"]


def train_any_models(model, rows=slice(None)):
    """With a rate and a clipping norm for each member."""
    x = torch.randn(ROWS, 1, 4, generator=torch.Generator().manual_seed(1))[rows].transpose(0, 1)
    optimizer = linstack.optim.AdamW(model, [0.01, 0.005, 0.02], eps=1e-3, weight_decay=[0, 1, 2])
    with linstack.use_backend("cpu"):
        for _ in range(3):
            optimizer.zero_grad()
            tensors_in(model(x))[0].square().mean().backward()
            linstack.clip_grad_norm_(model, [1e-3, 9, 1e-2])
            optimizer.step()
    return _values(model.parameters())


def _started_on_the_meta_device():
    with torch.device("meta"):
        model = Model()
    _sharded(model).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return dict(zip(model.state_dict(), _values(model.state_dict().values()), strict=True))


def main(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    rows, found = slice(rank * ROWS // 2, (rank + 1) * ROWS // 2), {}
    for name, engine in ENGINES.items():
        model = engine(Model())
        found[name], optimizer = train(model, 3, rows)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / name)
    found["one member"] = train(_sharded(Model(1)), 1, rows)[0]  # one process holds nothing
    for name, engine in AROUND_A_WRAPPER.items():
        found[f"wrapper, {name}"] = [train_ensemble(engine(ensemble(c)), rows) for c in CORES]
    for (kind, build), name in itertools.product(ANY_MODELS.items(), AROUND_ANY_MODELS):
        found[kind, name] = train_any_models(ENGINES[name](any_models(build)), rows)
    found["refusals"], found["meta"] = _refusals(), _started_on_the_meta_device()
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
