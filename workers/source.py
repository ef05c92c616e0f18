"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from lockstep.workers.spec import ModelError

# In order of preference. Whatever else a repository holds is left where it is.
_LAYOUTS = ("model.safetensors", "pytorch_model.bin")
LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) != value:
                raise ValueError(f"{key!r} has two values")
        return values

    try:
        content = path.read_bytes()
        if content.startswith(LFS_POINTER):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        # Given bytes, json finds the encoding, with or without a byte order mark.
        values = json.loads(content, object_pairs_hook=without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


class ModelSource(Struct, frozen=True):
    name: str  # a folder, or a repository on the Hub
    revision: str | None = None
    cache_dir: str | None = None
    is_folder: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None = None, cache_dir: str | None = None) -> Self:
        """The source, pinned to an absolute folder or to one commit, so that every host agrees."""
        folder = Path(name).expanduser()
        if name and folder.is_dir():
            if not (folder / "config.json").is_file():
                raise ModelError(f"the folder {name!r} has no config.json")
            return cls(str(folder.absolute()), is_folder=True)
        if folder.is_file():
            raise ModelError(f"{name!r} is a file; give the folder that holds config.json")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise ModelError(f"there is no folder {name!r}")
        source = cls(name, revision, cache_dir and str(Path(cache_dir).expanduser().absolute()))
        if (config := source.file("config.json")) is None:
            raise ModelError(f"{name!r} has no config.json, on the Hub or in the offline cache")
        return replace(source, revision=config.parent.name)

    def file(self, name: str) -> Path | None:
        """One file, downloaded if need be, or `None` if the model has none of that name."""
        if self.is_folder:
            path = Path(self.name, name)
            return path if path.is_file() else None

        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(self.name, name, revision=self.revision, cache_dir=self.cache_dir)
            )
        except errors.GatedRepoError:
            cause = "is gated: accept its terms on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"has no revision {self.revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = (
                "is neither a folder nor a model on the Hub: check the spelling, "
                "and set HF_TOKEN if it is private"
            )
        except errors.LocalEntryNotFoundError as error:
            if name != "config.json":
                return None
            reason = str(error.__cause__ or "HF_HUB_OFFLINE is set").strip().splitlines()[0]
            cause = f"is neither a folder nor in the cache, and the Hub did not give it ({reason})"
        except errors.EntryNotFoundError:
            return None
        except OSError as error:
            cause = f"could not be downloaded ({name}: {str(error).strip().splitlines()[0]})"
        raise ModelError(f"the model {self.name!r} {cause}")

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        return read_json(path) if path else {}

    def weight_files(self) -> list[Path]:
        for name in _LAYOUTS:
            if single := self.file(name):
                return [single]
            if index := self.file(f"{name}.index.json"):
                with ThreadPoolExecutor(4) as pool:
                    return list(pool.map(self._shard_of(index), _shard_names(index)))
        raise ModelError(
            f"the model {self.name!r} has no {' or '.join(_LAYOUTS)}, whole or sharded"
        )

    def _shard_of(self, index: Path) -> Callable[[str], Path]:
        def shard(name: str) -> Path:
            if (path := self.file(name)) is None:
                raise ModelError(f"{index} lists {name}, which is missing")
            return path

        return shard


def _shard_names(index: Path) -> list[str]:
    weights = read_json(index).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        raise ModelError(f"{index} has no weight_map")
    for name in weights.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{index} lists {name!r}, which is not a file of the model")
    return sorted(set(weights.values()))
