"""Turns what a caller gives as a model into what the jobs read: a folder, a Hub id, or a loaded transformers model.

    with open_model(model, tokenizer) as opened:
        content = content_of(opened)
        checkpoint = Checkpoint(source_of(opened))
        tokenizer = Tokenizer(opened.path)

It imports torch only when a model is opened.
"""

from nybble_model.opening.assembly import AssembledModel, Content, content_of, open_model, open_tokenizer, source_of

__all__ = ["AssembledModel", "Content", "content_of", "open_model", "open_tokenizer", "source_of"]
