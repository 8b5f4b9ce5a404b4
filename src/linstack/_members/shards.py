"""Models whose parameters FSDP2 has spread over processes. It cuts dim 0: the member axis.

An ordinary tensor is the case of one shard.
"""

import collections
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without the slow import: if a class is not loaded, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return _is_a(tensor, "tensor", "DTensor")


def check_not_flattened(module: nn.Module) -> None:
    if _is_a(module, "fsdp", "FullyShardedDataParallel"):
        raise ValueError("FullyShardedDataParallel flattens the members away: use fully_shard")


def has_sharding_module(model: nn.Module) -> bool:
    return any(_is_a(module, "fsdp", "FSDPModule") for module in model.modules())


def swaps_its_memory(model: nn.Module) -> bool:
    """Whether the first FSDP, or DeepSpeed's ZeRO 3, exchanges the parameters' memory in a call."""
    is_flattened = any(_is_a(m, "fsdp", "FullyShardedDataParallel") for m in model.modules())
    return is_flattened or any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def check_not_sharded(model: nn.Module) -> None:
    if has_sharding_module(model) or any(map(is_sharded, model.parameters())):
        raise ValueError(
            f"expected a model that is not sharded, got {type(model).__name__}: do this before "
            "fully_shard, or on a plain model that has loaded the checkpoint"
        )


def show_shards(model: nn.Module) -> None:
    """After a forward pass FSDP2 may still show gathered copies, which no optimizer trains."""
    for module in model.modules():
        if _is_a(module, "fsdp", "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def local(tensor: Tensor) -> Tensor:
    """This process's part. Under `no_grad`, writing to it changes `tensor`."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_members(tensor: Tensor) -> list[int]:
    """The member of each row of `local(tensor)`. It needs no other process."""
    if not is_sharded(tensor):
        return list(range(len(tensor)))
    from torch.distributed.tensor import Replicate, distribute_tensor

    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"expected a sharded or replicated tensor, got {tensor.placements}")
    cuts = [p if getattr(p, "dim", None) == 0 else Replicate() for p in tensor.placements]
    members = torch.arange(len(tensor))
    return local(distribute_tensor(members, tensor.device_mesh, cuts, src_data_rank=None)).tolist()


def summed(values: Tensor, like: "DTensor") -> Tensor:
    """The sum of `values` over the processes that hold different parts of `like`."""
    from torch.distributed.tensor import DTensor, Partial

    cuts = [p if p.is_replicate() else Partial() for p in like.placements]
    return DTensor.from_local(values, like.device_mesh, cuts).full_tensor()


def by_layout(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """In groups that are spread in the same way, and so can share one exchange."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        layout = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None
        groups[layout].append(tensor)
    return list(groups.values())
