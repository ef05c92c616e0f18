import pytest

from tests.batch import jobs


@pytest.fixture
def rows(tmp_path):
    return jobs.write_rows(tmp_path / "in.jsonl", jobs.good_rows(40))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture(scope="session")
def undisturbed(llm, tmp_path_factory):
    """The output for `rows`."""
    folder = tmp_path_factory.mktemp("undisturbed")
    jobs.run(llm, jobs.write_rows(folder / "in", jobs.good_rows(40)), folder / "out")
    return (folder / "out").read_bytes()
