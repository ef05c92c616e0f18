import functools
import logging
import os
from pathlib import Path

import pytest

from tests import models

os.environ.pop("RAY_ADDRESS", None)  # No test may reach a cluster that it did not start.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _usual_log_level():
    """The command's `main` lowers it, and a later test would then count the start-up lines."""
    yield
    logging.getLogger("lockstep").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a family's small checkpoint. Tests must not change it."""
    if written := os.environ.get("LOCKSTEP_TEST_MODELS"):  # where transformers cannot run
        return lambda name: Path(written, name)
    return functools.cache(lambda name: models.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def format_model(tmp_path_factory):
    """The same, for a name in `tests.workers.formats.checkpoints.FAMILY_OF`."""
    from tests.workers.formats.checkpoints import write_checkpoint

    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny(family_model):
    return family_model("llama")


@pytest.fixture(scope="session")
def llm(tiny):
    from lockstep import LLM

    with LLM(tiny, device="cpu", cpus_per_rank=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def llm_2(tiny):
    from lockstep import LLM

    with LLM(tiny, device="cpu", cpus_per_rank=1, arithmetic=2) as engine:
        yield engine


@pytest.fixture(scope="session")
def smol():
    from lockstep import LLM

    with LLM(models.SMOL, device="cpu", kv_cache_memory_bytes=512 << 20) as engine:
        yield engine
