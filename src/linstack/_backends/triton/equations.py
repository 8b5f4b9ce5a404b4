"""The activations and the dropout of a chain, on blocks of float32. `_op` defines them."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def _exp_less_one(x: tensor) -> tensor:
    """For x <= 0. Near zero it is a series, because the subtraction would cancel."""
    series = 1 + x / 8
    for term in tl.static_range(7, 1, -1):
        series = 1 + x * (1 / term) * series
    return tl.where(x > -0.35, x * series, tl.exp(x) - 1)


@triton.jit
def _sigmoid(x: tensor) -> tuple[tensor, tensor]:
    small = tl.exp(-tl.abs(x))
    upper = 1 / (1 + small)
    return tl.where(x < 0, small * upper, upper), small * upper * upper


@triton.jit
def activation(x: tensor, number: tensor, KIND: tl.constexpr) -> tuple[tensor, tensor]:
    """The value and the slope. The compiler drops whichever is not used."""
    if KIND == "relu":
        value, slope = tl.where(x < 0, 0, x), tl.where(x <= 0, 0.0, 1.0)
    elif KIND == "leaky relu":
        slope = tl.where(x > 0, 1, number)
        value = x * slope
    elif KIND == "elu":
        value = tl.where(x > 0, x, _exp_less_one(-tl.abs(x)) * number)
        slope = tl.where(x > 0, 1, tl.exp(-tl.abs(x)) * number)
    elif KIND == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif KIND == "tanh gelu":  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        gate, gate_slope = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * gate
        slope = gate + x * gate_slope * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif KIND == "silu":
        gate, gate_slope = _sigmoid(x)
        value, slope = x * gate, gate + x * gate_slope
    elif KIND == "mish":
        # With exp(x) = a / b and the larger of the two 1, tanh(softplus(x)) is n / (n + 2 b^2).
        small = tl.exp(-tl.abs(x))
        a, b = tl.where(x < 0, small, 1), tl.where(x < 0, 1, small)
        n = a * (a + 2 * b)
        inverse = 1 / (n + 2 * b * b)
        root = 2 * b * inverse
        value, slope = x * (n * inverse), n * inverse + x * (root * root * a * (a + b))
    else:
        tl.static_assert(KIND == "tanh")
        less_one = _exp_less_one(-2 * tl.abs(x))
        inverse = 1 / (2 + less_one)
        value = tl.where(x < 0, less_one, -less_one) * inverse
        slope = 4 * tl.exp(-2 * tl.abs(x)) * inverse * inverse
    return value, slope


@triton.jit
def _mixed(bits: tensor) -> tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def is_kept(seed: tensor, row_numbers: tensor, columns: tensor, threshold: tensor) -> tensor:
    """The bits of `masks.kept_by_seed`."""
    golden = tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    key = _mixed(tl.load(seed).to(tl.uint64))
    row_key = _mixed(key + row_numbers.to(tl.uint64) * golden)[:, None]
    bits = row_key.to(tl.uint32) + columns.to(tl.uint32)[None, :] * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15) ^ (row_key >> 32).to(tl.uint32)) * 0x735A2D97
    return (bits >> 1).to(tl.int32) >= threshold
