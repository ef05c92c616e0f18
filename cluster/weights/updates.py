"""Checks an update and stages it. No rank hears of one until all of it has passed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from lockstep.cluster.model import Identity, Model, spec_of
from lockstep.cluster.settings import Settings
from lockstep.workers.loading.checkpoint import Checkpoint, checked_views, tensors_allowed
from lockstep.workers.loading.files import Entry, WeightFile, safetensors_entries
from lockstep.workers.loading.identity import config_digest, hash_tensors
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.staging import UPDATE, StagingFile
from lockstep.workers.model.spec import ModelError, ModelSpec


def most_bytes(spec: ModelSpec) -> int:
    """Of any update: every tensor in float64, and its name."""
    return sum(8 * part.elements + 1024 for part in tensors_allowed(spec).values())


class StagedVersion:
    def __init__(self, file: StagingFile, spec: ModelSpec, digest: str) -> None:
        self._file, self._spec, self.staged = file, spec, file.staged(digest)

    def read(self) -> Checkpoint:
        return self._file.read(self._spec)

    def close(self) -> None:
        self._file.close()


class Staging:
    """An update that is arriving. It takes the memory of one tensor at a time."""

    def __init__(self, settings: Settings, model: Model, identity: Identity) -> None:
        """`identity` is that of the weights that serve."""
        self._settings, self._model, self._identity = settings, model, identity
        self._layouts, self._allowed = Layouts(model.spec, ()), tensors_allowed(model.spec)
        self.most_bytes = most_bytes(model.spec)
        self._seen: set[str] = set()
        self._file = StagingFile(settings.weight_staging_dir)

    def add_tensors(self, source: Any) -> None:
        from lockstep.workers.loading import from_torch

        if self._model.spec.is_stored_quantised:
            raise ModelError(
                f"{self._settings.model} is a quantised checkpoint, and only another such can "
                "update it; to train, serve the unquantised model with quantization set"
            )
        # Arithmetic 1 hashes tensors in the type that they have.
        convert: Callable[..., Entry] = (
            from_torch.as_rounded_entry if self._identity.arithmetic == 2 else from_torch.as_entry
        )
        for name, tensor in from_torch.named_tensors(source):
            entry = convert(UPDATE, name, tensor)
            views = checked_views(entry, self._layouts, self._allowed)
            if not self._seen.isdisjoint(views):
                raise entry.repeated()
            self._seen.update(views)
            self._file.add(entry)

    def add_checkpoint(self, path: str | os.PathLike[str], may_unpickle: bool = True) -> None:
        """A folder, or one file of weights."""
        files = [Path(os.path.expanduser(path))]  # noqa: PTH111
        if not os.path.isfile(files[0]):  # noqa: PTH113 (Path's raises for a name that is too long.)
            if not (os.fspath(path) and os.path.isdir(files[0])):  # noqa: PTH112
                raise ModelError(f"there is no checkpoint at {str(path)!r:.300}")
            source = ModelSource(str(files[0]), is_folder=True)
            self._check_config(source)
            files = source.weight_files()
        if not may_unpickle and any(file.suffix != ".safetensors" for file in files):
            raise ModelError(f"{files[0]} is not in safetensors, and the server unpickles nothing")
        self._copy(Checkpoint(files, self._model.spec))

    def add_upload(self, descriptor: int) -> None:
        """An open file in safetensors."""
        file = WeightFile(Path(f"/proc/self/fd/{descriptor}"))
        file.path = UPDATE
        self._copy(Checkpoint([UPDATE], self._model.spec, list(safetensors_entries(file))))

    def _copy(self, checkpoint: Checkpoint) -> None:
        for entry in checkpoint.entries:
            self._file.add(entry)
        checkpoint.check_unchanged()

    def _check_config(self, source: ModelSource) -> None:
        if source.file("config.json") is None:
            return
        theirs, ours = spec_of(source.config(), self._settings)[1], self._model.spec
        for field in msgspec.structs.fields(ours):
            if (there := getattr(theirs, field.name)) != (here := getattr(ours, field.name)):
                raise ModelError(
                    f"{source.name} is another model: its config differs in {field.name} "
                    f"({there!r:.60} there, {here!r:.60} here), and an update changes only weights"
                )

    def finish(self) -> StagedVersion:
        self._file.seal()
        checkpoint = self._file.read(self._model.spec)
        if not self._model.source.ignores_tied_head:
            checkpoint.untie_if_head_differs()
        if config_digest(checkpoint.spec) != self._identity.config:
            tied = "ties" if checkpoint.spec.tied_embeddings else "does not tie"
            raise ModelError(
                f"the update {tied} lm_head.weight to the embeddings, unlike the weights that serve"
            )
        digest = hash_tensors(checkpoint.tensors, self._identity.arithmetic)
        return StagedVersion(self._file, checkpoint.spec, digest)

    def discard(self) -> None:
        self._file.close()
