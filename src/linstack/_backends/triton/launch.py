"""What all launches share: the table of tiles, the precision, the device, and a last check."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_MOST_PROGRAMS = (1 << 31) - 1  # This is CUDA's limit on a grid.


class Tile(NamedTuple):
    """A block of the result, how deep each step of its product goes, and how it is run."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int


# The key is the kernel and the bytes of an element. A new batch size never needs a new tile.
TILES = {
    ("product", 4): Tile(128, 64, 32, 4, 3),
    ("product", 2): Tile(128, 128, 32, 4, 4),
    ("outer_product", 4): Tile(64, 64, 32, 4, 3),
    ("outer_product", 2): Tile(128, 128, 64, 8, 3),
    ("reduction", 4): Tile(64, 64, 32, 4, 3),
    ("reduction", 2): Tile(64, 64, 128, 4, 3),
}
# Without TF32, float32 is split into three bfloat16 parts that hold all its 24 bits. Six products
# of those on the tensor cores were measured faster and more accurate than one on the float32 units.
FULL_PRECISION = "bf16x6"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # `triton.cdiv` takes ten times as long.


def dot_options(tile: Tile, x: Tensor) -> dict[str, object]:
    if INTERPRETED:
        precision = "widened"
    elif x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        precision = FULL_PRECISION
    else:
        precision = "tf32"  # Triton ignores this for 16-bit operands.
    sizes = {"HEIGHT": tile.height, "WIDTH": tile.width, "DEPTH": tile.depth}
    return {**sizes, "PRECISION": precision, "num_warps": tile.warps, "num_stages": tile.stages}


def launch(
    kernel: triton.JITFunction, programs: int, like: Tensor, *arguments: object, **constants: object
) -> None:
    """Launch on the device of `like`, and on that device's current stream."""
    if programs > _MOST_PROGRAMS:
        raise RuntimeError(f"expected at most {_MOST_PROGRAMS} tiles in a call, got {programs}")
    if like.is_cuda and like.get_device() != torch.cuda.current_device():
        with torch.cuda.device(like.device):
            kernel[(programs,)](*arguments, **constants)
    else:
        kernel[(programs,)](*arguments, **constants)


def expect(like: Tensor, tensor: Tensor | None, *shape: int) -> None:
    """Check a tensor again: a parameter may have been swapped since the forward pass."""
    if tensor is not None and (
        tensor.shape != shape or tensor.dtype != like.dtype or tensor.device != like.device
    ):
        raise RuntimeError(
            f"expected a tensor of shape {shape}, {like.dtype} on {like.device}, "
            f"got {tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"
        )


def vectors(like: Tensor, tensor: Tensor | None, groups: int, width: int) -> Tensor | None:
    """r, s or a bias, checked and contiguous. They are small and seldom strided, so we copy."""
    expect(like, tensor, groups, width)
    return tensor if tensor is None else tensor.contiguous()


def weight_strides(
    like: Tensor, weight: Tensor, groups: int, rows: int, columns: int
) -> tuple[int, ...]:
    """The checked weight's strides between groups, rows and columns."""
    if weight.dim() == 2:
        expect(like, weight, rows, columns)
        return 0, *weight.stride()
    expect(like, weight, groups, rows, columns)
    return weight.stride()
