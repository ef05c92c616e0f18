"""Made-up models, for checking and timing a device without a download."""

import json
import math
from pathlib import Path

import numpy as np

from lockstep.kernels.checks.speed import filler
from lockstep.kernels.interface import Stored
from lockstep.kernels.rotary import Rope
from lockstep.workers.sharding import Shard
from lockstep.workers.source import ModelSource
from lockstep.workers.spec import LayerSpec, ModelSpec

_ROPE = Rope(5e5)

LLAMA_8B = ModelSpec(128256, 4096, 14336, 32, 8, 128, (LayerSpec(_ROPE),) * 32, 1e-5, 128**-0.5)

SMALL = ModelSpec(
    *(1000, 256, 1024, 16, 4, 64, (LayerSpec(_ROPE, window=200), LayerSpec(_ROPE)), 1e-5, 0.125),
    qkv_bias=True,
    qk_norm=True,
    post_norms=True,
    score_cap=30.0,
    logit_cap=30.0,
)
"""It has most of the families' features, and divides among up to 16 ranks."""


class MadeUpWeights:
    """Views of one array, so even a large model takes little of the host's memory."""

    def __init__(self, spec: ModelSpec) -> None:
        shapes = {name: part.shape for name, part in Shard(spec).parts().items()}
        values = filler(max(map(math.prod, shapes.values())) + len(shapes))
        self.tensors: dict[str, Stored] = {
            name: values[nth : nth + math.prod(shape)].reshape(shape)
            for nth, (name, shape) in enumerate(shapes.items())
        }

    def write(self, folder: Path) -> ModelSource:
        ends = np.cumsum([tensor.nbytes for tensor in self.tensors.values()]).tolist()
        entries = {
            name: {"dtype": "BF16", "shape": t.shape, "data_offsets": [end - t.nbytes, end]}
            for (name, t), end in zip(self.tensors.items(), ends, strict=True)
        }
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines(tensor.data for tensor in self.tensors.values())
        return ModelSource(str(folder), is_folder=True)
