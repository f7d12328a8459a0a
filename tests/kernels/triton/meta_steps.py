"""Whole decoder steps on the meta device, where reading a value on the host raises. Run by test_kernels.py."""

from functools import cache
from itertools import pairwise, product

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nybble
from nybble_kernels.backend import Draw
from nybble_kernels.batch import Batch, BatchSize, PageTable, StateTable
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.triton.sampling import sample
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import Shard
from tests.builders import make_batch, random_affine, random_codebook, random_transform
from tests.kernels.triton.binaries import AbsentGPU, count_races
from tests.models import VOCAB, save_model

MAX_TOKENS, MAX_SEQS, MAX_LOGITS = 1100, 70, 70


def devices(*values):
    return {value.device.type for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


class GraphSafe(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        assert devices(args, kwargs, out) <= {"meta"}, f"{op} uses the host"
        return out


@pytest.fixture
def variants(monkeypatch):
    """The set of binaries that launches have asked for, by the JIT's own keys. None is compiled."""
    asked, run = set(), triton.JITFunction.run

    def checked_run(self, *args, **kwargs):
        assert devices(args) == {"meta"}
        return run(self, *args, **kwargs)

    def skip_compiling(*, key, fn, **_):
        asked.add((fn.name, key))
        return True

    triton.runtime.driver.set_active(AbsentGPU("sm_90"))
    monkeypatch.setattr(triton.JITFunction, "run", checked_run)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip_compiling)
    # A graph that replays runs no Python, so each is stepped through once.
    monkeypatch.setattr("nybble_kernels.triton.backend.graph_recorder", lambda device: cache)
    return asked


def new_buffers(num_groups):
    """Views of one tensor at odd offsets, as the server's are."""
    sizes = {"token_ids": MAX_TOKENS + 1, "positions": MAX_TOKENS, "slots": MAX_TOKENS}
    sizes |= {"seq_starts": MAX_SEQS + 1, "logit_rows": MAX_LOGITS, "block_tables": MAX_SEQS * 16}
    sizes |= {"starts": MAX_SEQS + 1} | dict.fromkeys(["sources", "states", "num_accepted", "num_drafts"], MAX_SEQS)
    whole = torch.empty(sum(sizes.values()), dtype=torch.int32, device="meta")
    parts = dict(zip(sizes, whole.split(list(sizes.values())), strict=True))
    table = PageTable(slots=parts.pop("slots"), block_tables=parts.pop("block_tables").view(-1, 16))
    columns = {name: parts.pop(name) for name in ("starts", "sources", "num_accepted", "num_drafts")}
    states = StateTable(slots=parts.pop("states"), **columns)
    return Batch(**parts | {"token_ids": parts["token_ids"][1:]}, page_tables=(table,) * num_groups, states=states)


def check_steps(ops, forward, variants, num_groups=1):
    with GraphSafe():
        run = ops.capture(forward, new_buffers(num_groups))
        compiled = set(variants)
        for tokens, seqs, logits in product([1, 2, 16, 17, 64, 65, 192, 300, 600, 1030], [1, 16, 65], [0, 1, 16, 65]):
            if max(seqs, logits) <= tokens:
                assert run(BatchSize(num_tokens=tokens, num_seqs=seqs, num_logits=logits)).shape == (logits, VOCAB)
    assert variants == compiled
    return {name for name, _ in compiled}


@pytest.mark.parametrize(
    ("family", "packed"), [("qwen3", True), ("gpt2", True), ("gpt_neox", False), ("gpt_oss", True)]
)
def test_a_decoder_never_waits_for_the_device_or_compiles_after_capture(variants, tmp_path, family, packed):
    folder = save_model(tmp_path / "dense", family)
    if packed:
        folder = nybble.quantize(folder, tmp_path / "packed", method="rtn", progress=False)
    ops, checkpoint = TritonBackend("meta", dtype=torch.bfloat16), Checkpoint(folder)
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    num_groups = len(checkpoint.spec.cache_groups)
    caches = decoder.new_kv_caches([4] * num_groups)
    kernels = check_steps(ops, lambda batch: decoder(batch, caches), variants, num_groups)
    assert (
        kernels >= {"_norm", "_activate", "_write_cache", "_attend", "_attend_parts", "_merge"}
        and ("_matmul" in kernels) == packed
    )
    assert (kernels >= {"_route", "_sort_choices", "_grouped_matmul", "_combine"}) == (family == "gpt_oss")


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("qwen3_5_text", {}, {"_convolve_rows", "_convolve_entries", "_delta_tokens", "_delta_solve", "_delta_scan"}),
        ("deepseek_v3", {"num_hidden_layers": 1}, {"_head_matmul", "_write_latents", "_attend", "_attend_parts"}),
    ],
)
def test_nor_do_recurrent_layers_and_latent_attention(variants, tmp_path, family, sizes, expected):
    ops, checkpoint = TritonBackend("meta", dtype=torch.bfloat16), Checkpoint(save_model(tmp_path, family, **sizes))
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    caches = decoder.new_kv_caches([4], max_drafts=3)
    assert check_steps(ops, lambda batch: decoder(batch, caches), variants) >= expected


