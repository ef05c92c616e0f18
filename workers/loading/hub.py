"""One repository on the Hugging Face Hub, file by file, so a mirror needs no listing API.

"The model has no such file" and "nobody could tell us" are kept apart: a model that starts without
its generation config or its template gives other answers.
"""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from lockstep.workers.model.spec import ModelError

logger = logging.getLogger("lockstep")

_OFFLINE = "HF_HUB_OFFLINE is set"
_PROBE_SECONDS = 5


def _root_cause(error: BaseException) -> BaseException:
    """huggingface_hub wraps whatever went wrong in an error about its cache."""
    wrapper = type(error) in (ValueError, errors.DryRunError, errors.LocalEntryNotFoundError)
    return _root_cause(error.__cause__) if wrapper and error.__cause__ else error


def _is_absence(cause: BaseException) -> bool:
    """A mirror's 404 may lack the headers by which the Hub says what is missing."""
    status = getattr(getattr(cause, "response", None), "status_code", None)
    of_more = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    return status == 404 and not isinstance(cause, of_more)


def _first_line(cause: BaseException) -> str:
    if isinstance(cause, errors.OfflineModeIsEnabled) or constants.HF_HUB_OFFLINE:
        return _OFFLINE
    return (str(cause).strip().splitlines() or [type(cause).__name__])[0]


class Repository:
    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self._name, self._revision, self._cache_dir = name, revision, cache_dir
        self._where: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}

    def cached(self, name: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self._name, name, **self._where)
        return Path(found) if isinstance(found, str) else None

    def download(self, name: str) -> Path | None:
        """`None` only if the Hub says that there is no such file."""
        try:
            return Path(huggingface_hub.hf_hub_download(self._name, name, **self._where))
        except Exception as error:  # The HTTP client's own errors come through, too.
            cause = _root_cause(error)
        if _is_absence(cause):
            return None
        if not isinstance(cause, errors.HFValidationError) and (path := self.cached(name)):
            return path  # The library falls back on its cache for only some failures.
        if isinstance(cause, errors.GatedRepoError):
            why = "is gated: accept its terms on huggingface.co and set HF_TOKEN"
        elif isinstance(cause, errors.RevisionNotFoundError):
            why = f"has no revision {self._revision!r}"
        elif isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            why = (
                "is neither a folder nor a model on the Hub: check the spelling, "
                "and set HF_TOKEN if it is private"
            )
        elif self.cached("config.json"):
            why = f"needs {name}, which could not be downloaded ({_first_line(cause)})"
        else:
            why = (
                "is neither a folder nor in the cache, and the Hub did not give its "
                f"{name} ({_first_line(cause)})"
            )
        raise ModelError(f"the model {self._name!r} {why}")

    def file(self, name: str, vital: bool) -> Path | None:
        """A file that the model may lack, at a revision that is a commit.

        While the Hub is away, one of which the cache knows nothing is passed over with a warning.
        If it is `vital`, that takes HF_HUB_OFFLINE.
        """
        found = huggingface_hub.try_to_load_from_cache(self._name, name, **self._where)
        if found is not None:  # Its path, or a record of its absence.
            return Path(found) if isinstance(found, str) else None
        if self._listing is not None:
            return self.download(name) if name in self._listing else None
        if self._trouble and self._absence(name).exists():
            return None
        if self._trouble == _OFFLINE or (self._trouble and not vital):
            logger.warning(
                "going on without %s: it is not in the cache, and the Hub cannot say whether %r "
                "has one (%s). If it has, answers will differ",
                name,
                self._name,
                self._trouble,
            )
            return None
        try:
            path = self.download(name)
        except ModelError as error:
            raise ModelError(f"{error}. If it has none, HF_HUB_OFFLINE=1 goes on without") from None
        if path is None:
            with suppress(OSError):  # The cache may be read-only.
                self._absence(name).parent.mkdir(parents=True, exist_ok=True)
                self._absence(name).touch()
        return path

    def if_offered(self, name: str) -> Path | None:
        """As `file`, but passed over in silence if the Hub does not give it."""
        found = huggingface_hub.try_to_load_from_cache(self._name, name, **self._where)
        if found is not None:
            return Path(found) if isinstance(found, str) else None
        with suppress(ModelError):
            if not (self._absence(name).exists() or self._trouble):
                return self.file(name, vital=False)
        return None

    def _absence(self, name: str) -> Path:
        """Our record of a 404, since huggingface_hub keeps none of a mirror's."""
        repository = "--".join(["models", *self._name.split("/")])
        cache = self._cache_dir or constants.HF_HUB_CACHE
        return Path(cache, repository, ".not_found", str(self._revision), name)

    @cached_property
    def _listing(self) -> set[str] | None:
        """The repository's files, where `hf download` has left a list of them in the cache."""
        if not hasattr(huggingface_hub, "get_cached_repo_tree"):  # before version 2
            return None
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {f.path for f in huggingface_hub.get_cached_repo_tree(self._name, **self._where)}
        return None

    @cached_property
    def _trouble(self) -> str | None:
        """Why the Hub gives nothing of this repository. It is asked once, with no retries."""
        if constants.HF_HUB_OFFLINE:
            return _OFFLINE
        try:
            huggingface_hub.hf_hub_download(
                self._name,
                "config.json",
                cache_dir=self._cache_dir,
                dry_run=True,
                force_download=True,
                etag_timeout=_PROBE_SECONDS,
            )
        except Exception as error:
            cause = _root_cause(error)
            if not (_is_absence(cause) or isinstance(cause, errors.RevisionNotFoundError)):
                return _first_line(cause)
        return None
