"""The Triton kernels as a `Kernel`. Importing this package imports Triton.

On Python 3.10, Triton refuses to compile a function that names `typing.Any`, even as an annotation.
"""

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
