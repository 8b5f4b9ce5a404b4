"""What a kernel backend provides: both of these. The ops allocate its results and own autograd."""

from typing import Protocol

from torch import Tensor

from .._groups import Groups


class Reducer(Protocol):
    """Folds z[g] = x[g] @ weight[g].T + bias[g] by sum or by logsumexp.

    Row n of the result folds row n of every stack or, of routed rows, the n-th equal share. The
    result is contiguous and at least float32. No operand is empty.
    """

    def reduce(
        self,
        groups: Groups,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        logsumexp: bool,
        y: Tensor,
    ) -> None:
        """Fill y."""

    def reduce_backward(
        self,
        groups: Groups,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        logsumexp: bool,
        y: Tensor,
        dy: Tensor,
        x_grad: Tensor | None,
        weight_grad: Tensor | None,
        bias_grad: Tensor | None,
    ) -> None:
        """Fill the gradients that are given, which are contiguous."""


class Kernel(Protocol):
    """Primitives over the rows of each group g. Any operand may have any strides."""

    def prepare(self, groups: Groups) -> Groups:
        """`groups`, of routed rows, with whatever the forward and the backward pass can share."""

    def product(
        self,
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
    ) -> None:
        """With z[g] = (x[g] * input_scale[g]) @ weight[g].T, or @ weight[g] if `transposed`:

        y[g] = z[g] * output_scale[g] + bias[g], summed over g if y is stacked with one stack
        folded[g] = (z[g] * against[g]).sum(0)
        """

    def outer_product(
        self,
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
    ) -> None:
        """With p[g] = dy[g].T @ x[g]:

        weight_grad[g] = p[g] * outer(s[g], r[g]), summed over g if the weight is 2-D
        r_grad[g] = s[g] @ (p[g] * weight)
        s_grad[g] = (p[g] * weight) @ r[g]
        bias_grad[g] = dy[g].sum(0)
        """

    def sums_scale_gradients_from_rows(self, groups: Groups, dy: Tensor, weight: Tensor) -> bool:
        """Whether `folded` is a cheaper way to the gradients of r and s than `outer_product`."""
