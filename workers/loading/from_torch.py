"""A trainer's tensors, as the entries of a checkpoint."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.kernels import bf16
from lockstep.workers.loading.files import UNUSED, Entry
from lockstep.workers.model.blocks import UNROUNDED
from lockstep.workers.model.spec import ModelError

_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_OF_PEFT = re.compile(r"^base_model\.|\.(?:lora_\w+|base_layer|modules_to_save|ia3_l)\.")
_KINDS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_LEAST = 2.0**-50  # The kernels round anything smaller to zero, and torch may round it up to this.


def _check(name: str, tensor: torch.Tensor) -> None:
    if _OF_PEFT.search(name):
        raise ModelError(f"{name} is of a PEFT adapter; merge the adapter into its model first")
    if "_fsdp_wrapped_module" in name or "_flat_param" in name or hasattr(tensor, "full_tensor"):
        raise ModelError(f"{name} is sharded by FSDP, and Lockstep needs whole tensors")
    if not tensor.is_floating_point():
        raise ModelError(f"{name} is {tensor.dtype}, and must have a floating-point type")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ModelError(f"{name} is on the meta device or sparse, so its values cannot be read")


def named_tensors(source: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Of a module, a mapping or pairs, without the prefixes that DDP and the like add."""
    pairs = source.state_dict() if isinstance(source, torch.nn.Module) else source
    if not isinstance(pairs, Iterable):
        raise ModelError(f"weights must be a path or (name, tensor) pairs, not {type(pairs)}")
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        match pair:
            case (str(name), torch.Tensor() | np.ndarray() as values):
                name = _WRAPPERS.sub("", name)
            case _:
                raise ModelError(f"weights must be (name, tensor) pairs, and one is {pair!r:.80}")
        if not UNUSED.match(name):
            tensor = values.detach() if torch.is_tensor(values) else torch.tensor(values)
            _check(name, tensor)
            yield name, tensor


def as_entry(where: Path, name: str, tensor: torch.Tensor) -> Entry:
    """On the host. It may share the tensor's memory."""
    if tensor.dtype not in _KINDS:
        tensor = tensor.float()
    held = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return Entry(where, name, _KINDS[tensor.dtype], held.contiguous().cpu().numpy())


def as_rounded_entry(where: Path, name: str, tensor: torch.Tensor) -> Entry:
    """The same in half the bytes, which is all one to arithmetic 2."""
    if name.endswith(UNROUNDED) or tensor.dtype == torch.bfloat16:
        return as_entry(where, name, tensor)
    entry = as_entry(where, name, tensor.float().bfloat16())
    if (entry.values & 0x7FFF == bf16.narrow(np.array([_LEAST], np.float32))).any():
        return entry._replace(values=bf16.narrow(as_entry(where, name, tensor).values))
    return entry
