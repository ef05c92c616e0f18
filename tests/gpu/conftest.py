import pytest

from tests.gpu import apart


@pytest.fixture(scope="package", autouse=True)
def _no_child_outlives_these_tests():
    yield
    apart.end_children()
