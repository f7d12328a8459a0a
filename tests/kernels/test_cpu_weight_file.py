"""Weights in a mapped file: the same bits as in memory, and none from a damaged byte."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nybble_kernels.cpu import weight_writer
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.mapped_weights import MappedWeights
from nybble_kernels.cpu.weight_file import DamagedFileError, WeightFile, checksums_of
from nybble_kernels.cpu.weight_writer import WeightWriter
from tests.builders import randn
from tests.kernels.test_cpu_experts import KINDS, NUM_EXPERTS, uneven_routes, width_for

HEIGHT = 21  # of an expert, which is then padded


def repair(repairs, expert, restore):
    repairs.append(expert)
    restore()


def read_experts(source, experts):
    source.reads.append(experts)
    rows = slice(experts.start * HEIGHT, experts.stop * HEIGHT)
    return source.weight.rows(rows), source.bias[rows]


class Model:
    """A layer and a stack of experts, both with a bias."""

    def __init__(self, ops, path, kind="affine"):
        self.ops, self.path = ops, path
        weight, bias = KINDS[kind](NUM_EXPERTS * HEIGHT, width_for(kind)), randn(NUM_EXPERTS * HEIGHT)
        self.x = randn(5, width_for(kind))
        self.reads, self.repairs = [], []
        self.source = SimpleNamespace(weight=weight, bias=bias, reads=self.reads)
        self.read = partial(read_experts, self.source)
        self.expected = self.run(self.load())
        self.reads.clear()
        with path.open("w+b") as file:
            writer = WeightWriter(ops, file, lambda _: None)
            with ops.loading_from(writer):
                self.load()
            writer.finish("key")

    def load(self):
        (layer,) = self.ops.load_named("layer", lambda: [self.read(range(2))])
        return layer, self.ops.load_named_experts("stack", self.read, NUM_EXPERTS, is_routed=True)

    def map(self, reads_ahead=False):
        with self.path.open("rb") as opened:
            file = WeightFile(opened, "key", huge_pages=not reads_ahead)
        file.check(self.ops)
        self.weights = MappedWeights(self.ops, file, partial(repair, self.repairs), reads_ahead=reads_ahead)
        with self.ops.loading_from(self.weights):
            return self.load()

    def run(self, loaded):
        layer, experts = loaded
        return torch.cat([self.ops.linear(self.x, layer), self.ops.expert_linear(self.x, experts, uneven_routes(5))], 1)

    def flip(self, offset):
        with self.path.open("r+b") as file:
            byte = self.path.read_bytes()[offset]
            file.seek(offset)
            file.write(bytes([byte ^ 16]))

    def start_of(self, expert):
        span = self.weights.file.index.layers["stack"][0].panels
        return span.offset + expert * span.block_bytes


@pytest.fixture
def model(tmp_path):
    return Model(CpuBackend(num_threads=2), tmp_path / "file")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_weight_gives_the_same_bits_from_a_file_that_was_written_in_pieces(
    native, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(weight_writer, "_EXPERT_CHUNK_BYTES", 12_000)
    model = Model(CpuBackend(num_threads=2, native=native), tmp_path / "file", kind)
    assert max(map(len, model.reads)) < NUM_EXPERTS
    model.reads.clear()
    for reads_ahead in (False, True):
        assert torch.equal(model.run(model.map(reads_ahead)), model.expected)
    assert model.reads == model.repairs == []


def test_a_checksum_changes_with_any_bit_and_with_the_order_of_words(model):
    data = torch.randint(256, (200,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = data.repeat(8 * len(data), 1)
    for bit, variant in enumerate(variants):
        variant[bit // 8] ^= 1 << bit % 8
    swapped = [data.roll(8), data.roll(64), torch.cat([data[64:128], data[:64], data[128:]])]
    blocks = torch.cat([data, variants.flatten(), *swapped])
    assert len(set(checksums_of(model.ops, blocks, len(data)))) == len(blocks) // len(data)


def test_no_flipped_bit_reaches_an_answer(model):
    sound = model.path.read_bytes()
    num_refused = 0
    for offset in [*random.Random(0).sample(range(len(sound)), 100), *range(len(sound) - 45, len(sound))]:
        model.path.write_bytes(sound)
        model.flip(offset)
        try:
            assert torch.equal(model.run(model.map()), model.expected)
        except DamagedFileError:
            num_refused += 1
    assert num_refused > 45 and len(model.repairs) > 20


def test_an_expert_is_checked_only_once_it_is_chosen_and_is_then_restored_in_the_file(model):
    model.map()
    sound = model.path.read_bytes()
    model.flip(model.start_of(0))  # which no token chooses
    model.flip(model.start_of(4))
    assert torch.equal(model.run(model.map()), model.expected)
    assert model.repairs == ["expert 4 of stack"]
    model.flip(model.start_of(0))
    assert model.path.read_bytes() == sound


def test_an_expert_that_the_source_cannot_restore_fails_every_step_that_chooses_it(model):
    loaded = model.map()
    model.flip(model.start_of(4))
    model.source.weight = KINDS["affine"](*model.source.weight.shape, seed=9)
    for _ in range(2):
        with pytest.raises(DamagedFileError, match="other bytes"):
            model.run(loaded)


def test_a_write_to_a_mapped_file_has_it_checked_again(model):
    loaded = model.map()
    model.run(loaded)
    model.flip(model.start_of(4))
    model.weights.recheck_if_written()
    assert torch.equal(model.run(loaded), model.expected) and len(model.repairs) == 1
    model.flip(0)
    with pytest.raises(DamagedFileError, match="layer does not match"):
        model.weights.recheck_if_written()
    model.path.write_bytes(b"")
    with pytest.raises(DamagedFileError, match="size has changed"):
        model.weights.recheck_if_written()


@pytest.mark.parametrize("change", [lambda data: b"", lambda data: data[:-1], lambda data: data[64:]])
def test_a_file_that_lacks_bytes_is_refused(model, change):
    model.path.write_bytes(change(model.path.read_bytes()))
    with pytest.raises(DamagedFileError):
        model.map()
