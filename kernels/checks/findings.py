"""The result of checking a device."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


def same_bits(name: str, *pairs: tuple[NDArray[Any], NDArray[Any]]) -> Finding:
    different = compared = 0
    for got, wanted in pairs:
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            shapes = [f"{values.dtype}{list(values.shape)}" for values in (got, wanted)]
            return Finding(name, False, " in place of ".join(shapes))
        words = f"u{got.itemsize}"
        different += int(np.count_nonzero(got.view(words) != wanted.view(words)))
        compared += got.size
    if different or not compared:
        return Finding(name, False, f"{different} of {compared} values have other bits")
    return Finding(name, True, f"{compared} values have the same bits")


def one_nan(values: NDArray[Any]) -> NDArray[Any]:
    """Devices differ in a NaN's sign and payload, which reach no answer. uint16 is bf16."""
    if values.dtype == np.uint16:
        return np.where(values & 0x7FFF > 0x7F80, np.uint16(0x7FC0), values)
    if values.dtype == np.float32:
        return np.where(np.isnan(values), np.float32(np.nan), values)
    return values


def failures(findings: list[Finding]) -> str:
    return "; ".join(str(finding) for finding in findings if not finding.passed)


def digest_of(*arrays: NDArray[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]
