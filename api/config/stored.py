"""The engine that a stored answer or job calls for, and those that this release cannot be."""

import re
from typing import Any, NamedTuple, Self

from lockstep.api.config.engine_args import EngineArgs

_FINGERPRINT = re.compile(r"ls([0-9]{1,9})-(.+)-[0-9a-f]{24}")
_LATEST = 2


class MadeWith(NamedTuple):
    arithmetic: int
    device_class: str
    format: int  # the version of the receipt, or of the job's rows

    @classmethod
    def of_fingerprint(cls, fingerprint: object, format: int) -> Self | None:
        found = _FINGERPRINT.fullmatch(str(fingerprint))
        return cls(int(found[1]), found[2], format) if found else None

    def obstacle(self, verb: str) -> str | None:
        """If no engine of this release has its bits, words to follow "it was made with"."""
        if self.arithmetic == 1 and self.device_class.startswith("cuda-sm"):
            # Builds that came after the release call themselves 0.1.0 too, so name the commit.
            # Only those wrote format 2, which the release cannot read.
            able = "Lockstep 0.1.0 as released, at commit a51c491,"
            if self.format > 1:
                able = "A build after release 0.1.0 (commit a51c491), up to commit 00388e2,"
            return (
                f"the device class {self.device_class!r:.60}, which this release no longer has. "
                f"{able} can {verb} it, with a GPU and a Triton of that class"
            )
        if not 1 <= self.arithmetic <= _LATEST:
            return (
                f"another version of the arithmetic, {self.arithmetic!r:.20}; this release has "
                f"1 and {_LATEST}"
            )
        return None

    def settings(self, given: EngineArgs) -> EngineArgs:
        """Those given, but for what the stored thing decides. A device that was named stays."""
        changes: dict[str, Any] = {"arithmetic": self.arithmetic}
        if self.arithmetic == 1 and given.device == "auto" and not given.accelerator_type:
            changes["device"] = "cpu"
        if self.format == 1:
            changes["load_as_v1"] = True
        return EngineArgs(**vars(given) | changes)
