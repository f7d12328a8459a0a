"""Executes inline assembly in numpy, for the interpreter, which cannot. Written from the PTX ISA's definitions."""

import ctypes
import re

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

FLOATS = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}


def lop3(a, b, c, truth):
    c = np.uint32(c)  # which may be an immediate
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if truth >> i & 1]
    return np.bitwise_or.reduce(terms)


def prmt(a, b, selectors):
    a, b, selectors = (np.uint32(x) for x in np.broadcast_arrays(a, b, selectors))
    source = np.stack([a, b], axis=1).view(np.uint8)
    nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(source, nibbles & 7, axis=1)
    signs = (chosen.view(np.int8) >> 7).view(np.uint8)
    return np.where(nibbles & 8, signs, chosen).view(np.uint32)[:, 0]


def fma(dtype, *registers):
    a, b, c = (torch.from_numpy(r.view(np.int16)).view(dtype).double() for r in registers)
    return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)


def load(addresses, ctype):
    distinct, where = np.unique(addresses, return_inverse=True)
    return np.array([ctype.from_address(int(address)).value for address in distinct], dtype=ctype)[where]


class Machine:
    """One thread for each register's worth of elements. Named registers last from one block to the next."""

    def __init__(self):
        self.opcodes = set()
        self.registers = {"%lanemask_lt": np.uint32(0x7), "%lanemask_gt": np.uint32(0xFFFFFFF0)}  # those of lane 3

    def execute(self, opcode, *x):
        self.opcodes.add(opcode)
        match opcode:
            case "mov.b32" | "mov.b64":
                return x[0]
            case "shr.b32":
                return x[0] >> x[1]
            case "shl.b32":
                return x[0] << x[1]
            case "lop3.b32":
                return lop3(*x)
            case "prmt.b32":
                return prmt(*x)
            case "mad.wide.u32":
                return x[0].astype(np.uint64) * x[1] + x[2]
            case "ld.global.nc.b32":
                return load(x[0], ctypes.c_uint32)
            case "ld.global.nc.b16":
                return load(x[0], ctypes.c_uint16)
        return fma(FLOATS[opcode], *x)

    def inline_asm_elementwise(self, asm, constraints, args, dtype, is_pure, pack):
        asm, pack = (getattr(value, "value", value) for value in (asm, pack))
        arrays = np.broadcast_arrays(*(arg.handle.data for arg in args))
        output, *inputs = ({"h": np.uint16, "r": np.uint32, "l": np.uint64}[c[-1]] for c in constraints.split(","))
        for i, (array, register) in enumerate(zip(arrays, inputs, strict=True), start=1):
            assert array.itemsize * pack == np.dtype(register).itemsize
            self.registers[f"${i}"] = array.flatten().view(register)
        for statement in asm.strip("{} ;").split(";"):
            opcode, target, *sources = re.findall(r"[\w.$%]+", statement)
            if opcode != ".reg":
                values = [int(s, 0) if s[0].isdigit() else self.registers[s] for s in sources]
                self.registers[target] = self.execute(opcode, *values)
        shape = arrays[0].shape
        data = np.atleast_1d(self.registers["$0"]).astype(output).view(dtype.name).reshape(shape)
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(shape)))
