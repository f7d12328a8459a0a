"""Times greedy decoding of a whole model: nybble at 4 bits beside transformers at 16."""

import gc
import time
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import harness
import torch
import transformers
from random_model import RandomCheckpoint
from torch import Tensor

from nybble_kernels.backend import Backend, Draw
from nybble_kernels.batch import Batch, make_batch
from nybble_kernels.doctor.inputs import shuffled_tables
from nybble_kernels.doctor.shapes import MODELS, ModelShape
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import Shard

SHAPES = {**MODELS, "toy": ModelShape(256, 512, 4, 2, 2, 1024)}
NUM_RUNS = 4  # the fastest counts; the first compiles and the second may record graphs
GREEDY = Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def copy_step(step: Batch, buffers: Batch) -> None:
    """Write a decode step's indices to the captured buffers. The block tables are the same in every step."""
    buffers.positions.copy_(step.positions)
    buffers.seq_starts.copy_(step.seq_starts)  # capturing may have overwritten this and the next
    buffers.logit_rows.copy_(step.logit_rows)
    buffers.page_tables[0].slots.copy_(step.page_tables[0].slots)


def time_nybble(ops: Backend[Any], config: Any, args: Namespace) -> tuple[float, int]:
    """The seconds of a step, and the bytes of weights that it reads."""
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        checkpoint = RandomCheckpoint(Path(folder))
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    positions = range(args.prompt, args.prompt + args.steps)
    tables, num_blocks = shuffled_tables([positions.stop] * args.batch)
    caches = decoder.new_kv_caches([num_blocks])

    def decode_step(position: int) -> Batch:
        return make_batch([range(position, position + 1)] * args.batch, tables, device=ops.device)

    buffers = decode_step(0)
    steps = [decode_step(position) for position in positions]
    replay = ops.capture(lambda batch: decoder(batch, caches), buffers)
    size = buffers.size
    for table in tables:  # the prompts
        decoder(make_batch([range(args.prompt)], [table], device=ops.device), caches)

    def run() -> float:
        tokens = [0] * args.batch
        start_s = now(ops.device)
        for step in steps:
            copy_step(step, buffers)
            buffers.token_ids.copy_(torch.tensor(tokens, dtype=torch.int32))
            tokens = ops.sample(replay(size), [GREEDY] * args.batch)
            assert min(tokens) >= 0, "the logits are not finite"
        return (now(ops.device) - start_s) / len(steps)

    embedding_bytes = checkpoint.matrices[checkpoint.layout.names.embedding].weight.nbytes
    return min(run() for _ in range(NUM_RUNS)), decoder.nbytes - embedding_bytes


def time_transformers(model: Any, args: Namespace, **settings: str) -> float:
    """The seconds of a step of `generate`, from the end of the prompt's step on."""
    prompt = torch.ones(args.batch, args.prompt, dtype=torch.long, device=model.device)

    def run() -> float:
        starts: list[float] = []

        def note_start(_: Tensor, scores: Tensor) -> Tensor:
            if not starts:
                starts.append(now(model.device))
            return scores

        output = model.generate(
            prompt, max_new_tokens=args.steps + 1, do_sample=False, logits_processor=[note_start], **settings
        )
        assert output.shape[1] == args.prompt + args.steps + 1
        return (now(model.device) - starts[0]) / int(args.steps)

    return min(run() for _ in range(NUM_RUNS))


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--model", choices=SHAPES, default="7b", help="the shape of a Llama with random weights")
    parser.add_argument("--batch", type=harness.positive, default=1, help="sequences")
    parser.add_argument("--prompt", type=harness.positive, default=128, help="tokens before the first timed step")
    parser.add_argument("--steps", type=harness.positive, default=128, help="timed steps")
    args = parser.parse_args()
    ops, bandwidth = harness.start(args)
    dtype = getattr(torch, args.dtype)
    length = args.prompt + args.steps + 1
    config = transformers.LlamaConfig(**SHAPES[args.model]._asdict(), max_position_embeddings=length, eos_token_id=None)
    kv_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize
    kv_bytes = args.batch * (args.prompt + args.steps / 2) * kv_per_token  # in the mean step

    def show(name: str, seconds: float, weights_bytes: int, note: str = "") -> None:
        rate = (weights_bytes + kv_bytes) / seconds
        figures = f"{seconds * 1e3:9.2f}{args.batch / seconds:10.1f}{rate / 1e9:9.1f}{rate / bandwidth:11.0%}"
        print(f"{name:36}{figures}{note}", flush=True)

    print(f"{args.model}, batch {args.batch}, transformers {transformers.__version__} in {args.dtype}\n")
    print(f"{'':36}{'ms/step':>9}{'tokens/s':>10}{'GB/s':>9}{'bandwidth':>11}")
    show("nybble, 4 bits", *time_nybble(ops, config, args), "  H100 target: 70%")
    gc.collect()  # at 32B the two models do not fit in one card
    try:
        with ops.device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        weights_bytes = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
        show("transformers", time_transformers(model, args), weights_bytes)
        # On a GPU this makes `generate` compile the step and replay it as a CUDA graph.
        show("transformers, static cache", time_transformers(model, args, cache_implementation="static"), weights_bytes)
    except torch.OutOfMemoryError:
        print(f"transformers ran out of memory in {args.dtype}")


if __name__ == "__main__":
    main()
