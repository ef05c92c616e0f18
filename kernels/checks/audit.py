"""A GPU backend that holds every kernel call to its formula, in float64 on the same inputs.

Run a real forward pass through it, and the binaries that are checked are the ones that serve. Each
value has its own allowance: what rounding can explain there, the tensor cores' truncation included.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.matmul import GpuMatrix
from lockstep.kernels.interface import Activation, Array, AttentionShape, Layout, Stream

_Method = TypeVar("_Method", bound=Callable[..., Any])

_BF16 = 2.0**-8 + 2.0**-12  # one rounding to bf16, after a few in float32
_FLOAT32 = 2.0**-19  # a few roundings, or an exp
_FLUSHED = 2.0**-50
_PIECE = 8 << 20  # float64 values worked on at a time


def _wide(values: Tensor) -> Tensor:
    """What could overflow float32 later becomes NaN, and what follows from it is not judged."""
    wide = values.double()
    return wide.where(wide.abs() < 2.0**40, math.nan)


def dot_allowance(terms: int, length: Any, result: Any) -> Any:
    """Each term can cost a last bit of the running sum. `length` is the products' Euclidean one."""
    return (terms + 4) * 2.0**-24 * (4 * length + abs(result))


def _product(x: Tensor, matrix: GpuMatrix) -> tuple[Tensor, Tensor]:
    """The result with its bias, and its allowance."""
    x, results, lengths = _wide(x), [], []
    for piece in map(_wide, matrix.weights.split(max(1, _PIECE // x.shape[1]))):
        results.append(x @ piece.T)
        lengths.append((x.square() @ piece.square().T).sqrt())
    result = torch.cat(results, 1)
    allowance = dot_allowance(x.shape[1], torch.cat(lengths, 1), result)
    if matrix.bias is not None:
        result += _wide(matrix.bias)
    return result, allowance + 2.0**-23 * result.abs()


def _capped(values: Tensor, allowance: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    return (cap * (values / cap).tanh(), allowance + cap * _FLOAT32) if cap else (values, allowance)


def _norm_factor(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _wide(weight) / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32).long()


def _kind(argument: object) -> object:
    match argument:
        case Tensor(shape=shape) | GpuMatrix(weights=Tensor(shape=shape)):
            return shape
        case AttentionShape(window=window):
            return window
    return type(argument)


def _audit(method: _Method) -> _Method:
    @functools.wraps(method)
    def unless_repeated(self: "AuditedBackend", *arguments: object) -> object:
        kind = method.__name__, *map(_kind, arguments)
        if kind in self.audited and not self.every_call:
            return getattr(GpuBackend, method.__name__)(self, *arguments)
        self.audited.add(kind)
        return method(self, *arguments)

    return cast(_Method, unless_repeated)


class AuditedBackend(GpuBackend):
    def __init__(self, backend: GpuBackend, every_call: bool = True) -> None:
        """Without `every_call`, only the first call of each shape is audited."""
        vars(self).update(vars(backend))
        self.every_call = every_call
        self.audited: set[tuple[object, ...]] = set()
        self._worst: dict[str, Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._unjudged = torch.zeros((), dtype=torch.int64, device=self.gpu.where)

    def findings(self) -> list[Finding]:
        findings = []
        for name, worst in self._worst.items():
            [share] = self.download(worst.float().view(1)).tolist()
            detail = f"the largest error is {share:.2g} of its allowance"
            if share == math.inf:
                detail = "a value is not finite, or differs where it must be exact"
            findings.append(Finding(name, share <= 1, f"{detail}, in {self._calls[name]} calls"))
        return findings

    def unjudged(self) -> int:
        """How many values had no finite reference, as those of a row that has overflowed."""
        return int(self.download(self._unjudged.view(1))[0])

    def _judge(self, name: str, *triples: tuple[Tensor, Tensor, Tensor | float]) -> None:
        """Each triple is what the kernel gave, what is wanted, and the allowance."""
        self._calls[name] += 1
        for got, wanted, allowance in triples:
            error = (got.double() - wanted).abs()
            shares = (error / allowance).where(error != 0, 0).nan_to_num(math.inf, math.inf)
            judged = (wanted.double() + allowance).isfinite()
            self._unjudged += (~judged).sum()
            if shares.numel():
                worst = shares.where(judged, 0).max()
                self._worst[name] = self._worst.get(name, worst).maximum(worst)

    def _judge_bf16(self, name: str, *triples: tuple[Tensor, Tensor, Tensor | float]) -> None:
        self._judge(name, *((g, w, a + _BF16 * w.abs() + _FLUSHED) for g, w, a in triples))

    @_audit
    def embed(self, table: GpuMatrix, rows: Array, scale: float) -> Stream:
        stream, last = super().embed(table, rows, scale), len(table.weights) - 1
        held = ((rows >= 0) & (rows <= last))[:, None]
        wanted = (table.weights[rows.clamp(0, last)].float() * scale).where(held, 0)
        zeros = torch.zeros_like(rows)
        exact = (stream.residual, wanted), (stream.flags, zeros), (stream.checksums, zeros)
        self._judge("embedding", *((got, wanted, 0) for got, wanted in exact))
        return stream

    @_audit
    def matmul(self, x: Array, matrix: GpuMatrix, softcap: float = 0.0) -> Array:
        out = super().matmul(x, matrix, softcap)
        self._judge("matmul", (out, *_capped(*_product(x, matrix), softcap)))
        return out

    @_audit
    def gated_matmul(self, x: Array, matrix: GpuMatrix, activation: Activation) -> Array:
        out = super().gated_matmul(x, matrix, activation)
        (gate, up), (of_gate, of_up) = (both.chunk(2, 1) for both in _product(x, matrix))
        z = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
        activated, of_activated = gate * z.sigmoid(), 1.2 * of_gate  # No slope is steeper.
        allowance = of_activated * up.abs() + (activated.abs() + of_activated) * of_up
        self._judge_bf16("gated matmul", (out, activated * up, allowance))
        return out

    @_audit
    def exact_matmul(self, x: Array, matrix: GpuMatrix, borders: Array, stream: Stream) -> Array:
        sums = super().exact_matmul(x, matrix, borders, stream)
        wanted, allowance = _product(x, matrix)
        # A row in which a slice might reach 2^27 may be flagged.
        reach = _wide(x).norm(dim=1, keepdim=True) * _longest_row(matrix.weights)
        unsure = torch.zeros_like(reach).where(reach < 2.0**27, math.nan)
        got, tail = sums[:, : matrix.outputs], sums[:, matrix.outputs :]
        flags = torch.zeros_like(tail)
        flags[:, 0] = stream.flags != 0
        allowance += len(borders) * 2.0**-25 + unsure
        self._judge(
            "exact matmul", (got.double() * 2.0**-24, wanted, allowance), (tail, flags, unsure)
        )
        return sums

    @_audit
    def add_norm(
        self,
        stream: Stream,
        weight: Array,
        eps: float,
        sums: Array | None = None,
        bias: Array | None = None,
        post_norm: Array | None = None,
    ) -> Array:
        before, flags = stream.residual.clone(), stream.flags != 0
        checksums = stream.checksums.long()
        out = super().add_norm(stream, weight, eps, sums, bias, post_norm)
        after, wanted = stream.residual, _wide(before)
        size = wanted.abs()
        if sums is not None:
            width = before.shape[1]
            added = sums[:, :width].double() * 2.0**-24
            shift = torch.zeros_like(added) if bias is None else _wide(bias)
            factor = 1.0 if post_norm is None else _norm_factor(added + shift, post_norm, eps)
            wanted = wanted + (added + shift) * factor
            size = size + (added.abs() + shift.abs()) * abs(factor)
            flags |= sums[:, width] != 0
            bits = (_bits(before) + 2 * _bits(after)).where(after.isfinite(), 0)
            checksums = checksums * 31 + bits.sum(1)
        self._judge(
            "residual",
            (after, wanted, _FLOAT32 * size),
            (stream.flags != 0, flags.double(), 0),
            (stream.checksums.long() % 2**32, checksums % 2**32, 0),
        )
        self._judge_bf16("norm", (out, _wide(after) * _norm_factor(_wide(after), weight, eps), 0))
        return out

    @_audit
    def rotate_and_cache(
        self,
        qkv: Array,
        angles: Array,
        cache: Array,
        layout: Layout,
        stream: Stream,
        shape: AttentionShape,
        query_norm: Array | None,
        key_norm: Array | None,
        eps: float,
    ) -> Array:
        untouched = cache.clone()
        out = super().rotate_and_cache(
            qkv, angles, cache, layout, stream, shape, query_norm, key_norm, eps
        )
        cos, sin = angles.double()[:, None].chunk(2, -1)

        def rotated(x: Tensor, norm: Tensor | None) -> tuple[Tensor, Tensor]:
            a, b = (x if norm is None else x * _norm_factor(x, norm, eps)).chunk(2, -1)
            turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            return turned, _FLOAT32 * ((a.abs() + b.abs()) * (cos.abs() + sin.abs())).tile(2)

        counts = [len(shape.head_map), cache.shape[1], cache.shape[1]]
        q, k, v = _wide(qkv).view(len(qkv), -1, shape.head_dim).split(counts, 1)
        live = self.upload(np.flatnonzero(self.download(layout.slots) >= 0))
        slots = layout.slots[live].long()
        place = slots // self.block_size, slice(None), slice(None), slots % self.block_size
        written = cache[place]  # [rows, heads, 2, head_dim]
        keys, of_keys = rotated(k, key_norm)
        self._judge_bf16(
            "rotary",
            (out.view(q.shape), *rotated(q, query_norm)),
            (written[:, :, 0], keys[live], of_keys[live]),
            (written[:, :, 1], v[live], 0),
        )
        untouched[place] = written
        strays = (untouched.view(torch.int16) != cache.view(torch.int16)).sum()
        self._judge("the rest of the cache", (strays, torch.zeros_like(strays), 0))
        return out

    @_audit
    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        out = super().attention(queries, cache, layout, shape)
        heads, size, triples = len(shape.head_map), shape.head_dim, []
        positions = self.download(layout.positions)
        for nth, (begin, end) in enumerate(pairwise(self.download(layout.starts).tolist())):
            if begin == end:
                continue
            at = torch.arange(int(positions[end - 1]) + 1, device=self.gpu.where)
            held = cache[layout.tables[nth, at // self.block_size], :, :, at % self.block_size]
            keys, values = _wide(held[:, shape.head_map]).permute(2, 1, 0, 3)
            step = max(1, _PIECE // (heads * len(at)))
            for rows in (slice(first, min(first + step, end)) for first in range(begin, end, step)):
                q, got = (v[rows].view(-1, heads, size).transpose(0, 1) for v in (queries, out))
                behind = layout.positions[rows, None] - at
                triples.append((got, *_attend(_wide(q), keys, values, behind, shape)))
        self._judge_bf16("attention", *triples)
        return out

    @_audit
    def digests(self, rows: Array) -> NDArray[np.uint64]:
        got = super().digests(rows)
        z = self.download(rows).view(np.uint32).astype(np.uint64)
        z |= np.arange(1, z.shape[1] + 1, dtype=np.uint64) << 32
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
        z = (z ^ z >> 27) * 0x94D049BB133111EB
        wrong = self.upload(((z ^ z >> 31).sum(1) != got).astype(np.int32))
        self._judge("digest", (wrong, torch.zeros_like(wrong), 0))
        return got


def _longest_row(weights: Tensor) -> Tensor:
    pieces = weights.split(max(1, _PIECE // weights.shape[1]))
    return torch.cat([_wide(piece).norm(dim=1) for piece in pieces]).max()


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, behind: Tensor, shape: AttentionShape
) -> tuple[Tensor, Tensor]:
    """Arrays are `[heads, positions, head_dim]`. `behind` is how far a query is past a key."""
    hidden = (behind < 0) | (behind >= (shape.window or 1 << 30))
    products = q @ keys.mT
    of_products = dot_allowance(shape.head_dim, (q.square() @ keys.square().mT).sqrt(), products)
    scores, of_scores = _capped(products * shape.scale, of_products * shape.scale, shape.softcap)
    shares = scores.masked_fill(hidden, -math.inf).softmax(-1)
    wanted = shares @ values
    # A share is off by its score's error and by a rounding to bf16, above and below the line.
    off = shares * (of_scores.expm1() + _BF16)
    return wanted, off @ values.abs() + off.sum(-1, keepdim=True) * wanted.abs()
