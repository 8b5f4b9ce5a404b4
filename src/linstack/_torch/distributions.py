"""The private attributes of torch's distributions, through which several are joined into one."""

import torch
from torch.distributions import Distribution


def parameters_of(distribution: Distribution) -> set[str]:
    """The names of the attributes that have its whole batch shape."""
    try:
        return {"_param", *distribution.arg_constraints}
    except NotImplementedError:  # A class of the user's own need not list them.
        return set()


def add_leading_dim(distribution: Distribution, size: int) -> None:
    distribution._batch_shape = torch.Size((size, *distribution.batch_shape))
