"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from lockstep.workers.model.spec import ModelError

if TYPE_CHECKING:
    from lockstep.workers.loading.hub import Repository

# In order of preference. Whatever else a repository holds is left where it is.
_LAYOUTS = ("model.safetensors", "pytorch_model.bin")
_MODELOPT = "hf_quant_config.json"
LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    if content.startswith(LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    return content


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise ValueError(f"{key!r} has two values")
            values[key] = value
        return values

    content = read_bytes(path)
    try:
        # Given bytes, json finds the encoding, with or without a byte order mark.
        values = json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


class ModelSource(Struct, frozen=True, dict=True):
    name: str  # a folder, or a repository on the Hub
    revision: str | None = None
    cache_dir: str | None = None
    is_folder: bool = False
    ignores_tied_head: bool = False  # a stored lm_head, even if it differs from the embeddings

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        cache_dir: str | None = None,
        marks: Sequence[str] = ("config.json",),
    ) -> Self:
        """The source, pinned to an absolute folder or to one commit, so that every host agrees.

        It must have one of the files `marks`.
        """
        folder, wanted = Path(name).expanduser(), " or ".join(marks)
        if name and folder.is_dir():
            if not any((folder / mark).is_file() for mark in marks):
                raise ModelError(f"the folder {name!r} has no {wanted}")
            return cls(str(folder.absolute()), is_folder=True)
        if folder.is_file():
            raise ModelError(f"{name!r} is a file; give the folder that holds {marks[0]}")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise ModelError(f"there is no folder {name!r}")
        source = cls(name, revision, cache_dir and str(Path(cache_dir).expanduser().absolute()))
        for mark in marks:
            if path := source._hub.download(mark):
                return replace(source, revision=path.parent.name)
        raise ModelError(
            f"{name!r} is not a folder, and the Hub has no {wanted} for it: check the spelling"
        )

    @cached_property
    def _hub(self) -> "Repository":
        from lockstep.workers.loading.hub import Repository

        return Repository(self.name, self.revision, self.cache_dir)

    def _at_hand(self, name: str) -> Path | None:
        if not self.is_folder:
            return self._hub.cached(name)
        path = Path(self.name, name)
        if path.is_symlink() and not path.exists():  # as in a snapshot copied without its blobs
            raise ModelError(f"{path} is a link to {path.readlink()}, which does not exist")
        return path if path.is_file() else None

    def _fetched(self, name: str) -> Path | None:
        return self._at_hand(name) or (None if self.is_folder else self._hub.download(name))

    def file(self, name: str, vital: bool = True) -> Path | None:
        """One file, downloaded if need be, or `None` if the model has none of that name.

        Unless it is `vital`, a Hub that is away costs only a warning.
        """
        return self._at_hand(name) if self.is_folder else self._hub.file(name, vital)

    def json(self, name: str, vital: bool = True) -> dict[str, Any]:
        path = self.file(name, vital)
        return read_json(path) if path else {}

    def config(self) -> dict[str, Any]:
        """`config.json`, with the quantisation that ModelOpt keeps in a file of its own."""
        config = self.json("config.json")
        if config.get("quantization_config"):
            return config
        # Hardly any model has one, and one that needs it is refused without it.
        path = self._at_hand(_MODELOPT) if self.is_folder else self._hub.if_offered(_MODELOPT)
        return config | {"quantization_config": read_json(path)} if path else config

    def first_of(self, *names: str) -> Path | None:
        """The first that the model has, of files that stand in for each other."""
        for at, name in enumerate(names):
            spare = any(map(self._at_hand, names[at + 1 :]))
            if path := self.file(name, vital=False) if spare else self._fetched(name):
                return path
        return None

    def weight_files(self) -> list[Path]:
        names: list[str] = []
        for whole in _LAYOUTS:  # Shards that are at hand hold what the whole would.
            names += sorted([whole, f"{whole}.index.json"], key=lambda n: not self._at_hand(n))
        if (path := self.first_of(*names)) is None:
            raise ModelError(
                f"the model {self.name!r} has no {' or '.join(_LAYOUTS)}, whole or sharded"
            )
        if not path.name.endswith(".index.json"):
            return [path]

        def shard(name: str) -> Path:
            if (found := self._fetched(name)) is None:
                raise ModelError(f"{path} lists {name}, which is missing")
            return found

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(shard, _shard_names(path)))


def _shard_names(index: Path) -> list[str]:
    weights = read_json(index).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        raise ModelError(f"{index} has no weight_map")
    for name in weights.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{index} lists {name!r}, which is not a file of the model")
    return sorted(set(weights.values()))
