"""The C++ kernel. csrc/problem.h has the equations; `isa` indexes `instruction_sets()`."""

import torch
from torch import Tensor

from ._groups import Groups

def attach_torch(
    parallel_for: int, get_num_threads: int, float32: torch.dtype, int64: torch.dtype, /
) -> None:
    """Hand over the addresses of torch's two thread functions, and the dtypes to check against."""

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, widest first."""

def product(
    isa: int,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    transposed: bool,
    input_scale: Tensor | None,
    output_scale: Tensor | None,
    bias: Tensor | None,
    y: Tensor | None,
    against: Tensor | None,
    folded: Tensor | None,
    /,
) -> None:
    """Fill `y` and `folded`."""

def outer_product(
    isa: int,
    groups: Groups,
    x: Tensor,
    dy: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    weight_grad: Tensor | None,
    r_grad: Tensor | None,
    s_grad: Tensor | None,
    bias_grad: Tensor | None,
    /,
) -> None:
    """Fill the gradients that are given."""
