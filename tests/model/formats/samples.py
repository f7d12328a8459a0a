"""Checkpoints in other tools' formats, with random codes, and the weights that they stand for.

The packers follow the formats' descriptions element by element, and share no code with the readers.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble_model.architecture.families import read_layout
from tests.ranks import logits_on_threads

FIXTURES = Path(__file__).parents[3].parent / "shared" / "fixtures"
needs_fixtures = pytest.mark.skipif(not FIXTURES.is_dir(), reason="../shared/fixtures is absent")
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
FLUTE_SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 4}
GPT2_SIZES = {"n_embd": 128, "n_head": 4, "n_layer": 1, "n_positions": 32}
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def stream(values, bits):
    """Each row as a bit stream in int32 words, lowest bit first."""
    flat = (values.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(len(values), -1)
    flat = np.pad(flat, ((0, 0), (0, -flat.shape[1] % 32)))
    return torch.from_numpy(np.packbits(flat, axis=1, bitorder="little").copy().view("<i4"))


def whole_fields(values, bits):
    """As many whole values as fit in each word."""
    count = 32 // bits
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % count)).unflatten(1, (-1, count))
    return (padded << bits * torch.arange(count)).sum(2).int()


def text(string):
    return torch.tensor(list(string.encode()), dtype=torch.uint8)


def affine(n, k, bits, group, *, sym=False, shuffled=False, dtype=torch.float16, lowest_zero=0, size=1.0):
    index = torch.arange(k) // (k if group == -1 else group)
    index = index[torch.randperm(k)] if shuffled else index
    codes, shape = torch.randint(2**bits, (n, k)), (n, int(index.max()) + 1)
    scales = ((torch.rand(shape) + 0.5) * 2 * size / 2**bits / k**0.5).to(dtype)
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(lowest_zero, 2**bits, shape)
    return codes, scales, zeros, index.int(), scales.float()[:, index] * (codes - zeros[:, index])


def gptq(n, k, bits=4, group=64, version=1, borrow=False, **options):
    codes, scales, zeros, index, weights = affine(
        n, k, bits, group, lowest_zero=int(version == 1 and not borrow), **options
    )
    stored = stream(zeros.T - int(version == 1 and not borrow), bits)
    if borrow:
        stored = (stored.long() - stream(torch.ones_like(zeros.T), bits)).int()
    return {"qweight": stream(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": index}, weights


def awq(n, k, group=64, gemv=False):
    codes, scales, zeros, _, weights = affine(n, k, 4, group)
    if gemv:
        extra = (0, -scales.shape[1] % (8 * {32: 4, 64: 2}.get(group, 1)))
        scales, zeros = (torch.nn.functional.pad(part, extra) for part in (scales, zeros))
        return {"qweight": stream(codes, 4), "qzeros": stream(zeros, 4), "scales": scales}, weights
    order = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"qweight": stream(codes[order].T, 4), "qzeros": stream(zeros[order].T, 4), "scales": scales.T}, weights


def compressed(n, k, bits=4, group=64, pack=stream, **options):
    codes, scales, zeros, index, weights = affine(n, k, bits, group, **options)
    if pack:
        fields = {"weight_packed": pack(codes, bits), "weight_zero_point": pack(zeros.T, bits).T}
    else:
        signed = ((part - 2 ** (bits - 1)).to(torch.int8) for part in (codes, zeros))
        fields = dict(zip(("weight", "weight_zero_point"), signed, strict=True))
    if options.get("sym"):
        del fields["weight_zero_point"]
    if options.get("shuffled"):
        fields["weight_g_idx"] = index
    return fields | {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}, weights


def fp8(n, k, block, name="weight_scale", size=1.0):
    rows, columns = block[0] or n, block[1] or k
    values = (100 * torch.randn(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = ((torch.rand(-(-n // rows), -(-k // columns)) + 0.5) * size / 100 / k**0.5).bfloat16()
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    return {"weight": values, name: scales.flatten() if block == (0, 0) else scales}, values.float() * spread


def fp4_codes(n, k):
    """Two codes in each byte, and their values: a sign, two bits of exponent and one of mantissa."""
    codes = torch.randint(16, (n, k))
    exponents, mantissas = codes >> 1 & 3, codes & 1
    magnitudes = torch.where(exponents == 0, mantissas / 2, (1 + mantissas / 2) * 2.0 ** (exponents - 1))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.where(codes < 8, magnitudes, -magnitudes)


def mxfp4(n, k, exponents=(-7, -4)):
    packed, values = fp4_codes(n, k)
    powers = torch.randint(exponents[0], exponents[1] + 1, (n, k // 32))
    weights = values * (2.0**powers).repeat_interleave(32, 1)
    return {"weight_packed": packed, "weight_scale": (powers + 127).byte()}, weights


def nvfp4(n, k, modelopt=False, size=1.0):
    """Each call draws another global scale."""
    packed, values = fp4_codes(n, k)
    scales = (64 + 384 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
    factor = (torch.rand(()) + 0.5) * size / 750 / k**0.5
    weights = values * scales.float().repeat_interleave(16, 1) * factor
    if modelopt:
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor + 1}, weights
    return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}, weights


def hqq_slabs(codes, bits):
    width, count = (3, 10) if bits == 3 else (min(8, bits), 8 // bits) if bits <= 4 else (8, 1)
    slabs = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % count)).chunk(count)
    packed = sum(slab << width * (count - 1 - place) for place, slab in enumerate(slabs))
    return packed.to(torch.int32 if bits == 3 else torch.uint8), "3bit_32" if bits == 3 else f"{width}bit_u8"


def hqq_entry(n, k, bits=4, group=64, axis=1, as_float=False):
    """As the hqq library pickles it."""
    codes = torch.randint(2**bits, (n * k // group, group) if axis else (group, n * k // group))
    per_group = codes.amax(axis, keepdim=True).shape
    scale = ((torch.rand(per_group) + 0.5) * 2 / 2**bits / k**0.5).half()
    zero = ((torch.rand(per_group) / 2 + 0.25) * (2**bits - 1)).half()
    packed, packing = hqq_slabs(codes, bits)
    settings = {"nbits": bits, "group_size": group, "axis": axis, "shape": torch.Size([n, k]), "packing": packing}
    entry = {"W_q": packed.view(torch.float16) if as_float else packed, "scale": scale, "zero": zero}
    return entry | settings | {"view_as_float": as_float}, ((codes - zero.float()) * scale.float()).view(n, k)


def hqq(n, k, **options):
    entry, weights = hqq_entry(n, k, **options)
    entry |= {name: torch.tensor(entry[name], dtype=torch.int32) for name in ("nbits", "group_size", "axis")}
    entry["view_as_float"] = torch.tensor(entry["view_as_float"], dtype=torch.uint8)
    return entry | {"shape": torch.tensor([n, k]), "packing": text(entry["packing"])}, weights


def bnb(n, k, kind="nf4", block=64, double=False, storage=torch.uint8):
    codes, table, count = torch.randint(16, (n * k,)), torch.rand(16) * 2 - 1, -(-n * k // block)
    absmax, state = (torch.rand(count) + 0.5) * 2 / k**0.5, {"quant_type": kind, "blocksize": block, "shape": [n, k]}
    fields = {"weight.quant_map": table, "weight.absmax": absmax}
    if double:
        inner, grid, outer = torch.randint(256, (count,)), torch.linspace(-1, 1, 256), torch.rand(-(-count // 256)) / 20
        absmax = grid[inner] * outer.repeat_interleave(256)[:count] + 0.15
        state |= {"nested_blocksize": 256, "nested_offset": 0.15}
        fields |= {"weight.absmax": inner.byte(), "weight.nested_quant_map": grid, "weight.nested_absmax": outer}
    pairs = torch.nn.functional.pad(codes, (0, n * k % 2)).view(-1, 2)
    fields["weight"] = (16 * pairs[:, 0] + pairs[:, 1]).byte().view(storage)[:, None]
    fields[f"weight.quant_state.bitsandbytes__{kind}"] = text(json.dumps(state))
    return fields, (table[codes] * absmax.repeat_interleave(block)[: n * k]).view(n, k)


def bnb_int8(n, k):
    values, largest = torch.randint(-127, 128, (n, k)), (torch.rand(n) + 0.5) * 2 / k**0.5
    return {"weight": values.to(torch.int8), "SCB": largest}, values * largest[:, None] / 127


def flute(codes, bits, tile):
    """[N, K / 2] codes of pairs -> int16 [N * bits / 16, K]."""
    n, per_word = len(codes), 16 if bits == 3 else 16 // bits
    words = np.zeros((n * bits // 16, codes.shape[1]), dtype="<u4")
    for output, row in enumerate(codes.numpy().astype("<u4")):
        block, j, c = output // (per_word * tile), output // tile % per_word, output % tile
        three = 32 * block + c, n // 16 + 64 * block + c, n // 16 + 64 * block + c + 32
        if bits != 3:
            words[block * tile + c] |= row << 2 * bits * j
        elif j < 15:
            words[three[j % 3]] |= row << 6 * (j // 3)
        else:
            for place, word in enumerate(three):
                words[word] |= (row >> 2 * place & 3) << 30
    return torch.from_numpy(words.view("<i2"))


def higgs(n, k, bits=4, p=2, group=64, hadamard=128, tile=32, dtype=torch.float16):
    width, generator = k + -k % hadamard, torch.Generator().manual_seed(0)
    singles = torch.randn(2**bits, generator=generator)
    grid = torch.randn(4**bits, 2, generator=generator) if p == 2 else torch.cartesian_prod(singles, singles)
    if p == 2:
        grid[0] = torch.tensor([-2.5, 0.18])
    grid, codes = grid.to(dtype), torch.randint(4**bits, (n, width // 2), dtype=torch.int32)
    scales = ((torch.rand(n, width // group) + 0.5) / k**0.5).to(dtype)
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(hadamard)] for i in range(hadamard)])
    rotated = grid.float()[codes].flatten(1) * scales.float().repeat_interleave(group, 1)
    weights = (rotated.view(-1, hadamard) @ signs / hadamard**0.5).view(n, width)[:, :k]
    tables2 = grid.view(2**bits, 2**bits, 2).view(torch.float16)
    return {"weight": flute(codes, bits, tile), "scales": scales, "tables2": tables2}, weights


def gptq_settings(bits=4, group=64, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False} | more


def awq_settings(group=64, **more):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True} | more


def ct_group(targets=("Linear",), **weights):
    usual = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    return {"targets": targets, "weights": usual | weights}


def ct_settings(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": ct_group(**weights)}, "ignore": ["lm_head"]}


def hqq_settings(bits=4, group=64, axis=1):
    own = {"nbits": bits, "group_size": group, "axis": axis}
    return {"quant_method": "hqq", "quant_config": {"weight_quant_params": own}}


def higgs_settings(bits=4, p=2, group=64, hadamard=128, template=None):
    """`write_sample` fills in the template's id for each module."""
    tuning = {"template_id": (16 if bits == 4 else 4) if template is None else template}
    sizes = {"bits": bits, "p": p, "group_size": group, "hadamard_size": hadamard}
    return {"quant_method": "higgs", **sizes, "tune_metadata": tuning}


