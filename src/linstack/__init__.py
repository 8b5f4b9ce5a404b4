"""Many linear layers in one pass."""

from . import functional
from ._core.selection import backends, use_backend
from ._ensemble.batched.module import BatchEnsemble, batch_ensemble
from ._ensemble.clipping import clip_grad_norm_
from ._ensemble.convert import convert
from ._ensemble.freeze import freeze
from ._ensemble.hooks import (
    _copy_for_every_stack,
    _explain_failure,
    _feed_every_stack,
    _KeepBuffers,  # noqa: F401
    _load_own_buffers,
    _load_untied_biases,
)
from ._ensemble.loading import load_ensemble
from ._ensemble.mapped.module import Ensemble
from ._ensemble.members import add_members, select_members
from ._ensemble.rates import scale_lr
from ._ensemble.stack import stack
from ._ensemble.training import init_members_, param_groups
from ._ensemble.unstack import unstack
from ._ensemble.views import member_view
from ._interop.accelerate import accelerate
from ._interop.auto import auto_accelerate
from ._interop.dropout import _new_fast_dropout
from ._interop.explain import explain
from ._interop.subclass import _new_accelerated
from ._layers.batch_attention import _BatchMultiheadAttention  # noqa: F401
from ._layers.batch_conv import BatchConv1d, BatchConv2d, BatchConvTranspose2d
from ._layers.batch_linear import BatchLinear
from ._layers.stacked_linear import StackedLinearLayer
from ._layers.stacked_norm import StackedBatchNorm1d, StackedLayerNorm
from ._layers.transposed_linear import _TransposedBatchLinear  # noqa: F401
from ._torch.pickled import publish as _publish

__all__ = [
    "BatchConv1d",
    "BatchConv2d",
    "BatchConvTranspose2d",
    "BatchEnsemble",
    "BatchLinear",
    "Ensemble",
    "StackedBatchNorm1d",
    "StackedLayerNorm",
    "StackedLinearLayer",
    "accelerate",
    "add_members",
    "auto_accelerate",
    "backends",
    "batch_ensemble",
    "clip_grad_norm_",
    "convert",
    "explain",
    "freeze",
    "functional",
    "init_members_",
    "load_ensemble",
    "member_view",
    "param_groups",
    "scale_lr",
    "select_members",
    "stack",
    "unstack",
    "use_backend",
]

# Pickles can hold any class that is imported here, and these functions.
_HOOKS = _copy_for_every_stack, _explain_failure, _feed_every_stack, _load_own_buffers
_CLASSES = [thing for thing in globals().values() if isinstance(thing, type)]
_publish(__name__, *_CLASSES, *_HOOKS, _new_accelerated, _new_fast_dropout, _load_untied_biases)
