"""Tiny random models, saved by transformers, and its log-probabilities for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from nybble_quantize.data import corpora
from tests.families.table import VOCAB, tiny_config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def held_out_prose():
    return "\n\n".join(row for row in corpora.read_rows(corpora.HELD_OUT) if isinstance(row, str))


def save_tokenizer(folder, chat_template=TEMPLATE):
    """Byte-level, so that most non-ASCII characters take several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 5,  # real models pad their vocabulary too
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([held_out_prose()], trainer)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    wrapped.chat_template = chat_template
    wrapped.save_pretrained(folder)


def save_model(folder, family="llama", *, dtype=torch.float32, shard_size="1GB", **settings):
    config = tiny_config(family, **settings)
    save_random(folder, transformers.AutoModelForCausalLM, config, dtype=dtype, shard_size=shard_size)
    return folder


def save_random(folder, auto_class, config, *, dtype=torch.float32, shard_size="1GB"):
    """Save a random model of that config with a tokenizer, and return the model."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # or norms and biases would be ones and zeros, and prove nothing
                parameter += 0.2 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(
                ("_proj_bias", "e_score_correction_bias", "expert_bias")
            ):  # of experts: 2-D, or no parameter
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or a delta net would forget all but the last token
                tensor.uniform_(-5, 0)
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return model


def edit_json(path, **changes):
    """A value of ... removes the field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def random_ids(count, seed=0):
    return torch.randint(2, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def transformers_logprobs(model, ids):
    """[len(ids), vocab], in float32."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return loaded(torch.tensor([ids])).logits[0].log_softmax(-1)


def logprob_gap(llm, model, ids):
    """The mean absolute difference from transformers in the log-probabilities of `ids`."""
    expected = transformers_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
    actual = llm.generate(ids, max_tokens=0, echo=True, logprobs=0).logprobs[1:]
    return (torch.tensor(actual) - expected).abs().mean().item()
