"""The flags that several commands share."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nybble_model import compute
from nybble_model.errors import NybbleError

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hugging Face Hub id.")]
Output = Annotated[Path, Option("--output", "-o", help="The folder to write. It must be absent or empty.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub model.")]
Device = Annotated[compute.Device, Option(help="auto: a GPU if there is one.")]

Bits = Annotated[
    str,
    Option(metavar="none|2..8", help="Quantize a dense model at load, without calibration. The result is cached."),
]
Tokenizer = Annotated[str | None, Option(help="A folder or Hub id to take the tokenizer from.")]
ChatTemplate = Annotated[Path | None, Option(help="A Jinja file to use as the chat template.")]
Backend = Annotated[compute.BackendName, Option(help="auto: triton on a GPU, otherwise cpu.")]
Dtype = Annotated[compute.Dtype, Option(help="Of the KV cache, and on a GPU of the activations too.")]
KvCacheDtype = Annotated[compute.KvCacheDtype, Option(help="int8 nearly halves the KV cache. auto: as --dtype.")]
Activations = Annotated[compute.Activations, Option(help="Inputs of packed layers. auto: int8 on a CPU.")]
Threads = Annotated[
    int | None, Option(help="Compute threads of each rank. Default: the cores that this process may use.")
]
MaxModelLen = Annotated[int | None, Option(help="The context. Default: the model's own, or the longest that fits.")]
TensorSize = Annotated[int | None, Option("--tensor-parallel-size", "-tp", help="Ranks that share each layer.")]
PipelineSize = Annotated[int | None, Option("--pipeline-parallel-size", "-pp", help="Stages that take whole layers.")]
Verify = Annotated[bool, Option(help="Check a nybble checkpoint's checksums and probe before using it.")]


def parse_bits(bits: str) -> float | None:
    with contextlib.suppress(ValueError):
        if 2 <= float(bits) <= 8:
            return float(bits)
    if bits != "none":
        raise NybbleError(f"--bits cannot be {bits!r}.", "Use a number from 2 to 8, such as 4 or 4.5, or none.")
    return None
