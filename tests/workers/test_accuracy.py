"""Determinism costs no accuracy."""

import pytest

from tests import accuracy
from tests.models import SMOL


def test_both_arithmetics_are_closer_to_float32_than_bf16_transformers_is():
    first, second, bf16 = accuracy.mean_kls(SMOL, accuracy.prompt_of(SMOL))
    assert 0 < first <= bf16 / 3
    assert 0 < second <= 0.4 * bf16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "share"), [(accuracy.with_unequal_pair, 0.4), (accuracy.with_biased_keys, 1)]
)
def test_outliers_in_keys_do_not_spoil_a_heads_grid(tmp_path, change, share):
    _, second, bf16 = accuracy.mean_kls(change(SMOL, tmp_path), accuracy.prompt_of(SMOL))
    assert 0 < second <= share * bf16
