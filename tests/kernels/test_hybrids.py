"""The kernels of Qwen 3.5 and Gemma 4 against the reference, and that one against mathematics."""

import numpy as np
import pytest

from lockstep.kernels.checks import hybrids
from lockstep.kernels.checks.extras import check_extras
from lockstep.kernels.checks.findings import failures
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.kernels.delta import DeltaHead
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.kernels.reference.delta import softplus

HEADS = [DeltaHead(128, 128, 2, 4), DeltaHead(2, 2, 1, 1), DeltaHead(256, 38, 3, 8)]
each_isa = pytest.mark.parametrize("isa", instruction_sets(2))


def test_the_pinned_answers_are_the_references():
    assert not failures(check_extras(ReferenceBackend(), (), list(hybrids.CASES)))


@each_isa
def test_each_known_case(isa):
    findings = list(check_extras(CpuBackend(2, isa, arithmetic=2), (), list(hybrids.CASES)))
    assert len(findings) == len(hybrids.CASES) and not failures(findings)


@each_isa
@pytest.mark.parametrize("head", HEADS, ids=str)
@pytest.mark.parametrize("rows", [5, 33])  # The CPU takes 16 at a time.
def test_the_delta_rule_at_any_size(isa, head, rows):
    got = hybrids.delta_rule(CpuBackend(2, isa, arithmetic=2), head, 3, rows)
    assert np.array_equal(got, hybrids.delta_rule(ReferenceBackend(), head, 3, rows)) and got.any()


def test_softplus_is_within_a_few_roundings():
    x = np.linspace(-30, 100, 100_001, dtype=np.float32)
    assert np.abs(softplus(x) / np.logaddexp(0, x.astype(np.float64)) - 1).max() < 1e-6
