"""Writes a random model with the shapes of Qwen3-30B-A3B and a few layers: a packed one to serve, or a dense one.

A layer of 128 experts takes 0.3 GB at 4 bits, and 1.2 GB dense. Speed does not depend on the values.
"""

import argparse
from pathlib import Path

import torch
from gpu_stages.random_checkpoint import write_dense, write_packed
from gpu_stages.random_model import qwen3_moe_config

from nybble_kernels.doctor.shapes import MIXES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It must not exist yet.")
    parser.add_argument("--weights", choices=[*MIXES, "dense"], default="recipe", help="Their formats.")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=128, help="In a layer. A token goes to 8.")
    parser.add_argument("--vocab-size", type=int, help="Fewer tokens than the model's make the layers count for more.")
    parser.add_argument("--device", type=torch.device, default="cpu", help="Where the weights are drawn.")
    arguments = parser.parse_args()

    config = qwen3_moe_config(arguments.layers, arguments.experts)
    if arguments.vocab_size is not None:
        config["vocab_size"] = arguments.vocab_size
    if arguments.weights == "dense":
        write_dense(arguments.folder, config, arguments.device)
    else:
        write_packed(arguments.folder, config, MIXES[arguments.weights], arguments.device)


if __name__ == "__main__":
    main()
