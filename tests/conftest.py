import os
import shutil

import pytest
from hypothesis import settings

import nybble
from tests.models import save_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """One for the whole run, so that its processes quantize SmolLM2 only once."""
    own = tmp_path_factory.getbasetemp()
    os.environ["NYBBLE_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A dense Llama. Tests that change it take `tiny_copy`."""
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def packed(tiny, tmp_path_factory):
    return nybble.quantize(
        tiny, tmp_path_factory.mktemp("packed"), method="gptq", group_size=64, samples=8, seq_len=128, progress=False
    )


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "tiny")


@pytest.fixture
def packed_copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "packed")


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    """A dense Llama whose answers can go on for far longer than a test waits."""
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=60_000)
