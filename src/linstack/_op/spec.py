"""The values that describe one call of the op. With g for a group of rows, the op is

y = epilogue(((x[g] * r[g]) @ weight[g].T) * s[g] + bias[g])
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Layout: TypeAlias = Literal["stacked", "blocked", "routed"]
Fold: TypeAlias = Literal["sum", "mean", "logsumexp"]


class Epilogue(NamedTuple):
    """What follows the product. `reference.finish` defines it, and every default means nothing."""

    fold: Fold | None = None


NO_EPILOGUE = Epilogue()


class Mixed(NamedTuple):
    """The dtypes of a call under autocast whose operands were not cast.

    Each is float32 or bfloat16. The kernel may round the product's factors to bfloat16.
    """

    x: torch.dtype
    weight: torch.dtype
    result: torch.dtype


class Spec(NamedTuple):
    """What a call computes. It holds no tensors. The layout says which group a row of x is in:

    "stacked": x is (rows, groups, I), or (rows, 1, I) if all groups see the same rows.
    "blocked": x is (rows, I), and row j is in group j // run % groups. No group has a third run.
    "routed": x is (rows, I), and row j is in group `routing.index[j]`.

    A fold of stacked rows runs over dim 1. A fold of routed rows cuts them into `results` runs of
    `terms` rows, and makes one row of each run.

    Only eager calls on the CPU kernel have the following three, and `composed.in_full` undoes them.
    Routed rows with a `run` have row j in group `routing.index[j // run % len(routing.index)]`.
    With `ignores`, a row whose entry is `groups` gives zeros. The third is `mixed`.
    """

    layout: Layout
    groups: int
    run: int = 0
    results: int = 0
    terms: int = 0
    epilogue: Epilogue = NO_EPILOGUE
    ignores: bool = False
    mixed: Mixed | None = None


@dataclass
class Routing:
    """The group of each routed row, as an int64 from 0 to groups - 1."""

    index: Tensor
    # On an accelerator the index may still be the user's own, with negative or invalid entries.
    # Whatever reads it there first can check it too, which saves two launches.
    is_raw: bool = False
    # A kernel that sorts the rows leaves the result here, so that the backward pass finds it.
    # Group g then has the rows order[starts[g] : starts[g + 1]].
    order: Tensor | None = None
    starts: Tensor | None = None
    sorted_rows: object = None  # The CPU kernel keeps the same in a form of its own.


class Operands(NamedTuple):
    """The tensors of a call. All but the routing have one device and, unless mixed, one dtype.

    The weight is (groups, O, I), or (O, I) if the groups share it. r is (groups, I), and s and the
    bias are (groups, O). r and s come together, and only with a shared weight.
    """

    x: Tensor
    weight: Tensor
    r: Tensor | None = None
    s: Tensor | None = None
    bias: Tensor | None = None
    routing: Routing | None = None


class Gradients(NamedTuple):
    """The gradient of each operand, or None where nobody asked for it."""

    x: Tensor | None = None
    weight: Tensor | None = None
    r: Tensor | None = None
    s: Tensor | None = None
    bias: Tensor | None = None


class Signature(NamedTuple):
    """All that a backend may know of the operands when it plans a call."""

    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    has_scales: bool
    dtype: torch.dtype
    device: torch.device
    # On a CUDA device, torch's setting for float32 products, such as "tf32".
    precision: str | None


def signature_of(operands: Operands) -> Signature:
    x, weight, has_scales = operands.x, operands.weight, operands.r is not None
    precision = torch.backends.cuda.matmul.fp32_precision if x.is_cuda else None
    return Signature(
        x.shape, x.stride(), weight.shape, weight.stride(), has_scales, x.dtype, x.device, precision
    )
