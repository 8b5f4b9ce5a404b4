"""The size of each kernel's tiles. A new batch size never needs a new tile.

`python -m benchmarks.gpu.counts` shows that none of them spills registers.
"""

from typing import NamedTuple, TypeAlias

from ..._op.spec import Spec
from .launch import INTERPRETED

# This many programs fill a large GPU.
PROGRAMS = 256


class Tile(NamedTuple):
    """A block of the result, how deep each step of its product goes, and how it is run."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int


class Target(NamedTuple):
    precision: str  # "float32", "tf32", "bfloat16" or "float16"
    capability: tuple[int, int]

    def tile(self, kernel: str) -> Tile:
        kind = self.precision if self.precision in ("float32", "tf32") else "16-bit"
        return TILES.get((kernel, kind, self.capability[0])) or TILES[kernel, kind, None]

    @property
    def dot_precision(self) -> str:
        if INTERPRETED:
            return "widened"
        # Without TF32, float32 is split into three bfloat16 parts that hold all its 24 bits. Six
        # products of those on the tensor cores take the place of one on the float32 units.
        # Triton ignores "tf32" for 16-bit operands.
        return "bf16x6" if self.precision == "float32" else "tf32"


Call: TypeAlias = tuple[Spec, Target]

# The key is the kernel, the kind of number, and a major compute capability or None for any other.
TILES: dict[tuple[str, str, int | None], Tile] = {
    ("product", "float32", None): Tile(128, 64, 32, 8, 3),
    ("product", "tf32", None): Tile(128, 64, 32, 8, 3),
    ("product", "16-bit", None): Tile(128, 128, 32, 8, 4),
    ("outer_product", "float32", None): Tile(64, 64, 32, 4, 3),
    ("outer_product", "tf32", None): Tile(64, 64, 32, 4, 3),
    ("outer_product", "16-bit", None): Tile(128, 128, 32, 8, 3),
    ("head", "float32", None): Tile(64, 32, 64, 8, 2),
    ("head", "tf32", None): Tile(64, 32, 128, 8, 2),
    ("head", "16-bit", None): Tile(64, 64, 128, 8, 2),
}
