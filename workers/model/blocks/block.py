"""What every kind of block provides. A layer is a mixer block and then feed-forward blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Array, Backend, Joining, Layout, Linear, Stored, Stream
from lockstep.kernels.quantise import FORMATS, quantised
from lockstep.kernels.quantised import Format, Quantised
from lockstep.kernels.rotary import Rope
from lockstep.workers.collectives import empty_beside
from lockstep.workers.model.cache.cells import Cells
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import LayerSpec, ModelSpec, Scheme

MOST_SLICES = 16
_SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e4m3": 1, "e8m0": 1}
_AT_LOAD = {form: name for name, form in FORMATS.items()}


@cache
def _row_bytes(form: Format, borders: tuple[int, ...]) -> int:
    blocks = len(form.block_borders(borders)) - 1
    codes = (borders[-1] - borders[0]) * form.bits // 8
    return codes + blocks * (_SCALE_BYTES[form.scales] + form.zeros)


@dataclass(frozen=True)
class Part:
    """A checkpoint's tensor, and what a rank reads of it."""

    shape: tuple[int, ...]
    index: tuple[slice, ...] = ()
    borders: tuple[
        int, ...
    ] = ()  # of its slices of inputs, if it is a matrix that may be quantised

    @property
    def elements(self) -> int:
        held = [len(range(size)[cut]) for size, cut in zip(self.shape, self.index, strict=False)]
        return math.prod([*held, *self.shape[len(held) :]])

    def bytes_in(self, scheme: Scheme | None) -> int:
        if scheme is None or not self.borders:
            return 2 * self.elements
        return len(range(self.shape[0])[self.index[0]]) * _row_bytes(scheme.format, self.borders)


def elements_of(parts: Mapping[str, Part]) -> int:
    return sum(part.elements for part in parts.values())


def bytes_of(parts: Mapping[str, Part], spec: ModelSpec, prefix: str = "") -> int:
    return sum(part.bytes_in(spec.scheme_of(prefix + name)) for name, part in parts.items())


