"""The engine's decoder, on a copy of a transformers model's weights that is kept up to date."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.kernels.interface import Linear
from lockstep.scheduler.cache.kinds import pages_of_block
from lockstep.workers.collectives import Alone
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.files import Entry
from lockstep.workers.loading.from_torch import as_entry, named_tensors
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.families import read_config
from lockstep.workers.model.quantisation import with_setting
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelError, ModelSpec
from lockstep.workers.model.weights import NO_WEIGHTS, load_weights
from lockstep.workers.startup.probe import extras_of
from lockstep.workers.training.devices import backend_for, content_digest
from lockstep.workers.training.sequences import Sequences

_MODEL = Path("the model")


class _Live(Mapping[str, Linear]):
    """A model's tensors as blocks read them. Only a few are copied to the host at a time."""

    def __init__(self, tensors: dict[str, torch.Tensor], spec: ModelSpec) -> None:
        shapes = [
            Entry(_MODEL, name, "F32", np.broadcast_to(np.float32(0), tensor.shape))
            for name, tensor in tensors.items()
        ]
        self._stored_names = Checkpoint([_MODEL], spec, shapes).stored_names
        layouts = Layouts(spec, ())
        self._views = functools.lru_cache(4)(
            lambda name: layouts.views(name, as_entry(_MODEL, name, tensors[name]).values)
        )

    @property
    def tensors(self) -> Mapping[str, Linear]:
        return self

    def __getitem__(self, name: str) -> Linear:
        return self._views(self._stored_names[name])[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __len__(self) -> int:
        return len(self._stored_names)


class Twin:
    def __init__(self, quantization: str | None) -> None:
        self._quantization = quantization
        self._decoder: Decoder | None = None
        self._made_from: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model loads a twin of its own."""
        return Twin, (self._quantization,)

    @property
    def is_recurrent(self) -> bool:
        return bool(self._decoder and self._decoder.spec.delta)

    def _spec(self, model: Any) -> tuple[ModelSpec, int]:
        config = model.config.to_dict()
        if config.get("quantization_config"):
            raise ModelError("match needs unquantised weights, and can quantise them as it runs")
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        spec, longest = read_config(config | {"tie_word_embeddings": tied, "architectures": None})
        return with_setting(spec, config, self._quantization), longest

    def follow(self, model: Any) -> Decoder:
        """Loads the model's weights again, if they have changed."""
        (spec, longest), tensors = self._spec(model), dict(named_tensors(model))
        device, *others = {tensor.device for tensor in tensors.values()}
        if others:
            raise ModelError(f"match needs the model on one device, not {device} and {others[0]}")
        backend = backend_for(device, tuple(extras_of(spec)))
        with _on_device(backend):
            distinct = {(t.data_ptr(), t.shape): t for t in tensors.values()}
            digests = [content_digest(backend, tensor) for tensor in distinct.values()]
            if self._decoder is None or self._made_from != (backend, spec, digests):
                self._made_from, old = None, self._decoder
                if old:
                    old.weights = NO_WEIGHTS
                backend.release_unused()
                shard = Shard(spec)
                weights = load_weights(_Live(tensors, spec), shard, backend)
                self._decoder = Decoder(shard, weights, backend, Alone(), longest)
                self._made_from, self._longest = (backend, spec, digests), longest
        return self._decoder

    def logits(
        self, model: Any, tokens: NDArray[Any], sequences: Sequences, wanted: NDArray[np.intp]
    ) -> torch.Tensor:
        """Of the `wanted` ones among the batch's real tokens. Where the engine would fail a request
        for an overflow, they are NaN."""
        decoder = self.follow(model)
        backend, width = decoder.backend, decoder.spec.vocab_size
        if not len(wanted):
            return torch.zeros(0, width, dtype=torch.float32, device=model.device)
        if tokens.min() < 0 or tokens.max() >= width:
            raise ValueError(f"input_ids has an id outside this model's 0 to {width - 1}")
        if (length := sequences.positions.max() + 1) > self._longest:
            raise ValueError(f"a sequence has {length} tokens, and the context is {self._longest}")
        layout, blocks = sequences.layout(backend.block_size)
        with _on_device(backend):
            decoder.allocate(blocks * pages_of_block(decoder.plan.kinds))
            hidden, stream = decoder.forward(decoder.inputs(tokens.astype(np.int32), layout))
            decoder.caches = []
            logits = decoder.logits(hidden[backend.upload(wanted.astype(np.int32))])
            flagged = np.cumsum(np.append(0, backend.download(stream.flags) != 0))
        logits = torch.as_tensor(logits)
        failed = flagged[wanted + 1] > flagged[wanted - sequences.positions[wanted]]
        if failed.any():
            logits[torch.as_tensor(failed)] = torch.nan
        return logits


def _on_device(backend: Any) -> Any:
    return backend.gpu.current() if hasattr(backend, "gpu") else nullcontext()
