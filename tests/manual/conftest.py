import pytest

from tests.mock_hub import MockHub
from tests.models import SMOL, save_model


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """A tiny model with SmolLM2's context, and widths that every export format takes."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    return save_model(tmp_path_factory.mktemp("stand-in"), **sizes, num_hidden_layers=1, max_position_embeddings=8192)


@pytest.fixture
def hub(stand_in):
    """A Hub on loopback, where it goes by SmolLM2's name."""
    with MockHub() as hub:
        hub.add_repo(SMOL, stand_in)
        yield hub
