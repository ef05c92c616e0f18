"""What the kernels share. Only operations that IEEE 754 defines to the bit round here."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Decorator: TypeAlias = Callable[[Callable[..., Any]], Any]

inline: Decorator = triton.jit

INFINITY = tl.constexpr(float("inf"))
_TO_INTEGER = tl.constexpr(1.5 * 2**23)  # Adding it rounds to an integer, left in the low bits.


def kernel(varying: str = "") -> Decorator:
    """`varying` names the arguments whose value or alignment must not cause a new compilation."""
    decorator: Decorator = triton.jit(do_not_specialize=varying.split())
    return decorator


def launch(function: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    # By default the compiler may fuse a multiply and an add, and libdevice flushes subnormals.
    function[grid](*arguments, enable_fp_fusion=False, enable_reflect_ftz=False, **options)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@inline
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@inline
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@inline
def exp(x: tl.tensor) -> tl.tensor:
    shifted = tl.fma(x, 1.4426950216293335, _TO_INTEGER)
    n = shifted - _TO_INTEGER
    r = tl.fma(n, -0.693145751953125, x)
    r = tl.fma(n, -1.428606765330187e-06, r)
    p = tl.fma(r, 1 / 720, 1 / 120)
    p = tl.fma(p, r, 1 / 24)
    p = tl.fma(p, r, 1 / 6)
    p = tl.fma(p, r, 0.5)
    p = tl.fma(p, r, 1.0)
    p = tl.fma(p, r, 1.0)
    y = p * float_of((bits_of(shifted) + 127) << 23)
    return tl.where(x < -86.0, 0.0, tl.where(x > 88.0, INFINITY, y))


@inline
def exp2(x: tl.tensor) -> tl.tensor:
    """For `x <= 0`."""
    shifted = x + _TO_INTEGER
    r = x - (shifted - _TO_INTEGER)
    p = tl.fma(r, 0.05500895157456398, 0.2422110140323639)
    p = tl.fma(p, r, 0.6932829022407532)
    p = tl.fma(p, r, 1.0)
    return tl.where(x < -40.0, 0.0, float_of(bits_of(p) + (bits_of(shifted) << 23)))


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + exp(-x))


@inline
def gelu_argument(x: tl.tensor) -> tl.tensor:
    """The tanh form of GELU is `x` times the sigmoid of this."""
    return x * tl.fma(x * x, 0.0713548163, 1.5957691216)


@inline
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        x = sigmoid(x)
    elif KIND == "silu":
        x = tl.div_rn(x, 1.0 + exp(-x))
    else:
        x = tl.div_rn(x, 1.0 + exp(-gelu_argument(x)))
    return x


@inline
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    y = tl.div_rn(x, cap)
    return cap * (1.0 - tl.div_rn(2.0, exp(y + y) + 1.0))


@inline
def to_bf16(x: tl.tensor) -> tl.tensor:
    """To nearest even, with +0 below 2^-50."""
    return tl.where(tl.abs(x) < 2.0**-50, 0.0, x).to(tl.bfloat16)


@inline
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INFINITY


@inline
def tree(x: tl.tensor) -> tl.tensor:
    """`[rows, 2^n]` to `[rows, 1]`, by adding the upper half to the lower until one is left.

    A longer `tl.sum` takes its order from the layout, which follows the pointers' alignment. A sum
    of two has no order.
    """
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return x


@inline
def inverse_rms(x: tl.tensor, width: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tree(x * x), width * 1.0) + eps))


@inline
def own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
