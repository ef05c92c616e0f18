"""What the kernels share. Only operations that IEEE 754 defines to the bit round here."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Decorator: TypeAlias = Callable[[Callable[..., Any]], Any]

inline: Decorator = triton.jit

INFINITY = tl.constexpr(float("inf"))


def kernel(varying: str = "") -> Decorator:
    """`varying` names the arguments whose value or alignment must not cause a new compilation."""
    decorator: Decorator = triton.jit(do_not_specialize=varying.split())
    return decorator


def launch(function: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    # With fusion, whether a multiply and an add round once or twice would be the compiler's choice.
    function[grid](*arguments, enable_fp_fusion=False, **options)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@inline
def exp(x: tl.tensor) -> tl.tensor:
    """The CPU's polynomial, bit for bit."""
    # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    shifted = tl.fma(x, 1.4426950216293335, 12582912.0)
    n = shifted - 12582912.0
    r = tl.fma(n, -0.693145751953125, x)
    r = tl.fma(n, -1.428606765330187e-06, r)
    p = tl.fma(r, 1 / 720, 1 / 120)
    p = tl.fma(p, r, 1 / 24)
    p = tl.fma(p, r, 1 / 6)
    p = tl.fma(p, r, 0.5)
    p = tl.fma(p, r, 1.0)
    p = tl.fma(p, r, 1.0)
    y = p * ((shifted.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -86.0, 0.0, tl.where(x > 88.0, INFINITY, y))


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
def row_sums(x: tl.tensor) -> tl.tensor:
    """`[rows, 2^n]` to `[rows, 1]`, by adding neighbours until one is left.

    A longer `tl.sum` takes its order from the layout, which follows the pointers' alignment. A sum
    of two has no order.
    """
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@inline
def inverse_rms(squares: tl.tensor, width: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(row_sums(squares), width * 1.0) + eps))
