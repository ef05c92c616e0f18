"""Checks saved answers against their receipts, by one prefill each."""

from lockstep.api.verify.job_input import JobInput
from lockstep.api.verify.verdict import Verdict
from lockstep.api.verify.versions import verify

__all__ = ["JobInput", "Verdict", "verify"]
