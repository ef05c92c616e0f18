"""Makes Triton's interpreter compute what a GPU would, and in less time.

It replaces private parts of Triton, and has been run with 3.6, 3.7 and 3.9.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from lockstep.kernels.bf16 import widen
from lockstep.kernels.gpu.simulated.tensor_core import ADDERS, AnyAdder
from lockstep.kernels.reference.numbers import fma

_adders: list[AnyAdder] = []  # The last is the tensor cores'.


@contextmanager
def adding_with(adder: AnyAdder) -> Iterator[None]:
    """In here, the tensor cores of every thread are `adder`."""
    _adders.append(adder)
    try:
        yield
    finally:
        _adders.pop()


def _dot(a: Any, b: Any, start: Any) -> Any:
    if a.dtype == np.float32:  # The kernels ask for IEEE's arithmetic then.
        return ADDERS["shuffled"].dot(a, b, start)
    return _adders[-1].dot(widen(a), widen(b), start)


def mend(adder: AnyAdder) -> None:
    """Supply what the interpreter gets wrong or lacks."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    _adders[:] = [adder]
    builder.create_dot = lambda _, a, b, c, *__: handle(_dot(a.data, b.data, c.data), tl.float32)
    # Before 3.9 it rounds twice.
    builder.create_fma = lambda _, a, b, c: handle(fma(a.data, b.data, c.data), tl.float32)
    # It would give a broadcast comparison the type of what was compared.
    builder.create_splat = lambda _, to, x: handle(
        np.full(to.shape, x.data.flat[0]), x.dtype.scalar
    )

    cast = builder.cast_impl

    def rounding_cast(self: Any, source: Any, to: Any) -> Any:
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return handle(widen(source.data), tl.float32)
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, to)
        bits = source.data.view(np.uint32)
        nearest = np.where(np.isnan(source.data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return handle(nearest.astype(np.uint16), tl.bfloat16)

    builder.cast_impl = rounding_cast
    libdevice.float2ll_rn = lambda x: tl.tensor(
        handle(np.rint(x.handle.data).astype(np.int64), tl.int64), tl.block_type(tl.int64, x.shape)
    )

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        """3.6 calls `int` on an array, which recent numpy refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


def _remembered(match: Callable[..., Any]) -> Callable[..., Any]:
    """`match` gives two operands one type and shape. Ask it once for each pair of types."""
    plans: dict[Any, Any] = {}

    def key(x: Any) -> Any:
        return x.type.name if isinstance(x, tl.tensor) else (type(x), x)

    def plan(semantic: Any, given: Any, made: Any) -> Callable[[Any], Any]:
        to, shape = made.type, made.handle.data.shape
        is_cast = isinstance(given, tl.tensor) and given.dtype != to.scalar

        def convert(x: Any) -> Any:
            own = (semantic.cast(x, to.scalar) if is_cast else x).handle
            return tl.tensor(type(own)(np.broadcast_to(own.data, shape), own.dtype.scalar), to)

        if not isinstance(given, tl.tensor):
            constant = made.handle.data.flat[:1]
            made.handle.data = np.broadcast_to(constant, shape)
            return lambda _: made
        return (lambda x: x) if given.type.name == to.name else convert

    def matched(semantic: Any, a: Any, b: Any, *flags: bool, **named: bool) -> Any:
        asked = key(a), key(b), flags, *named.items()
        if known := plans.get(asked):
            return known[0](a), known[1](b)
        left, right = match(semantic, a, b, *flags, **named)
        plans[asked] = plan(semantic, a, left), plan(semantic, b, right)
        return left, right

    return matched


def hurry() -> None:
    """Most of its time goes on patching the language for each call, and on working out types."""
    semantic = type(interpreter.interpreter_semantic)
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        setattr(semantic, name, _remembered(getattr(semantic, name)))
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda of: (
        np.dtype("u8") if of.scalar.is_ptr() else numpy_type(of.scalar)
    )
    types: dict[Any, Any] = {}
    tensors: dict[Any, Any] = {}
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__

    def known_type(self: Any, element: Any, shape: Any) -> None:
        key = element.name, *map(int, shape)
        if key not in types:
            make_type(self, element, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def known_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = known_type, known_tensor
    scopes: dict[str, Any] = {}
    patch = interpreter._patch_lang

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # Tensors are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
