"""The private names that linstack takes from torch, by the feature that needs them.

A torch that lacks one loses that feature's speed, and nothing else. A name that has a public or
harmless stand-in is not listed, and is looked up where it is used.
"""

import operator
import os
import sys

import torch

HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
PRIVATE_NAMES = {
    # Without these we cannot tell that nothing traces a call.
    "kernels": (
        "_C._are_functorch_transforms_active",
        "_C._len_torch_dispatch_stack",
        "autograd.forward_ad._current_level",
    ),
    "vmap": (
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._functorch._add_batch_dim",
        "_C._functorch._unwrap_batched",
        "_C._functorch._vmap_decrement_nesting",
        "_C._functorch._vmap_increment_nesting",
        "_C._functorch.current_level",
        "_C._functorch.pop_dynamic_layer_stack",
        "_C._functorch.push_dynamic_layer_stack",
        "_C._is_fwd_grad_enabled",
        "_C._len_torch_dispatch_stack",
        "Tensor._make_wrapper_subclass",
        "utils._python_dispatch.TorchDispatchMode",
    ),
    "placeholders": ("_C._swap_tensor_impl",),
}


def _lack_of(feature: str) -> str | None:
    def is_missing(name: str) -> bool:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            return True
        return False

    missing = ", ".join(f"torch.{name}" for name in PRIVATE_NAMES[feature] if is_missing(name))
    return f"torch {torch.__version__} has no {missing}" if missing else None


# Each is None, or says what this torch lacks.
NO_KERNELS = _lack_of("kernels")
NO_VMAP = _lack_of("vmap")
NO_PLACEHOLDERS = _lack_of("placeholders")

# `nn.TransformerEncoder` calls this before it leaves out the padded positions.
check_padding = getattr(torch, "_nested_tensor_from_mask_left_aligned", None)
weight_norm = getattr(torch, "_weight_norm", None)
# The operators behind `Gamma.rsample` and `Dirichlet.rsample`.
GAMMA, DIRICHLET = "_standard_gamma", "_sample_dirichlet"


def library_with_threads() -> str:
    """The file in which to look up the functions of torch's stable C interface."""
    if sys.platform == "win32":
        # Windows does not look for a symbol in the libraries that a library depends on.
        return os.path.join(os.path.dirname(torch.__file__), "lib", "torch_cpu.dll")
    return torch._C.__file__


def address_of(generator: torch.Generator) -> int:
    """That of its C++ object, or 0."""
    return getattr(generator, "_cdata", 0)
