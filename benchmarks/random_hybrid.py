"""Writes a random model with the shapes of Qwen3.5-4B and a few layers: a dense one, or a packed one to serve.

Every fourth layer has attention, and the others a gated delta net. A layer takes 60 MB at 4 bits, and 225 MB dense.
Speed does not depend on the values.
"""

import argparse
from pathlib import Path

import torch
from gpu_stages.random_checkpoint import write_dense, write_packed
from gpu_stages.random_model import qwen3_5_config
from transformers import AutoTokenizer

from nybble_kernels.doctor.shapes import MIXES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It must not exist yet.")
    parser.add_argument("--weights", choices=[*MIXES, "dense"], default="dense", help="Their formats.")
    parser.add_argument("--layers", type=int, default=4, help="At least 4.")
    vocabulary = parser.add_mutually_exclusive_group()
    vocabulary.add_argument("--vocab-size", type=int, help="The default is the model's 248,320.")
    vocabulary.add_argument("--tokenizer", help="Take this model's. llama.cpp converts only tokenizers that it knows.")
    parser.add_argument("--device", type=torch.device, default="cpu", help="Where the weights are drawn.")
    arguments = parser.parse_args()
    if arguments.layers < 4:
        parser.error("--layers must be at least 4, so that one has attention")
    if arguments.tokenizer and arguments.weights != "dense":
        parser.error("--tokenizer needs --weights dense")

    config = qwen3_5_config(arguments.layers)
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer) if arguments.tokenizer else None
    if tokenizer is not None:
        config["vocab_size"] = len(tokenizer)
    elif arguments.vocab_size is not None:
        config["vocab_size"] = arguments.vocab_size
    if arguments.weights == "dense":
        write_dense(arguments.folder, config, arguments.device)
    else:
        write_packed(arguments.folder, config, MIXES[arguments.weights], arguments.device)
    if tokenizer is not None:
        tokenizer.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
