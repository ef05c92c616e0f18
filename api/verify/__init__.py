"""Checks saved answers against their receipts, by one prefill each."""

from lockstep.api.verify.verdict import Verdict
from lockstep.api.verify.versions import verify

__all__ = ["Verdict", "verify"]
