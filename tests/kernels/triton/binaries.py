"""Compiles the back end's launches for a GPU that is not there, and reads the binaries.

    python -m tests.kernels.triton.binaries sm_80 sm_89 sm_90 [--cases sample|every|loops] [--match REGEX]

It prints one JSON line for each binary, and fails if one spills, races or does not fit its card. It replaces Triton's
driver, so it needs a process of its own.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from nybble_kernels.triton import ptx
from nybble_kernels.triton.layout import TILE
from tests.kernels.triton import variants

# The most shared memory that one program may use.
SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}


class AbsentGPU:
    """A driver that knows only its architecture. That doubles as the device's index, which keys the JIT's cache."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if self.arch.startswith("gfx"):
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", int(self.arch.removeprefix("sm_")), 32)


def compile_instead_of_launching():
    """Returns the list to which every launch from now on adds its binary and keyword arguments."""
    launches = []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        launches.append((run(self, *args, grid=grid, warmup=True, **kwargs), kwargs))

    triton.JITFunction.run = compile_only
    return launches


def read_binary(kernel, tool, *flags):
    """The output of one of the programs that ship with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, *flags, file.name], text=True, stderr=subprocess.PIPE)


def main_loop(sass):
    """The instructions of the shortest loop around a tensor-core instruction, without their predicates."""
    instructions, labels, loops = [], {}, []
    for line in sass.splitlines():
        label = re.match(r"(\.L_x_\d+):", line)
        instruction = re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(.*?)\s*;", line)
        if label:
            labels[label[1]] = len(instructions)
        elif instruction:
            instructions.append(instruction[1])
            target = re.search(r"BRA.*(\.L_x_\d+)", line)
            if target and target[1] in labels:
                loops.append(instructions[labels[target[1]] :])
    multiplying = [loop for loop in loops if any(text.startswith(("HMMA", "HGMMA")) for text in loop)]
    return min(multiplying, key=len, default=[])


def count_races(loop):
    """The writes to a register that one of Hopper's asynchronous products is still reading, in two passes of a loop."""
    committed, uncommitted, count = [], set(), 0  # the operands of each group of products in flight
    for text in loop * 2:
        operand = re.match(r"HGMMA\S* R\d+, R(\d+),", text)
        wait = re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text)
        written = re.match(r"\S+ (?:P\w+, )?R(\d+)", text)
        if text.startswith("HGMMA"):
            if operand:
                uncommitted |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in text:
                committed.append(uncommitted)
                uncommitted = set()
        elif wait:
            committed = committed[max(0, len(committed) - int(wait[1], 0)) :]
        elif written:
            count += any(int(written[1]) in registers for registers in (*committed, uncommitted))
    return count


def describe(kernel, settings, *, count):
    facts = {"triton": triton.__version__, "kernel": kernel.name, "shared_bytes": kernel.metadata.shared}
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        registers, stack = (
            re.search(rf"\.{name}:\s+(\d+)", text)[1] for name in ("vgpr_count", "private_segment_fixed_size")
        )
    else:
        text, usage = kernel.asm["ptx"], read_binary(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
        registers, stack = (re.search(rf"{name}:(\d+)", usage)[1] for name in ("REG", "STACK"))
    is_counted = count and kernel.name in ("_matmul", "_grouped_matmul")
    if is_counted or "wgmma.mma" in text:
        loop = main_loop(read_binary(kernel, triton.knobs.nvidia.nvdisasm, "-c", "-ndf"))
        facts["races"] = count_races(loop)
    if is_counted:
        threads, weights = 32 * settings["num_warps"], settings["BLOCK_N"] * TILE
        facts["instructions_per_weight"] = round(len(loop) * threads / weights, 2)
        facts["loop_opcodes"] = sorted({instruction.split()[0] for instruction in loop})
    return facts | {
        "registers": int(registers),
        "stack_bytes": int(stack),  # where spills show
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", text)),
        "atomics": re.findall(r"\s(?:atom|red)\.\S+|\w+_atomic_\w+", text),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("archs", nargs="+", choices=SHARED_KIB)
    parser.add_argument("--cases", choices=["sample", "every", "loops"], default="sample")
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every Nth case from I")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    args = parser.parse_args()
    if len({arch.startswith("gfx") for arch in args.archs}) > 1:
        parser.error("AMD needs a run of its own")
    ptx.ENABLED = tl.constexpr(args.archs[0].startswith("sm_"))

    cases = {"sample": lambda: variants.sample(args.seed), "every": variants.every, "loops": variants.decode_loops}
    chosen = [(name, call) for name, call in cases[args.cases]().items() if re.search(args.match, name)]
    launches, seen, misfits = compile_instead_of_launching(), set(), []
    for arch in args.archs:
        triton.runtime.driver.set_active(AbsentGPU(arch))
        for name, call in chosen[args.share[0] :: args.share[1]]:
            launches.clear()
            call()
            for kernel, settings in launches:
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    facts = {"arch": arch, "case": name} | describe(kernel, settings, count=args.cases == "loops")
                    print(json.dumps(facts), flush=True)
                    if facts["stack_bytes"] or facts.get("races") or facts["shared_bytes"] > SHARED_KIB[arch] * 1024:
                        misfits.append(json.dumps(facts))
    if misfits:
        sys.exit("These spill, race or do not fit:\n" + "\n".join(misfits))


if __name__ == "__main__":
    main()
