"""What the tests of the plug-in for transformers share."""

import torch
import transformers

import nybble.hf
from nybble_quantize.torch_modules.layer import PackedLayer
from tests.models import random_ids

IDS = random_ids(40)


def load(folder, loader=transformers.AutoModelForCausalLM, **options):
    """A model in which transformers found nothing missing and nothing left over."""
    model, info = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def logprobs(model, ids=IDS):
    """Of each token after the first."""
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def served_logprobs(folder):
    with nybble.LLM(folder, device="cpu", activations="float", dtype="float32", max_num_seqs=1) as llm:
        return llm.generate(IDS, max_tokens=0, echo=True, logprobs=0).logprobs[1:]


def packed_names(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, PackedLayer)}
