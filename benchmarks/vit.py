"""`quantize_module` on an image classifier: size, speed, and agreement with the original.

    python benchmarks/vit.py PHOTO...      # needs pillow

It calibrates on random crops of every other photo and scores crops of the rest.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import nybble


def crops(paths: list[Path], count: int) -> torch.Tensor:
    """[count, 3, 224, 224] in -1..1, as ViT takes them."""
    rng, photos, found = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in paths], []
    for photo in (photos[i % len(photos)] for i in range(count)):
        side = min(photo.size) * rng.uniform(0.6, 1)
        left, top = (rng.uniform(0, size - side) for size in photo.size)
        found.append(np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))))
    return torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2) / 127.5 - 1


def seconds(model: torch.nn.Module, image: torch.Tensor) -> float:
    started = time.perf_counter()
    model(image).logits.cpu()
    return time.perf_counter() - started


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
    p = torch.cat([original(batch).logits for batch in scored]).log_softmax(1)

    print(f"Original: {sum(t.nbytes for t in original.parameters()) / 1e6:.1f} MB in {original.dtype}\n")
    print("| Bits | MB | Speed for one image | Same top class | KL |\n| --- | --- | --- | --- | --- |")
    for bits in args.bits:
        model = nybble.quantize_module(copy.deepcopy(original), bits, calibration=batches)
        q = torch.cat([model(batch).logits for batch in scored]).log_softmax(1)
        theirs, ours = np.min([[seconds(m, scored[0][:1]) for m in (original, model)] for _ in range(5)], axis=0)
        with tempfile.TemporaryDirectory() as folder:
            nybble.save_module(model, path := Path(folder) / "model.safetensors")
            size = path.stat().st_size / 1e6
        agreement, kl = (p.argmax(1) == q.argmax(1)).float().mean(), (p.exp() * (p - q)).sum(1).mean()
        print(f"| {bits} | {size:.1f} | {theirs / ours:.2f}x | {agreement:.0%} | {kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
