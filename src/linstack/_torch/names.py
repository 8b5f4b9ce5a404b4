"""The private names that linstack needs from torch. tests/test_torch_internals.py covers each.

On a torch that lacks one of them, every call runs in torch's own operators.
"""

import operator

import torch

HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
PRIVATE_NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo",
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._functorch._add_batch_dim",
    "_C._functorch._unwrap_batched",
    "_C._functorch._vmap_decrement_nesting",
    "_C._functorch._vmap_increment_nesting",
    "_C._functorch.current_level",
    "_C._functorch.maybe_get_level",
    "_C._functorch.pop_dynamic_layer_stack",
    "_C._functorch.push_dynamic_layer_stack",
    "_C._get_tracing_state",
    "_C._has_storage",
    "_C._is_any_autocast_enabled",
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._set_tracing_state",
    "_C._swap_tensor_impl",
    "Tensor._is_view",
    "Tensor._is_zerotensor",
    "Tensor._make_wrapper_subclass",
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
    *(f"nn.modules.module._global{name}" for name in HOOK_TABLES),
    "ops.aten._unsafe_view",
    "overrides._get_current_function_mode_stack",
)


def _exists(name: str) -> bool:
    try:
        operator.attrgetter(name)(torch)
    except AttributeError:
        return False
    return True


MISSING = ", ".join(f"torch.{name}" for name in PRIVATE_NAMES if not _exists(name))
# `nn.TransformerEncoder` calls this before it leaves out the padded positions.
check_padding = getattr(torch, "_nested_tensor_from_mask_left_aligned", None)
# `torch.distributions` draws with these two. We only compare with them, so None does no harm.
sample_gamma = getattr(torch, "_standard_gamma", None)
sample_dirichlet = getattr(torch, "_sample_dirichlet", None)
