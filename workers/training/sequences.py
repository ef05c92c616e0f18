"""Finds the sequences in a padded or packed batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.kernels.interface import Layout


@dataclass(frozen=True)
class Sequences:
    real: NDArray[np.bool_]  # [batch, length]: what is not padding
    positions: NDArray[np.int32]  # of each real token, from 0 in its sequence
    packed: bool  # whether a row of the batch holds several

    @property
    def starts(self) -> NDArray[np.int32]:
        return np.append(np.flatnonzero(self.positions == 0), len(self.positions)).astype(np.int32)

    @property
    def has_gaps(self) -> bool:
        """Whether padding lies between the tokens of a row."""
        return bool((np.diff(self.real, prepend=False, append=False).sum(1) > 2).any())

    def layout(self, block_size: int) -> tuple[Layout, int]:
        """With the number of blocks that it takes."""
        starts = self.starts
        lengths = np.diff(starts)
        counts = -(-lengths // block_size)
        firsts, steps = np.cumsum(counts) - counts, np.arange(counts.max())
        tables = np.where(steps < counts[:, None], firsts[:, None] + steps, 0).astype(np.int32)
        slots = (firsts.repeat(lengths) * block_size + self.positions).astype(np.int32)
        return Layout(starts, self.positions, slots, tables), int(counts.sum())

    def for_transformers(self, device: torch.device) -> dict[str, Any]:
        """The arguments with which it sees the same. A mask would make it ignore the packing."""
        positions = np.zeros(self.real.shape, np.int64)
        positions[self.real] = self.positions
        mask = None if self.packed else torch.tensor(self.real, dtype=torch.int64, device=device)
        return {"position_ids": torch.tensor(positions, device=device), "attention_mask": mask}


def find_sequences(
    shape: torch.Size, attention_mask: object, position_ids: torch.Tensor | None
) -> Sequences:
    """A sequence starts with each row, and wherever `position_ids` go back to 0."""
    real = np.ones(shape, np.bool_)
    if attention_mask is not None:
        if not isinstance(attention_mask, torch.Tensor) or attention_mask.shape != shape:
            raise ValueError(
                f"match needs an attention_mask of the shape of input_ids, {list(shape)}; to pack "
                "sequences, give position_ids"
            )
        real = (attention_mask != 0).cpu().numpy()
    rows, columns = np.nonzero(real)
    opens = np.diff(rows, prepend=-1) != 0
    packed = False
    if position_ids is not None:
        given = position_ids.expand(shape).cpu().numpy()[real]
        packed, opens = bool(((given == 0) & ~opens).any()), opens | (given == 0)
        if ((np.diff(given, prepend=0) != 1) & ~opens).any():
            raise ValueError("match needs position_ids that count up by 1 within each sequence")
        if packed and ((np.diff(columns, prepend=0) != 1) & ~opens).any():
            raise ValueError("match cannot take padding in the middle of a packed sequence")
    index = np.arange(len(rows))
    positions = index - np.maximum.accumulate(np.where(opens, index, 0))
    return Sequences(real, positions.astype(np.int32), packed)