def write_config(folder, settings, family="llama", **sizes):
    folder.mkdir(exist_ok=True)
    config = {"model_type": family, "vocab_size": 96, "num_hidden_layers": 1, "dtype": "float16"} | SIZES | sizes
    layout = read_layout(config)
    if settings and "tune_metadata" in settings:
        modules = (module for layer in layout.parts()[:-1] for module in layout.matrices(layer))
        settings = settings | {"tune_metadata": dict.fromkeys(modules, settings["tune_metadata"])}
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return layout


def write_sample(folder, settings, make, special=None, family="llama", **sizes):
    """`make(n, k)` packs each block's matrices, or for those in `special`, that entry does; None leaves one dense.

    Returns every matrix's true weights.
    """
    torch.manual_seed(0)
    layout, tensors, truth = write_config(folder, settings, family, **sizes), {}, {}
    for part in layout.parts():
        tensors |= {
            name: (1 - name.endswith("bias") + torch.randn(n) / 5).half() for name, n in layout.vectors(part).items()
        }
        for module, (n, k) in layout.matrices(part).items():
            if own := (special or {}).get(module, None if part is None else make):
                fields, truth[module] = own(n, k)
            else:
                fields = {"weight": (torch.randn(n, k) / k**0.5).half()}
                truth[module] = fields["weight"].float()
            tensors |= {f"{module}.{field}": tensor for field, tensor in fields.items()}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return truth


def edit_tensors(folder, change):
    """`change` maps the tensors to those to replace. None removes one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= change(tensors)
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors"
    )


def logprobs(checkpoint, ids, tensor_size=1, *, int8=False):
    """[len(ids), vocab], from one stage."""
    return logits_on_threads(checkpoint, tensor_size, [0, checkpoint.spec.num_layers], ids, int8=int8).log_softmax(-1)
