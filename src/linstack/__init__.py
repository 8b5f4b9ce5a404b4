"""Many linear layers in one pass."""

# ruff: noqa: F401
# The private names are here for pickles, as `_stored.py` says.

from . import functional, optim
from ._accelerate.accelerate import accelerate
from ._accelerate.auto import auto_accelerate
from ._accelerate.dropout import _new_fast_dropout
from ._accelerate.explain import explain
from ._accelerate.subclass import _new_accelerated
from ._backends.selection import backends, use_backend
from ._batch_ensemble.module import BatchEnsemble, batch_ensemble
from ._convert.convert import convert
from ._convert.loading import load_ensemble
from ._ensemble.module import Ensemble
from ._layers.batch_attention import _BatchMultiheadAttention
from ._layers.batch_conv import BatchConv1d, BatchConv2d, BatchConvTranspose2d
from ._layers.batch_linear import BatchLinear
from ._layers.stacked_linear import StackedLinearLayer
from ._layers.stacked_norm import StackedBatchNorm1d, StackedLayerNorm
from ._layers.transposed_linear import _TransposedBatchLinear
from ._members.clipping import clip_grad_norm_
from ._members.freeze import freeze
from ._members.frozen_buffers import _KeepBuffers
from ._members.keep import keep_members_
from ._members.select import add_members, select_members
from ._members.stack import stack
from ._members.stack_hooks import _copy_for_every_stack, _feed_every_stack
from ._members.training import init_members_, param_groups
from ._members.unstack import unstack
from ._members.views import member_view
from ._stored import _explain_failure, _load_own_buffers, _load_untied_biases
from ._stored import publish as _publish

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
    "keep_members_",
    "load_ensemble",
    "member_view",
    "optim",
    "param_groups",
    "select_members",
    "stack",
    "unstack",
    "use_backend",
]

_publish(__name__)