def test_nor_do_transforms_codebooks_and_split_products(variants):
    ops = TritonBackend("meta", dtype=torch.float16)
    table = ops.load(random_codebook(VOCAB, 2048, 8, 1024, pairs=True))
    transform = random_transform(2048, hadamard=1024).to(ops.device)

    def forward(batch):
        return ops.linear(ops.prepare(ops.logit_rows(ops.embed(batch.token_ids, table), batch), transform), table)

    assert check_steps(ops, forward, variants) == {"_rows", "_activate", "_matmul", "_add_splits"}


@pytest.fixture
def launches(variants, monkeypatch):
    """A function that gives the names of the kernels that some work launches, torch's included."""
    seen, run = [], triton.JITFunction.run

    def noted_run(self, *args, **kwargs):
        seen.append(self.__name__)
        return run(self, *args, **kwargs)

    class NoteTorch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name():
                seen.append(op.name())
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(triton.JITFunction, "run", noted_run)

    def during(work):
        seen.clear()
        with NoteTorch():
            work()
        return list(seen)

    return during


@pytest.mark.parametrize(("overrides", "expected"), [([], 10), (["v_proj=6"], 11)])
def test_launches_of_a_llama_layers_decode_step(launches, tmp_path, overrides, expected):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 4}  # wide enough to split K
    folder = save_model(tmp_path / "dense", "llama", **sizes)
    settings = {"samples": 0, "allocation": "uniform", "overrides": overrides, "progress": False}
    checkpoint = Checkpoint(nybble.quantize(folder, tmp_path / "packed", **settings))
    assert checkpoint.matrices["model.layers.1.mlp.down_proj"].transform.hadamard > 1
    ops = TritonBackend("meta", dtype=torch.bfloat16)
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    caches, batch = decoder.new_kv_caches([4]), make_batch([range(9, 10)], [[0]], device="meta")
    op_list = fuse_for_gpu(ops.record(lambda batch: decoder(batch, caches), batch))

    names = launches(lambda: ops.replay(op_list, batch))
    starts = [index for index, name in enumerate(names) if name == "_merge"]
    assert [second - first for first, second in pairwise(starts)] == [expected] * 3


@pytest.mark.parametrize("num_tokens", [1, 17])
def test_launches_of_a_layer_of_experts(launches, tmp_path, num_tokens):
    ops, checkpoint = TritonBackend("meta", dtype=torch.bfloat16), Checkpoint(save_model(tmp_path, "mixtral"))
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    caches = decoder.new_kv_caches([4])
    batch = make_batch([range(9, 10)] * num_tokens, [[0]] * num_tokens, device="meta")
    op_list = fuse_for_gpu(ops.record(lambda batch: decoder(batch, caches), batch))

    names = launches(lambda: ops.replay(op_list, batch))
    sort = ["_sort_choices"] if num_tokens > 16 else []
    products = ["_grouped_matmul", "_grouped_matmul", "_activate", "_grouped_matmul"]
    expected = ["_norm", "_router_matmul", "_route", *sort, *products, "_combine", "_norm"]
    assert names[names.index("_router_matmul") - 1 :][: len(expected)] == expected


def test_a_delta_nets_decode_step_copies_nothing_between_its_projections_and_its_norm(launches, tmp_path):
    ops, checkpoint = TritonBackend("meta", dtype=torch.bfloat16), Checkpoint(save_model(tmp_path, "qwen3_5_text"))
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    caches, batch = decoder.new_kv_caches([4]), make_batch([range(9, 10)] * 17, [[0]] * 17, device="meta")
    op_list = fuse_for_gpu(ops.record(lambda batch: decoder(batch, caches), batch))

    names = launches(lambda: ops.replay(op_list, batch))
    assert names[names.index("_router_matmul") + 1 :][:3] == ["_convolve_entries", "_delta_tokens", "_norm"]


def test_sampling_is_one_launch_and_no_sort(launches):
    logits = torch.empty(3, 128256, device="meta")
    names = launches(lambda: sample(logits, [Draw(0.7, 40, 0.9, 0.0, 0.5)] * 3))
    assert [name for name in names if name not in ("aten::lift_fresh", "aten::_to_copy")] == ["_sample"]


def test_a_long_prompt_is_multiplied_by_cublas(launches):
    ops = TritonBackend("meta", dtype=torch.float16)
    layer, x = ops.load(random_affine(64, 256, 3, 64)), torch.empty(2048, 256, dtype=ops.dtype, device="meta")
    assert launches(lambda: ops.linear(x, layer)) == ["_rows", "aten::mm"]


@pytest.mark.parametrize(("left_in_flight", "races"), [(0, 0), (1, 1)])
def test_a_race_with_a_product_would_be_seen(left_in_flight, races):
    product = "HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
    assert count_races(["HFMA2 R9, R1, R2, R3", product, f"WARPGROUP.DEPBAR.LE gsb0, 0x{left_in_flight}"]) == races


def test_a_host_sync_or_an_upload_would_be_seen():
    x, host = torch.empty(2, device="meta"), torch.ones(2)
    for mistake in (x.tolist, lambda: host.to("meta")):
        with pytest.raises((AssertionError, NotImplementedError, RuntimeError)), GraphSafe():
            mistake()
