"""Compares nybble's embeddings with those of sentence-transformers, for a model that the library saves itself.

python benchmarks/embedding_cosine.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import tempfile

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nybble
from nybble_quantize.data import corpora

MODES = ("lasttoken", "mean")
NUM_TEXTS = 16


def read_texts() -> list[str]:
    """Passages of the built-in held-out prose, of 40 to 400 characters."""
    prose = " ".join(row for row in corpora.read_rows(corpora.HELD_OUT) if isinstance(row, str))
    return [prose[400 * index :][: 40 + 24 * index] for index in range(NUM_TEXTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    transformer = modules.Transformer(parser.parse_args().model)
    width = transformer.get_embedding_dimension()
    library = SentenceTransformer(modules=[transformer, modules.Pooling(width, MODES)], device="cpu")
    texts = read_texts()
    with tempfile.TemporaryDirectory() as folder:
        library.save(folder, create_model_card=False)
        expected = library.to(torch.float32).encode(texts, batch_size=4).reshape(len(texts), len(MODES), width)
        for bits in (None, 4):
            with nybble.LLM(
                folder, bits=bits, device="cpu", max_model_len=512, kv_cache_memory_bytes="256M", progress=False
            ) as llm:
                actual = llm.embed(texts).reshape(expected.shape)
            lengths = np.linalg.norm(actual, axis=2) * np.linalg.norm(expected, axis=2)
            for mode, cosines in zip(MODES, ((actual * expected).sum(axis=2) / lengths).T, strict=True):
                size = "dense" if bits is None else f"--bits {bits}"
                print(f"{size}, {mode}: mean {cosines.mean():.6f}, least {cosines.min():.6f}")


if __name__ == "__main__":
    main()