def column_slices(width: int, unit: int) -> list[int]:
    """The borders of slices that are whole multiples of `unit` columns, but for the last."""
    units = -(-width // unit)
    count = min(MOST_SLICES, units)
    return [min(i * units // count * unit, width) for i in range(count + 1)]


def dealt(borders: list[int], rank: int, ranks: int) -> list[int]:
    """The borders of a rank's slices. If it gets none, there is only one."""
    count = len(borders) - 1
    return borders[rank * count // ranks : (rank + 1) * count // ranks + 1]


def column_parallel(module: str, shape: tuple[int, int], own: slice, bias: bool) -> dict[str, Part]:
    """A linear module of which a rank holds some outputs."""
    parts = {f"{module}.weight": Part(shape, (own,), (0, shape[1]))}
    return parts | {f"{module}.bias": Part(shape[:1], (own,))} if bias else parts


def row_parallel(
    module: str, shape: tuple[int, int], borders: Sequence[int], bias: bool
) -> dict[str, Part]:
    """A linear module of which a rank holds some inputs. Every rank holds the whole bias."""
    own = slice(None), slice(borders[0], borders[-1])
    parts = {f"{module}.weight": Part(shape, own, tuple(borders))}
    return parts | {f"{module}.bias": Part(shape[:1])} if bias else parts


def norms(width: int, *modules: str | None) -> dict[str, Part]:
    return {f"{module}.weight": Part((width,)) for module in modules if module}


@dataclass(frozen=True)
class Reader:
    """Reads one rank's part of the modules whose names start with `prefix`."""

    tensors: Mapping[str, Linear]
    parts: Mapping[str, Part]
    backend: Backend
    spec: ModelSpec
    prefix: str = ""

    def whole(self, name: str) -> Stored:
        tensor = self.tensors[self.prefix + name]
        assert not isinstance(tensor, Quantised)
        return tensor

    def whole_weight(self, module: str) -> Linear:
        name = f"{module}.weight"
        if self.spec.quantization and (scheme := self.spec.scheme_of(self.prefix + name)):
            return quantised(self.whole(name), _AT_LOAD[scheme.format])
        return self.tensors[self.prefix + name]

    def whole_norm(self, module: str) -> NDArray[np.float32]:
        return bf16.rounded(self.whole(f"{module}.weight")) + np.float32(self.spec.norm_offset)

    def rounded(self, name: str) -> NDArray[np.float32]:
        """This rank's part of a tensor that is no matrix."""
        return bf16.rounded(self._own(name))

    def _own(self, name: str) -> Stored:
        return self.whole(name)[self.parts[self.prefix + name].index]

    def weight(self, module: str) -> Linear:
        return self.whole_weight(module)[self.parts[f"{self.prefix}{module}.weight"].index]

    def bias(self, *modules: str) -> NDArray[np.float32] | None:
        """The modules' biases, end to end, on the host."""
        if f"{self.prefix}{modules[0]}.bias" not in self.parts:
            return None
        return np.concatenate([self.rounded(f"{module}.bias") for module in modules])

    def bias_on_device(self, module: str) -> Array | None:
        return None if (bias := self.bias(module)) is None else self.backend.upload(bias)

    def norm(self, module: str | None) -> Array | None:
        return None if module is None else self.backend.upload(self.whole_norm(module))

    def integers(self, values: Sequence[int]) -> Array:
        return self.backend.upload(np.array(values, np.int32))


@dataclass(slots=True)
class Rows:
    """What every block of a step is given."""

    backend: Backend
    stream: Stream
    layout: Layout  # in the block's own cache, if it has one
    angles: dict[tuple[Rope, int], Array]  # for each size of head
    # For a model whose layers have embeddings of their own:
    tokens: Array | None = None
    embedded: Array | None = None  # the residual that the first layer started from
    _side: Array | None = None

    @property
    def side(self) -> Array:
        """Where a block's result waits for that of the block beside it."""
        if self._side is None:
            self._side = empty_beside(self.stream.residual, *self.stream.residual.shape)
        return self._side


class Block(ABC):
    """One rank's part of a block, on its device.

    The decoder normalises the stream with `norm` and calls `forward`. It then adds up all ranks'
    sums, and adds `post_norm(sums + bias)` to the stream.
    """

    norm: Array | None
    bias: Array | None = None
    post_norm: Array | None = None
    scale: Array | None = None  # of the whole residual afterwards
    cache_of: int | None = None  # the layer whose cache it uses

    @abstractmethod
    def forward(self, rows: Rows, x: Array, cache: Any) -> Array:
        """This rank's exact sums. Only kernels may touch an array, since this may be recorded."""

    def joining(self, rows: Rows) -> Joining | None:
        return None if self.scale is None else Joining(scale=self.scale)


class BlockShard(ABC):
    """A kind of block, and which part of it one rank holds.

    Its last matmul is cut into slices that the model's shape alone fixes. A rank holds whole
    slices, so their sum is the same however they are dealt out.
    """

    name: str  # This and the next are for messages.
    pieces = "slices"

    def __init__(self, spec: ModelSpec, rank: int, ranks: int) -> None:
        """`spec` has the sizes of the block's layer."""
        self.spec = spec
        self.own = dealt(self.slices(spec), rank, ranks)
        """The borders of this rank's slices."""

    @cached_property
    def elements(self) -> int:
        return elements_of(self.parts())

    @cached_property
    def active_elements(self) -> int:
        """The most of them that one token is multiplied by."""
        return self.elements

    def weight_bytes(self, prefix: str) -> int:
        """In the layer whose tensors' names start so."""
        if not self.spec.is_quantised:
            return 2 * self.elements
        return bytes_of(self.parts(), self.spec, prefix)

    def cells(self, layer: LayerSpec) -> Cells | None:
        """What it keeps of a request between steps."""
        return None

    @staticmethod
    @abstractmethod
    def read(fields: Fields) -> dict[str, Any]:
        """The fields of `ModelSpec` that describe this kind of block."""

    @staticmethod
    @abstractmethod
    def slices(spec: ModelSpec) -> list[int]:
        """Where each slice starts, and the end."""

    @abstractmethod
    def parts(self) -> dict[str, Part]:
        """Its tensors, by their names within a layer."""

    @abstractmethod
    def load(self, reader: Reader, layer: int) -> Block: ...
