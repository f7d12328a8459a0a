"""Compiles the back end's launches for a GPU that is not there, and reads the binaries.

`python -m tests.kernels.triton.binaries 80 89 90` prints one JSON line for each kernel of each case.
It replaces Triton's driver, so it needs a process of its own.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from nybble_kernels.packing import ceil_div, packed_bytes
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.weights import AffineWeight, DenseWeight
from tests.builders import make_batch

FP16, BF16 = torch.float16, torch.bfloat16


class AbsentGPU:
    """A driver that knows only its architecture. That doubles as the device's index, which keys the JIT's cache."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def compile_instead_of_launching():
    """Returns the list to which every launch from now on adds its binary and keyword arguments."""
    launches = []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        launches.append((run(self, *args, grid=grid, warmup=True, **kwargs), kwargs))

    triton.JITFunction.run = compile_only
    return launches


# Tensors are on the meta device, where reading a value on the host raises.
def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def affine(num_outputs, num_inputs, bits, group_size, zeros):
    scales = meta(num_outputs, ceil_div(num_inputs, group_size), dtype=FP16)
    return AffineWeight(
        codes=meta(num_outputs, packed_bytes(num_inputs, bits), dtype=torch.uint8),
        scales=scales,
        zeros=scales if zeros else None,
        bits=bits,
        group_size=group_size,
        num_inputs=num_inputs,
    )


def linear(dtype, bits, group_size, *, zeros=True, shape=(4096, 4096), bias=False, float32=False):
    backend = TritonBackend("meta", dtype=dtype)
    layer = backend.load(affine(*shape, bits, group_size, zeros), meta(shape[0], dtype=dtype) if bias else None)
    for num_tokens in (1, 5, 16, 64, 65, 2048):
        backend.linear(meta(num_tokens, shape[1], dtype=dtype), layer, float32=float32)


def dense(dtype):
    backend = TritonBackend("meta", dtype=dtype)
    layer = backend.load(DenseWeight(meta(512, 256, dtype=dtype)), meta(512, dtype=dtype))
    assert backend.linear(backend.embed(meta(3, dtype=torch.int32), layer), layer, float32=True).dtype == torch.float32


def embed(dtype, bits, group_size):
    backend = TritonBackend("meta", dtype=dtype)
    table = backend.load(affine(1024, 4096, bits, group_size, zeros=True))
    for num_tokens in (1, 5, 16):
        backend.embed(meta(num_tokens, dtype=torch.int32), table)


def attention(dtype, num_heads, num_kv_heads, head_dim):
    backend = TritonBackend("meta", dtype=dtype)
    pages = backend.new_kv_cache(16, num_kv_heads, head_dim)
    widths = [heads * head_dim for heads in (num_heads, num_kv_heads, num_kv_heads)]
    for lengths, window in (([1], None), ([1] * 16, 4096), ([40], None), ([1, 31, 16], 1)):
        batch = make_batch([range(n) for n in lengths], [[0] * 3 * len(lengths)] * len(lengths), device="meta")
        q, k, v = meta(sum(lengths), sum(widths), dtype=dtype).split(widths, dim=1)
        backend.attention(q, k, v, pages, batch, scale=0.1, window=window)


# Every width, tile size and dtype appears, but not every combination: each binary takes a second or two.
CASES = {
    "4-bit fp16": lambda: linear(FP16, 4, 128),
    "4-bit bf16": lambda: linear(BF16, 4, 128),
    "2-bit, no zeros": lambda: linear(FP16, 2, 64, zeros=False),
    "3-bit, groups of 32, ragged": lambda: linear(FP16, 3, 32, shape=(1001, 576), bias=True),
    "5-bit": lambda: linear(BF16, 5, 128),
    "6-bit head": lambda: linear(BF16, 6, 128, shape=(152064, 5120), float32=True),
    "8-bit, one group": lambda: linear(FP16, 8, 4096, zeros=False),
    "dense": lambda: dense(BF16),
    "embed 8-bit": lambda: embed(FP16, 8, 128),
    "embed 5-bit": lambda: embed(BF16, 5, 32),
    "attention 16": lambda: attention(FP16, 4, 4, 16),
    "attention 80": lambda: attention(FP16, 9, 3, 80),
    "attention 128": lambda: attention(BF16, 28, 4, 128),
    "attention 256": lambda: attention(BF16, 8, 4, 256),
}


def read_binary(kernel, tool, *flags):
    """The output of one of the programs that ship with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, *flags, file.name], text=True, stderr=subprocess.PIPE)


def main_loop(sass):
    """The opcodes of the shortest loop around a tensor-core instruction."""
    opcodes, labels, loops = [], {}, []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)", line):
            opcodes.append(instruction[1])
            if (target := re.search(r"BRA.*(\.L_x_\d+)", line)) and target[1] in labels:
                loops.append(opcodes[labels[target[1]] :])
    multiplying = [loop for loop in loops if any(op.startswith(("HMMA", "HGMMA")) for op in loop)]
    return min(multiplying, key=len, default=[])


def describe(kernel, settings):
    tools = triton.knobs.nvidia
    usage = dict(re.findall(r"(REG|STACK):(\d+)", read_binary(kernel, tools.cuobjdump, "-res-usage")))
    multiplies = kernel.name in ("_matmul", "_attend")  # the disassembler is slow to start, so skip the others
    loop = main_loop(read_binary(kernel, tools.nvdisasm, "-c", "-ndf")) if multiplies else []
    facts = {"kernel": kernel.name}
    if kernel.name == "_matmul":
        threads, weights = 32 * settings["num_warps"], settings["BLOCK_N"] * settings["TILE"]
        facts["form"] = "small batch" if settings["SCALE_AFTER"] else "prefill"
        facts["instructions_per_weight"] = round(len(loop) * threads / weights, 1)
    return facts | {
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),  # where spills show
        "shared_bytes": kernel.metadata.shared,
        "atomics": re.findall(r"\s(?:atom|red)\.\S+", kernel.asm["ptx"]),
        "loop_opcodes": sorted(set(loop)),
    }


def main(archs):
    launches = compile_instead_of_launching()
    for arch in archs:
        triton.runtime.driver.set_active(AbsentGPU(arch))
        for name, case in CASES.items():
            launches.clear()
            case()
            for kernel, settings in {kernel.hash: (kernel, settings) for kernel, settings in launches}.values():
                print(json.dumps({"arch": arch, "case": name} | describe(kernel, settings)), flush=True)


if __name__ == "__main__":
    main([int(arch) for arch in sys.argv[1:]])
