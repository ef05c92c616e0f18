"""Checks saved answers against their receipts, by one prefill each."""

from lockstep.api.verify.claims import first_version, numbered
from lockstep.api.verify.run import verify
from lockstep.api.verify.verdict import Verdict

__all__ = ["Verdict", "first_version", "numbered", "verify"]
