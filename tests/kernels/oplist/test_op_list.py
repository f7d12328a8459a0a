"""Recording, lifetimes and fusion, through the CPU back end."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from nybble_kernels.cpu import backend as cpu_backend
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.fusion import merge
from nybble_kernels.cpu.memory import Workspace
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, random_affine
from tests.kernels.oplist.passes import WIDTH, describe, random_pass


@pytest.fixture
def ops():
    return CpuBackend(num_threads=2)


def new_buffers(num_tokens):
    return replace(make_batch([range(num_tokens)], [[0] * num_tokens]), hidden=randn(num_tokens, WIDTH))


def norm(ops, x):
    return ops.norm(x, torch.ones(WIDTH), None, eps=1e-5, center=False)


@pytest.mark.parametrize("seed", range(30))
def test_any_pass_replays_with_the_bits_of_its_ops_run_one_by_one(ops, seed):
    forward, buffers = random_pass(ops, random.Random(seed), num_ops=40), new_buffers(150)
    replay = ops.capture(forward, buffers)
    for num_tokens in (150, 1, 7):
        buffers.hidden.copy_(randn(150, WIDTH, seed=num_tokens))
        size = buffers.size._replace(num_tokens=num_tokens)
        assert torch.equal(replay(size), forward(buffers.first(size)))


def test_row_ops_fuse_and_so_do_8_bit_matmuls_of_one_input(ops):
    packed, dense = ops.load(random_affine(WIDTH, WIDTH, 4, 32)), ops.load(DenseWeight(randn(WIDTH, WIDTH)))

    def forward(batch):
        x = norm(ops, ops.scale(batch.hidden, 2))
        products = [ops.linear(x, layer) for layer in (packed, packed, packed, packed, dense)]
        products.append(ops.linear(products[0], packed))
        for product in products[1:]:
            x = ops.add(x, product)
        x = norm(ops, ops.communicate(x, torch.Tensor.neg_))
        return norm(ops, ops.logit_rows(x, batch))

    assert describe(fuse(ops.record(forward, new_buffers(3)), merge)) == (
        "RowChain SharedInputLinears Linear Linear Linear RowChain Communicate Norm LogitRows Norm"
    )


def test_ops_that_are_only_timed_stay_apart(ops):
    def forward(batch):
        return [norm(ops, batch.hidden) for _ in range(3)][-1]

    assert describe(fuse(ops.record(forward, new_buffers(3)), merge)) == "Norm Norm Norm"


def test_more_layers_take_no_more_buffers_even_if_python_keeps_every_tensor(ops, monkeypatch):
    workspaces = []

    class ObservedWorkspace(Workspace):
        def __init__(self, row_stride):
            super().__init__(row_stride)
            workspaces.append(self)

    monkeypatch.setattr(cpu_backend, "Workspace", ObservedWorkspace)
    layer = ops.load(random_affine(WIDTH, WIDTH, 4, 32))
    for num_layers in (2, 20):

        def forward(batch, num_layers=num_layers):
            states = [batch.hidden]
            for _ in range(num_layers):
                states.append(ops.add(states[-1], ops.linear(norm(ops, states[-1]), layer)))
            return ops.linear(norm(ops, states[-1]), layer)

        ops.capture(forward, new_buffers(3))
    assert 0 < workspaces[0].nbytes == workspaces[1].nbytes


def test_a_captured_step_owns_the_weights_that_its_pass_dropped(ops):
    def forward(batch):
        return ops.norm(batch.hidden, torch.full((WIDTH,), 3.0), None, eps=1e-5, center=False)

    buffers = new_buffers(2)
    replay = ops.capture(forward, buffers)
    gc.collect()
    in_the_freed_memory = [torch.zeros(WIDTH) for _ in range(100)]
    assert torch.equal(replay(buffers.size), forward(buffers))
    del in_the_freed_memory


@pytest.mark.parametrize("mistake", [torch.clone, lambda x: x[1:], lambda x: x[:, ::2]], ids=["op", "rows", "step"])
def test_a_pass_that_computes_with_torch_is_refused(ops, mistake):
    with pytest.raises(TypeError, match="only the back end's ops and column slices"):
        ops.capture(lambda batch: ops.scale(mistake(ops.scale(batch.hidden, 2)), 2), new_buffers(3))


def test_ops_run_at_once_again_after_a_pass_that_raised(ops):
    with pytest.raises(ZeroDivisionError):
        ops.capture(lambda batch: ops.scale(batch.hidden, 1 / 0), new_buffers(3))
    assert ops.scale(torch.ones(1, 2), 2).tolist() == [[2, 2]]


def test_a_pass_can_be_captured_in_inference_mode(ops):
    buffers = new_buffers(3)
    with torch.inference_mode():
        replay = ops.capture(lambda batch: ops.scale(ops.scale(batch.hidden, 2)[:, 8:24], 2)[:, 4:], buffers)
        assert torch.equal(replay(buffers.size), 4 * buffers.hidden[:, 12:24])
