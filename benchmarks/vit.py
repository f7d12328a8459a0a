"""`quantize_module` on an image classifier: size, speed, and agreement with the original.

    python benchmarks/vit.py PHOTO...      # needs pillow

It calibrates on random crops of every other photo and scores crops of the rest.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import nybble


def crops(paths: list[Path], count: int) -> torch.Tensor:
    """Random square crops of the photos in turn: [count, 3, 224, 224] in -1..1, as ViT takes them."""
    rng = np.random.default_rng(0)
    photos = [Image.open(path).convert("RGB") for path in paths]
    found = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = min(photo.size) * rng.uniform(0.6, 1)
        left, top = (rng.uniform(0, size - side) for size in photo.size)
        found.append(np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))))
    return torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2) / 127.5 - 1


def seconds(model: torch.nn.Module, image: torch.Tensor) -> float:
    """The time of one forward pass."""
    started = time.perf_counter()
    model(image).logits.cpu()
    return time.perf_counter() - started


def speedup(original: torch.nn.Module, quantized: torch.nn.Module, image: torch.Tensor) -> float:
    """The ratio of the two models' fastest times. They take turns."""
    original_s, quantized_s = [], []
    for _ in range(5):
        original_s.append(seconds(original, image))
        quantized_s.append(seconds(quantized, image))
    return min(original_s) / min(quantized_s)


def log_probabilities(model: torch.nn.Module, batches: Sequence[torch.Tensor]) -> torch.Tensor:
    """[images, classes]."""
    return torch.cat([model(batch).logits for batch in batches]).log_softmax(1)


def saved_megabytes(model: torch.nn.Module) -> float:
    """The size of the file that `save_module` writes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        nybble.save_module(model, path)
        return path.stat().st_size / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--bits", nargs="+", type=int, default=[8, 4, 3, 2])
    parser.add_argument("--scored", type=int, default=48)
    parser.add_argument("--calibration", type=int, default=16, help="crops; 0 for none")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if len(args.photos) < 2:
        parser.error("give at least two photos")
    original = AutoModelForImageClassification.from_pretrained(args.model).to(args.device).eval()
    scored = crops(args.photos[1::2], args.scored).to(args.device).split(4)
    batches = crops(args.photos[::2], args.calibration).to(args.device).split(4) if args.calibration else None
    expected = log_probabilities(original, scored)

    print(f"Original: {sum(t.nbytes for t in original.parameters()) / 1e6:.1f} MB in {original.dtype}\n")
    print("| Bits | MB | Speed for one image | Same top class | KL |\n| --- | --- | --- | --- | --- |")
    for bits in args.bits:
        model = nybble.quantize_module(copy.deepcopy(original), bits, calibration=batches)
        actual = log_probabilities(model, scored)
        agreement = (expected.argmax(1) == actual.argmax(1)).float().mean()
        kl = (expected.exp() * (expected - actual)).sum(1).mean()
        speed = speedup(original, model, scored[0][:1])
        print(f"| {bits} | {saved_megabytes(model):.1f} | {speed:.2f}x | {agreement:.0%} | {kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
