import pytest
import torch

from nybble_model.backends import pick_dtype
from nybble_model.checkpoint import Checkpoint
from tests.models import save_model


@pytest.mark.parametrize(("family", "expected"), [("llama", torch.bfloat16), ("gpt_neox", torch.float16)])
def test_a_gpu_keeps_bfloat16_unless_it_would_spoil_the_attention(tmp_path, family, expected):
    checkpoint = Checkpoint(save_model(tmp_path, family, dtype=torch.bfloat16))
    assert pick_dtype("auto", checkpoint, sixteen_bit=True) == expected
