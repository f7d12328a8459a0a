"""A file that is damaged, cut, incomplete or unsupported gets an error that says so."""

import random
import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.storage.hub import resolve_model
from nybble_model.text.tokenizer import Tokenizer
from tests.model.gguf.files import CHAT_FILE, changed, contents
from tests.model.gguf.make_fixtures import FIXTURES

WHOLE = (FIXTURES / "olmoe.gguf").read_bytes()
HEADER_BYTES = WHOLE.rindex(b".weight") + 40
SECOND_PART = CHAT_FILE.with_name(CHAT_FILE.name.replace("00001-of", "00002-of"))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    for length in [0, 3, 23, *range(24, len(WHOLE) - 32, 211)]:
        path = tmp_path / f"{length}.gguf"
        path.write_bytes(WHOLE[:length])
        with pytest.raises(NybbleError, match="is cut short"):
            resolve_model(path, takes_gguf=True)


def test_a_damaged_header_is_read_or_refused_and_never_crashes(tmp_path):
    generator = random.Random(0)
    num_refused = 0
    for index in range(150):
        data = bytearray(WHOLE)
        data[generator.randrange(HEADER_BYTES)] = generator.choice([0, 1, 9, 0x7F, 0xFF])
        path = tmp_path / f"{index}.gguf"
        path.write_bytes(data)
        try:
            Checkpoint(resolve_model(path, takes_gguf=True).path)
            Tokenizer(path)
        except NybbleError:
            num_refused += 1
    assert num_refused > 50


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<html>", "is not a GGUF file"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<I", 1), "version 1 of GGUF"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQ", 3, 2**60), "damaged .its header lists"),
    ],
)
def test_another_kind_of_file_is_told_by_its_start(start, message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(start + WHOLE[len(start) :])
    with pytest.raises(NybbleError, match=message):
        nybble.inspect(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (struct.pack("<IIQ", 9, 0, 2**25), "a list of 33554432 values"),
        (struct.pack("<IQ", 8, 2**28), "over 128 MiB"),
        (struct.pack("<IIQQ", 9, 8, 2, 2**28), "over 128 MiB"),
    ],
)
def test_a_length_that_would_take_gigabytes_is_refused(value, message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
    with pytest.raises(NybbleError, match=message):
        nybble.inspect(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "bert"}, {}, "architecture 'bert', which is not supported"),
        ({"general.type": "adapter"}, {}, "holds no model: its type is 'adapter'"),
        ({"olmoe.attention.causal": False}, {}, "sets attention.causal to False"),
        ({"olmoe.rope.scaling.type": "other"}, {}, "sets rope.scaling.type to 'other'"),
        ({"olmoe.block_count": ...}, {}, "lacks block_count"),
        ({"olmoe.expert_used_count": 9}, {}, r"derived from \S+olmoe.gguf sets num_experts_per_tok to 9"),
        ({"olmoe.feed_forward_length": 64}, {}, r"ffn_gate_exps.weight .* \[3, 32, 32\], but .* \[3, 64, 32\]"),
        ({}, {"blk.0.attn_q.weight": ...}, "lacks the tensor blk.0.attn_q.weight"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "holds the tensor 'blk.0.attn_q.scale'"),
        ({}, {"blk.1.attn_norm.weight": np.ones(32, np.float32)}, "holds the tensor 'blk.1.attn_norm.weight'"),
        ({}, {"output.weight": (np.zeros((48, 40), np.uint8), GGMLQuantizationType.Q8_1)}, "has the type Q8_1"),
    ],
)
def test_what_nybble_would_compute_wrongly_is_refused_by_name(metadata, tensors, message, tmp_path):
    with pytest.raises(NybbleError, match=message):
        nybble.inspect(changed("olmoe", tmp_path, metadata, tensors))


@pytest.mark.parametrize(("type_id", "name"), [(16, "IQ2_XXS"), (153, "IQ2_KT"), (999, "number 999")])
def test_other_block_types_are_named(type_id, name, tmp_path):
    shutil.copy(SECOND_PART, tmp_path)
    data = bytearray(CHAT_FILE.read_bytes())
    struct.pack_into("<I", data, data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8, type_id)
    (tmp_path / CHAT_FILE.name).write_bytes(data)
    with pytest.raises(NybbleError, match=f"token_embd.weight .* has the type {name},"):
        nybble.inspect(tmp_path)


def test_a_scale_that_is_no_number_is_refused_when_it_is_read(tmp_path):
    data, raw_type = contents("olmoe")[1]["blk.0.attn_v.weight"]
    data[5, :2] = 0xFF
    checkpoint = Checkpoint(changed("olmoe", tmp_path, tensors={"blk.0.attn_v.weight": (data, raw_type)}))
    with pytest.raises(NybbleError, match="v_proj is damaged"):
        checkpoint.matrices["model.layers.0.self_attn.v_proj"].read()


def test_a_file_that_changes_after_it_was_opened_is_noticed(tmp_path):
    path = changed("olmoe", tmp_path)
    checkpoint = Checkpoint(path)
    path.write_bytes(WHOLE[:100])
    with pytest.raises(NybbleError, match="changed while it was being read"):
        checkpoint.matrices["lm_head"].read()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m-00001-of-00002.gguf": CHAT_FILE}, "m-00002-of-00002.gguf is missing"),
        ({"m-00002-of-00002.gguf": SECOND_PART}, "m-00001-of-00002.gguf is missing"),
        ({"m.gguf": CHAT_FILE}, "is part 1 of 2 of a model, against what its name says"),
        ({"m-00001-of-00002.gguf": SECOND_PART, "m-00002-of-00002.gguf": CHAT_FILE}, "is part 2 of 2"),
    ],
)
def test_a_split_model_needs_all_its_parts_under_their_names(files, message, tmp_path):
    for name, source in files.items():
        shutil.copy(source, tmp_path / name)
    with pytest.raises(NybbleError, match=message):
        nybble.inspect(tmp_path / min(files))
