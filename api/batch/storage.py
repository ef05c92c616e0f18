"""Files by path or by fsspec URL. Whatever a file system raises becomes one kind of error."""

import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from lockstep.api.batch.records import FileError, Record, read_records

_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")


class StorageError(RuntimeError):
    """A file could not be read or written. No row is at fault, and running again may work."""


def _real(path: Path) -> str:
    """Through links, so that every name for a file finds one state. A pipe's link leads nowhere."""
    real = os.path.realpath(path)
    return str(path.absolute()) if real.startswith("/proc/") else real


def _write_durably(path: str, pieces: Iterable[bytes]) -> None:
    with Path(path).open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some file systems cannot.
        os.fsync(descriptor)
    os.close(descriptor)


def _options(url: str) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        return {}
    from aiohttp import ClientTimeout

    # By default aiohttp gives a whole download 300 s. Here only silence is limited.
    return {"client_kwargs": {"timeout": ClientTimeout(total=None, sock_connect=30, sock_read=300)}}


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    name: str  # for messages, without a password or a signature
    local: bool

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> Self:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        given = os.fspath(where)
        if "://" not in given:
            return cls(LocalFileSystem(), _real(Path(given).expanduser()), given, True)
        name = _SECRETS.sub("", given)
        try:
            fs, path = fsspec.url_to_fs(given, **_options(given))
        except Exception as error:  # An unknown protocol, a missing package, a refused login.
            raise ValueError(f"cannot use {name}: {error}".replace(given, name)) from None
        local = isinstance(fs, LocalFileSystem)
        return cls(fs, _real(Path(path)) if local else path, name, local)

    def plus(self, suffix: str) -> Self:
        return type(self)(self.fs, self.path + suffix, self.name + suffix, self.local)

    def __str__(self) -> str:
        return self.name

    @property
    def _object_store(self) -> bool:
        return hasattr(self.fs, "split_path")  # into bucket and key: S3, GCS and Azure

    @property
    def _web(self) -> bool:
        return "http" in self.fs.protocol

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        self.fs.invalidate_cache()  # Another host may have written since.
        try:
            yield
        except (StorageError, FileError):
            raise
        except Exception as error:  # Each file system has kinds of its own.
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise StorageError(f"cannot {action} {self}: {_SECRETS.sub('', cause)}") from error

    def kind(self) -> str | None:
        """`file`, `directory`, `other`, or `None` if there is nothing."""
        with self.attempt("look at"), suppress(FileNotFoundError):
            return str(self.fs.info(self.path)["type"])
        return None

    def read(self) -> bytes | None:
        with self.attempt("read"), suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(self.path))
        return None

    def pieces(self) -> Iterator[bytes]:
        with self.attempt("read"), self.fs.open(self.path, "rb") as file:
            while piece := file.read(1 << 20):
                yield piece

    def _open_in_place(self) -> Any:
        if self.local:  # It may be a pipe, which fsspec cannot open.
            return Path(self.path).open("rb")
        # In one request, since not every web server gives ranges.
        return self.fs.open(self.path, "rb", **({"block_size": 0} if self._web else {}))

    @cached_property
    def _copy(self) -> IO[bytes] | None:
        """A temporary file with what cannot be read at leisure where it is.

        A pipe cannot go back, and a web server hangs up on a job that takes hours over its rows.
        """
        if (kind := self.kind()) in (None, "directory"):
            raise FileError(f"{self} {'is a folder' if kind else 'does not exist'}")
        if kind == "file" and not self._web:
            return None
        with closing(self._open_in_place()) as file, ExitStack() as stack:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.flush()
            weakref.finalize(self, stack.pop_all().close)
        return copy

    def _open(self) -> Any:
        if self._copy is None:
            return self._open_in_place()
        return Path(f"/proc/self/fd/{self._copy.fileno()}").open("rb")  # with its own position

    def records(self) -> Iterator[Record]:
        with self.attempt("read"), closing(self._open()) as file:
            try:
                yield from read_records(file)
            except FileError as error:
                raise FileError(f"cannot read {self}: {error}") from None

    def children(self) -> list[str]:
        with self.attempt("list"), suppress(FileNotFoundError):
            return sorted(path.rpartition("/")[2] for path in self.fs.ls(self.path, detail=False))
        return []

    def make_folder(self) -> None:
        if not self._object_store:  # It has no folders, and would create a mistyped bucket.
            with self.attempt("create"):
                self.fs.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        with self.attempt("remove"), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def write(self, content: bytes) -> None:
        """A crash may leave a part of it."""
        with self.attempt("write"):
            if self.local:
                _write_durably(self.path, [content])
            else:
                self.fs.pipe_file(self.path, content)

    def replace(self, pieces: Iterable[bytes], scratch: "Location") -> None:
        """All of it or nothing, by way of a file in the folder `scratch`."""
        draft = scratch.plus(f"/draft-{secrets.token_hex(8)}")
        try:
            with self.attempt("write"):
                if self.local:
                    _write_durably(draft.path, pieces)
                    Path(draft.path).replace(self.path)
                    _sync_folder(Path(self.path).parent)
                    return
                with self.fs.open(draft.path, "wb", block_size=32 << 20) as file:
                    for piece in pieces:
                        file.write(piece)
                # `mv` would take brackets in a name for a pattern.
                (self.fs.cp_file if self._object_store else self.fs.mv)(draft.path, self.path)
        finally:
            with suppress(StorageError):
                draft.remove()
