"""Tiny random embedders, saved by sentence-transformers."""

import functools

import torch
import transformers
from tokenizers import processors

from tests.models import held_out_prose, save_model

PROMPTS = {"query": "Instruct: Find the passage that answers this question.\nQuery: ", "document": ""}
MAX_TOKENS = 120


@functools.cache
def texts():
    """Of several lengths. The last two share their first 64 tokens or more."""
    prose = held_out_prose()
    return ("Hello there", "ΟΔΟΣ <|end|> é \n", prose[500:580], prose[:150] + " One end.", prose[:150] + " Another.")


def save_decoder(folder, family="qwen3", *, has_template=False, **settings):
    """A causal language model whose tokenizer puts a token before each text, and one after it."""
    save_model(folder, family, **settings)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<|end|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A <|end|>", special_tokens=[("<|start|>", 0), ("<|end|>", 1)]
    )
    if not has_template:
        tokenizer.chat_template = None
        (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(decoder, folder, build=None, *, transformer=None, **settings):
    """Save and return the library's model. `build(modules, width)` gives its modules after the decoder."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    first = modules.Transformer(str(decoder), max_seq_length=MAX_TOKENS, **transformer or {})
    width = first.get_embedding_dimension()
    others = build(modules, width) if build else [modules.Pooling(width, "lasttoken"), modules.Normalize()]
    with torch.no_grad():
        for module in others:
            for parameter in module.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
    model = SentenceTransformer(modules=[first, *others], prompts=dict(PROMPTS), device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model
