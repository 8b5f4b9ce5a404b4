"""The Triton kernels as a `Kernel`. Importing this package imports Triton."""

from .outer import outer_product, sums_scale_gradients_from_rows
from .product import product
from .reduction import reduce, reduce_backward
from .sort import prepare

__all__ = [
    "outer_product",
    "prepare",
    "product",
    "reduce",
    "reduce_backward",
    "sums_scale_gradients_from_rows",
]
