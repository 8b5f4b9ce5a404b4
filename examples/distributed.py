"""Trains an ensemble of MLPs on several processes, and evaluates its checkpoint in one.

torchrun --standalone --nproc-per-node 2 examples/distributed.py --engine fsdp
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from digits import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import linstack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--members", type=int, default=5)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--checkpoint", help="a folder that all processes see; by default a temporary")
options = parser.parse_args()


def ensemble() -> nn.Module:
    return linstack.stack(
        nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
        for _ in range(options.members)
    )


dist.init_process_group("gloo")
rank, processes = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)  # the same model and the same batches everywhere
(images, labels), _, (test_images, test_labels) = load_digits()
if options.engine == "ddp":
    model = DistributedDataParallel(ensemble())
else:
    model = fully_shard(ensemble(), mesh=init_device_mesh("cpu", (processes,)))

optimizer = torch.optim.AdamW(linstack.param_groups(model, weight_decay=0.05), 3e-3)
for _ in range(options.epochs):
    for batch in torch.randperm(len(images)).view(-1, 100):
        rows = batch[rank::processes]
        optimizer.zero_grad()
        logits = model(images[rows, None])  # (rows, members, classes)
        loss = F.cross_entropy(logits.mT, labels[rows, None].expand(-1, options.members))
        (loss * options.members).backward()
        linstack.clip_grad_norm_(model, 1.0)
        optimizer.step()

with tempfile.TemporaryDirectory() as temporary:
    folder = [options.checkpoint or temporary]
    dist.broadcast_object_list(folder)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder[0])
    dist.destroy_process_group()
    if rank == 0:
        alone = ensemble()
        dcp.load(alone.state_dict(), checkpoint_id=folder[0], no_dist=True)
        guesses = alone(test_images[:, None]).softmax(-1).mean(1).argmax(-1)
        accuracy = (guesses == test_labels).float().mean()
        print(f"{options.members} members, {processes} processes: {accuracy:.1%} on the test")
