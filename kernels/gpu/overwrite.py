"""Puts new weights where the old ones are, so that graphs that hold their addresses stay valid."""

import dataclasses
from typing import Any

import torch


def overwrite(old: Any, new: Any) -> None:
    """Copies each tensor within `new` to its place in `old`. All else must be equal."""
    if old is new:
        return
    if isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.copy_(new)
    elif isinstance(old, list | tuple):
        for pair in zip(old, new, strict=True):
            overwrite(*pair)
    elif dataclasses.is_dataclass(old):
        for field in dataclasses.fields(old):
            overwrite(getattr(old, field.name), getattr(new, field.name))
    elif hasattr(old, "__dict__") and not isinstance(old, torch.Tensor):
        for name, own in vars(old).items():
            overwrite(own, getattr(new, name))
    elif isinstance(old, torch.Tensor) or old != new:
        raise ValueError(f"{new!r:.100} cannot take the place of {old!r:.100}")
