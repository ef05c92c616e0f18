"""A quantised module's tensors, in any maker's layout, as one `Quantised` view.

Shapes and types are checked at once, and values as they are read.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.quantised import E8M0, Codes, Format, Quantised
from lockstep.workers.loading.files import FLOATS, Entry
from lockstep.workers.loading.unpacking import awq_order, cut, low_first, signed
from lockstep.workers.model.spec import ModelError, Scheme

_SCALES: dict[str, Any] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
_NOT_FINITE = {"float32": 0xFF << 23, "float16": 31 << 10, "bfloat16": 0xFF << 7, "e4m3": 127}
"""The bits that are all set in an infinity or a NaN. For e8m0 it is all eight."""

_Codes = Callable[[range, range], NDArray[Any]]
_Rows = Callable[[range], NDArray[Any]]


def _count(size: int, each: int) -> int:
    return -(-size // each) if each else 1


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class _Module:
    """Its tensors by their last names. Each is taken once, and none may be left."""

    def __init__(self, entries: Mapping[str, Entry], expert: tuple[int, int] | None) -> None:
        self._left, self._known = dict(entries), next(iter(entries.items()))
        self._index: tuple[int, ...] = expert[:1] if expert else ()
        self._lead: tuple[int, ...] = expert[1:] if expert else ()

    def kind_of(self, name: str) -> str | None:
        return self._left[name].kind if name in self._left else None

    def take(self, name: str, kinds: Collection[str], *shapes: tuple[int, ...]) -> Entry:
        """Makers differ in the axes of length 1 that they keep, so those do not count."""
        if (entry := self._left.pop(name, None)) is None:
            last, other = self._known
            if not other.name.endswith(last):  # as in experts.down_proj_scales
                last, name = last.removeprefix("weight"), name.removeprefix("weight")
            raise ModelError(f"{other.name.removesuffix(last)}{name} is missing from {other.path}")
        if entry.kind not in kinds:
            raise entry.error(f"is {entry.kind}, and config.json calls for {' or '.join(kinds)}")
        for shape in shapes:
            if _squeezed(entry.values.shape) == _squeezed(whole := (*self._lead, *shape)):
                return entry._replace(values=entry.values.reshape(whole)[self._index])
        wanted = " or ".join(str([*self._lead, *shape]) for shape in shapes)
        raise entry.error(
            f"has shape {list(entry.values.shape)}, and config.json calls for {wanted}"
        )

    def finish(self) -> None:
        for entry in self._left.values():
            raise entry.uncalled_for()


def _in_range(entry: Entry, values: NDArray[Any], bits: int) -> NDArray[Any]:
    if bits == 4 and values.size and not -8 <= values.min() <= values.max() < 8:
        raise entry.error("has a value that does not fit 4 bits")
    return values


def _codes(module: _Module, scheme: Scheme, height: int, width: int) -> _Codes:
    layout, bits = scheme.layout, scheme.format.bits
    if layout == "plain":
        kind = "F8_E4M3" if scheme.format.values == "fp8" else "I8"
        plain = module.take("weight", [kind], (height, width))
        return lambda rows, columns: _in_range(plain, plain.values[cut(rows), cut(columns)], bits)
    if layout == "awq":
        words = module.take("qweight", ["I32"], (width, _count(height, 8))).values
        return lambda rows, columns: signed(awq_order(words[cut(columns)], rows), bits)
    if layout.startswith("gptq"):
        words = module.take("qweight", ["I32"], (width * bits // 32, height)).values.T
    elif layout == "compressed_words":
        words = module.take("weight_packed", ["I32"], (height, width * bits // 32)).values
        if module.kind_of("weight_shape"):
            stated = module.take("weight_shape", ["I64", "I32"], (2,))
            if (shape := stated.values.tolist()) != [height, width]:
                raise stated.error(f"is {shape}, and config.json calls for {[height, width]}")
    elif layout == "gpt_oss":
        blocks = module.take("weight_blocks", ["U8"], (height, _count(width, 32), 16))
        words = blocks.values.reshape(height, -1)
    else:
        name = "weight" if layout == "modelopt_fp4" else "weight_packed"
        words = module.take(name, ["U8"], (height, width // 2)).values
    if scheme.format.values == "fp4":
        return lambda rows, columns: low_first(words[cut(rows)], bits, columns)
    return lambda rows, columns: signed(low_first(words[cut(rows)], bits, columns), bits)


def _spread(values: NDArray[Any], height: int, block_rows: int | None) -> _Rows:
    """Each row's, of what several rows may share."""
    if len(values) == height:
        return lambda rows: values[cut(rows)]
    return lambda rows: values[
        np.arange(rows.start, rows.stop, rows.step) // (block_rows or height)
    ]


def _scale_shapes(scheme: Scheme, height: int, blocks: int) -> list[tuple[int, int]]:
    sharing = (0, 1) if scheme.block_rows is None else (scheme.block_rows,)
    return [(_count(height, rows), blocks) for rows in sharing]


