"""Whole decoders on the Triton back end, for each kind of sublayer. Run by test_kernels.py."""

import pytest
import torch

from nybble_kernels.triton.backend import TritonBackend
from nybble_model.checkpoint import Checkpoint
from tests.builders import relative_error
from tests.families.table import REPRESENTATIVES
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps


@pytest.mark.parametrize("family", REPRESENTATIVES)
def test_a_prompt_and_a_decoded_token_match_transformers(family, device, tmp_path):
    model, ids = save_model(tmp_path, family), random_ids(25)
    ops = TritonBackend(device, dtype=torch.float16)
    logits = logits_in_steps(ops, Checkpoint(model), ids, [range(24), range(24, 25)])
    assert relative_error(logits.log_softmax(-1), transformers_logprobs(model, ids)) < 0.01
