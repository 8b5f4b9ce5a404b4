"""The critics in JAX: `jit(vmap)`, with Adam inside the compiled step and its buffers donated."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor, nn

from ..candidate import Candidate

Tree = Any
_RATE, _BETAS, _EPS = 1e-5, (0.9, 0.999), 1e-8


def _critic(parameters: Tree, x: jax.Array, key: jax.Array, p: float) -> jax.Array:
    weights, biases, gains, shifts = parameters
    for layer in range(len(weights) - 1):
        x = x @ weights[layer] + biases[layer]
        if gains:
            if p:
                stays = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - p, x.shape)
                x = jnp.where(stays, x / (1 - p), 0)
            x = jax.nn.standardize(x, epsilon=1e-5) * gains[layer] + shifts[layer]
        x = jax.nn.relu(x)
    return x @ weights[-1] + biases[-1]


def _loss(parameters: Tree, x: jax.Array, target: jax.Array, key: jax.Array, p: float) -> jax.Array:
    keys = jax.random.split(key, len(parameters[0][0]))
    values = jax.vmap(_critic, (0, None, 0, None))(parameters, x[:, 0], keys, p)
    return jnp.mean((values - target) ** 2)


def array(tensor: Tensor) -> jax.Array:
    return jnp.array(tensor.detach().numpy())


def as_torch(loss: Callable[[jax.Array], jax.Array], x: Tensor) -> Tensor:
    """JAX's loss, as a tensor whose gradient by x is JAX's too."""
    value, gradient = (torch.from_numpy(np.array(a)) for a in jax.value_and_grad(loss)(array(x)))
    return value + ((x - x.detach()) * gradient).sum()


def adamw(state: Tree, gradients: Tree, rate: Tree, decay: Tree = None) -> Tree:
    """The state is the parameters, both moments and the count of steps."""
    parameters, mean, square, count = state
    (first, second), count = _BETAS, count + 1
    mean = jax.tree.map(lambda m, g: first * m + (1 - first) * g, mean, gradients)
    square = jax.tree.map(lambda v, g: second * v + (1 - second) * g * g, square, gradients)

    def moved(value: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
        value = value if decay is None else value * (1 - rate * decay)
        return value - rate * m / (1 - first**count) / (jnp.sqrt(v / (1 - second**count)) + _EPS)

    return jax.tree.map(moved, parameters, mean, square), mean, square, count


def _step(state: Tree, x: jax.Array, target: jax.Array, p: float) -> Tree:
    key, now = jax.random.split(state[-1])
    return *adamw(state[:-1], jax.grad(_loss)(state[0], x, target, now, p), _RATE), key


def candidate(model: nn.Module, x: Tensor, target: Tensor, p: float) -> Candidate:
    """With the values of `model`, which is a `critics.ByHand`."""

    def values() -> Tree:
        return jax.tree.map(array, (model.weights, model.biases, model.gains, model.shifts))

    def zeros() -> Tree:
        return jax.tree.map(jnp.zeros_like, values())

    fixed, data, key = values(), (array(x), array(target)), jax.random.key(0)
    state = [(values(), zeros(), zeros(), jnp.float32(0), jax.random.key(1))]
    loss = jax.jit(_loss, static_argnums=4)
    step = jax.jit(_step, static_argnums=3, donate_argnums=0)

    def train() -> None:
        state[0] = jax.block_until_ready(step(state[0], *data, p))

    return Candidate(
        lambda _: loss(fixed, *data, key, p).block_until_ready(),
        x,
        [],
        without_noise=lambda x: as_torch(lambda x: _loss(fixed, x, data[1], key, 0), x),
        train=train,
    )