def _scales(module: _Module, scheme: Scheme, height: int, blocks: int) -> tuple[_Rows, Any]:
    """With their type, as `Format` names it."""
    form, layout = scheme.format, scheme.layout
    if layout == "awq" or layout.startswith("gptq"):
        entry = module.take("scales", FLOATS, (blocks, height))
        entry = entry._replace(values=entry.values.T)
    else:
        name = "weight_scales" if layout == "gpt_oss" else "weight_scale"
        if form.values == "fp8" and module.kind_of("weight_scale_inv"):
            name = "weight_scale_inv"  # In spite of its name, it multiplies.
        kinds = {"e4m3": ["F8_E4M3"], "e8m0": ["U8", "F8_E8M0"]}.get(form.scales, [*FLOATS])
        kinds += ["F8_E8M0"] * (form.values == "fp8")
        entry = module.take(name, kinds, *_scale_shapes(scheme, height, blocks))
    stored, of_rows = _SCALES[entry.kind], _spread(entry.values, height, scheme.block_rows)
    mask = _NOT_FINITE.get(stored, 0xFF)

    def read(rows: range) -> NDArray[Any]:
        own = np.ascontiguousarray(of_rows(rows))
        if (own.view(f"u{own.itemsize}") & mask == mask).any():
            raise entry.error("has a value that is not finite")
        if form.values != "fp8":
            return own
        return E8M0[own] if stored == "e8m0" else bf16.as_float32(own)

    return read, "float32" if form.values == "fp8" else stored


def _stored_zeros(module: _Module, scheme: Scheme, height: int, blocks: int) -> tuple[Entry, _Rows]:
    bits, name = scheme.format.bits, "weight_zero_point"
    count = _count(height, 32 // bits)
    if scheme.layout == "awq":
        entry = module.take("qzeros", ["I32"], (blocks, count))
        return entry, lambda rows: signed(awq_order(entry.values, rows), bits)
    if scheme.layout.startswith("gptq"):
        entry = module.take("qzeros", ["I32"], (blocks, count))
        # The first version stores each less one. GPTQModel subtracts from whole words, so a zero
        # of 0 borrows from its neighbour.
        ones = 0xFFFFFFFF // ((1 << bits) - 1) * (scheme.layout == "gptq")
        return entry, lambda rows: signed(low_first(entry.values, bits, rows, ones), bits).T
    if scheme.layout == "compressed_words" and module.kind_of(name) == "I32":
        entry = module.take(name, ["I32"], (count, blocks))
        return entry, lambda rows: signed(low_first(entry.values.T, bits, rows), bits).T
    kind = "I8" if scheme.format.values.startswith("int") else "F8_E4M3"
    entry = module.take(name, [kind], *_scale_shapes(scheme, height, blocks))
    of_rows = _spread(entry.values, height, scheme.block_rows)
    return entry, lambda rows: _in_range(entry, of_rows(rows), bits)


def _zeros(module: _Module, scheme: Scheme, height: int, blocks: int) -> Callable[[range], Any]:
    """A symmetric format may store them too. They then take no memory, but must be as implied."""
    needed = scheme.format.zeros or scheme.layout.startswith("gptq")
    if not (needed or module.kind_of("weight_zero_point")):
        return lambda rows: None
    entry, read = _stored_zeros(module, scheme, height, blocks)

    def check(rows: range) -> None:
        if read(rows).any():
            raise entry.error(
                "has a zero off the middle of the range, and config.json calls the format symmetric"
            )

    return read if scheme.format.zeros else check


def _factor(module: _Module, scheme: Scheme) -> float:
    if scheme.format.scales != "e4m3":
        return 1.0
    divides = scheme.layout == "compressed_fp4"
    entry = module.take("weight_global_scale" if divides else "weight_scale_2", FLOATS, (1,))
    [value] = bf16.as_float32(entry.values)
    if not 2.0**-100 < value < 2.0**100:
        raise entry.error(f"is {value}, and must be between 2^-100 and 2^100")
    return float(np.float32(1) / value if divides else value)


def _usual_order(form: Format, columns: range) -> NDArray[np.int32]:
    return np.arange(columns.start, columns.stop, dtype=np.int32) // (form.block or columns.stop)


def _order(module: _Module, scheme: Scheme, width: int, blocks: int) -> NDArray[np.int32] | None:
    """`None` if each input lies in the block that it would anyway."""
    form, name = scheme.format, "g_idx" if scheme.layout.startswith("gptq") else "weight_g_idx"
    if not form.values.startswith("int") or not (form.ordered or module.kind_of(name)):
        return None
    entry = module.take(name, ["I32", "I64"], (width,))
    order, unset = entry.values, name == "weight_g_idx" and (entry.values == -1).all()
    if unset or np.array_equal(order, _usual_order(form, range(width))):
        return None
    if not 0 <= order.min() <= order.max() < blocks:
        raise entry.error(f"names a group outside 0 to {blocks - 1}")
    return order.astype(np.int32, copy=False)


def packed_matrix(
    entries: Mapping[str, Entry],
    scheme: Scheme,
    shape: tuple[int, ...],
    expert: tuple[int, int] | None = None,
) -> Quantised:
    """If the tensors hold all of a layer's experts, `expert` is which one, and of how many."""
    module, (height, width) = _Module(entries, expert), shape
    blocks = _count(width, scheme.format.block)
    codes = _codes(module, scheme, height, width)
    scales, scale_type = _scales(module, scheme, height, blocks)
    zeros, factor = _zeros(module, scheme, height, blocks), _factor(module, scheme)
    order = _order(module, scheme, width, blocks)
    module.finish()

    def unpack(rows: range, columns: range) -> Codes:
        own_order = None if order is None else order[cut(columns)]
        return Codes(codes(rows, columns), scales(rows), zeros(rows), factor, own_order)

    form = structs.replace(scheme.format, scales=scale_type, ordered=order is not None)
    return Quantised(form, range(height), range(width), unpack)


def as_ordered(matrix: Quantised) -> Quantised:
    """The same weights, to be stacked with some that are in act-order."""

    def unpack(rows: range, columns: range) -> Codes:
        return replace(matrix.unpack(rows, columns), order=_usual_order(matrix.format, columns))

    return replace(matrix, format=structs.replace(matrix.format, ordered=True), unpack=unpack)
