"""The sweep in JAX: `jit(vmap)` of one member's whole step, with its buffers donated."""

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor, nn

from ..candidate import Candidate
from .jax_critics import Tree, adamw, array, as_torch


def _loss(layers: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    scores = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def _total(layers: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.vmap(_loss)(layers, x, labels).sum()


def _step(state: Tree, x: jax.Array, labels: jax.Array, rate: Tree, decay: Tree) -> Tree:
    return adamw(state, jax.grad(_loss)(state[0], x, labels), rate, decay)


def candidate(
    models: list[nn.Sequential], x: Tensor, labels: Tensor, rates: list[float], decays: list[float]
) -> Candidate:
    def values() -> Tree:
        return [
            (
                array(torch.stack([m.weight.T for m in same])),
                array(torch.stack([m.bias for m in same])),
            )
            for same in zip(*(model[::2] for model in models), strict=True)
        ]

    fixed, data = values(), (array(x), array(labels.int()))
    zeros = (jax.tree.map(jnp.zeros_like, fixed) for _ in range(2))
    state = [(values(), *zeros, jnp.zeros(len(models)))]
    settings = jnp.array(np.float32(rates)), jnp.array(np.float32(decays))
    total, step = jax.jit(_total), jax.jit(jax.vmap(_step), donate_argnums=0)

    def train() -> None:
        state[0] = jax.block_until_ready(step(state[0], *data, *settings))

    return Candidate(
        lambda _: total(fixed, *data).block_until_ready(),
        x,
        [],
        without_noise=lambda x: as_torch(lambda x: _total(fixed, x, data[1]), x),
        train=train,
    )
