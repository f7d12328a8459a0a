"""What a GPU checks before a server turns ready: its kernels against the reference, and its graphs against prompts."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, NybbleError, quantize
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.sharding import Shard, make_shard
from nybble_server.worker.kernel_check import check_kernels
from tests.families.table import ROWS
from tests.models import save_model
from tests.ranks import with_every_weight_type
from tests.server.worker.stand_ins import SoundKernels, use_backend

FIXTURES = Path(__file__).parents[4] / "shared" / "fixtures"


@pytest.fixture(scope="module")
def mixed(long, packed, tmp_path_factory):
    """A long context, and formats that differ between the layers."""
    return with_every_weight_type(long, tmp_path_factory.mktemp("mixed") / "model", Checkpoint(packed).manifest)


def check(backend_class, folder, dtype=torch.bfloat16, kv_dtype=None, step_tokens=512):
    checkpoint = Checkpoint(folder)
    ops = backend_class(dtype=dtype, kv_dtype=kv_dtype or dtype)
    check_kernels(ops, checkpoint, Shard.whole(checkpoint.spec), checkpoint.spec.max_position_embeddings, step_tokens)


@pytest.mark.parametrize("family", ROWS)
def test_sound_kernels_pass_on_every_family(family, tmp_path, monkeypatch, caplog):
    use_backend(monkeypatch, SoundKernels)
    with caplog.at_level(logging.INFO):
        LLM(
            save_model(tmp_path, family),
            backend="reference",
            device="cpu",
            threads=1,
            dtype="bfloat16",
            max_model_len=48,
        )
    assert "The kernels match the reference" in caplog.text and "Decode steps match prompt steps" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"max_model_len": 2}, {"max_model_len": 20, "max_num_seqs": 1, "max_num_batched_tokens": 3}]
)
def test_the_checks_keep_within_the_smallest_limits(tiny, settings, monkeypatch):
    use_backend(monkeypatch, SoundKernels)
    llm = LLM(tiny, backend="reference", device="cpu", threads=1, **settings)
    assert len(llm.generate([5], max_tokens=1, min_tokens=1).token_ids) == 1


@pytest.mark.skipif(not FIXTURES.exists(), reason="needs ../shared")
def test_other_tools_checkpoints_are_checked(caplog):
    folders = [FIXTURES / "gptq-4bit-g64-actorder-asym-llama", FIXTURES / "bnb-nf4-double-llama"]
    with caplog.at_level(logging.INFO):
        for folder in folders:
            check(SoundKernels, folder)
    assert caplog.text.count("The kernels match") == len(folders)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_huge_outliers_are_no_fault_of_the_kernels(tmp_path, dtype, kv_dtype, caplog):
    path = save_model(tmp_path, "qwen2") / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.bias", "k_proj.bias", "layernorm.weight")):
            tensor[::9] *= 300
    save_file(tensors, path)
    with caplog.at_level(logging.INFO):
        check(SoundKernels, tmp_path, dtype, kv_dtype)
    assert "The kernels match" in caplog.text


def test_each_rank_checks_its_own_part_even_without_a_layer(mixed, caplog):
    checkpoint = Checkpoint(mixed)
    ops = SoundKernels(dtype=torch.float16, kv_dtype=torch.float16)
    with caplog.at_level(logging.INFO):
        for rank in range(4):
            check_kernels(ops, checkpoint, make_shard(checkpoint.spec, 2, [0, 2, 2], rank), 64, 2048)
    assert caplog.text.count("model.layers.1 within") == caplog.text.count("the embedding and the head within") == 2


class WrongForOneFormat(SoundKernels):
    def load(self, weight, bias=None):
        if weight.format.bits == 3:
            weight = replace(weight, scales=weight.scales.roll(1, dims=1))
        return super().load(weight, bias)


class WrongForLongPrompts(SoundKernels):
    def linear(self, x, layer, *, float32=False):
        y = super().linear(x, layer, float32=float32)
        return y.roll(1, dims=1) if len(x) >= 256 else y


class LosesTheFirstPartOfAContext(SoundKernels):
    def attention(self, q, k, v, cache, batch, *, window, **settings):
        if batch.size.num_tokens == batch.size.num_seqs:
            window = 256
        return super().attention(q, k, v, cache, batch, window=window, **settings)


class GivesNanInAPaddedStep(SoundKernels):
    def norm(self, x, weight, bias, *, eps, center):
        return super().norm(x, weight, bias, eps=torch.nan if len(x) == 3 else eps, center=center)


class IgnoresFilters(SoundKernels):
    def sample(self, logits, draws):
        return super().sample(logits, [draw._replace(top_k=0, top_p=1.0, min_p=0.0) for draw in draws])


@pytest.mark.parametrize(
    "kernels",
    [WrongForOneFormat, WrongForLongPrompts, LosesTheFirstPartOfAContext, GivesNanInAPaddedStep, IgnoresFilters],
)
def test_a_wrong_kernel_is_refused_even_in_bf16(mixed, kernels):
    check(SoundKernels, mixed)
    with pytest.raises(NybbleError, match="wrongly.*nybble doctor"):
        check(kernels, mixed)


class WrongForTheLongestSteps(SoundKernels):
    def linear(self, x, layer, *, float32=False):
        y = super().linear(x, layer, float32=float32)
        return y.roll(1, dims=1) if len(x) > 1024 else y


def test_the_longest_steps_are_checked_if_the_server_can_run_them(mixed):
    check(SoundKernels, mixed, step_tokens=2048)
    check(WrongForTheLongestSteps, mixed, step_tokens=1024)
    with pytest.raises(NybbleError, match="wrongly"):
        check(WrongForTheLongestSteps, mixed, step_tokens=2048)


class ForgetsAcceptedDrafts(SoundKernels):
    def delta_rule(self, *arguments, key_dim):
        *others, batch = arguments
        states = replace(batch.states, num_accepted=0 * batch.states.num_accepted)
        return super().delta_rule(*others, replace(batch, states=states), key_dim=key_dim)


class ForgetsItsWindowInDecoding(SoundKernels):
    def causal_conv(self, x, taps, cache, batch):
        if batch.size.num_tokens == batch.size.num_seqs:
            cache.slots.zero_()
        return super().causal_conv(x, taps, cache, batch)


@pytest.mark.parametrize(
    ("family", "kernels"), [("qwen3_5_text", ForgetsAcceptedDrafts), ("lfm2", ForgetsItsWindowInDecoding)]
)
def test_a_wrong_recurrent_kernel_is_refused(tmp_path, monkeypatch, family, kernels):
    use_backend(monkeypatch, kernels)
    with pytest.raises(NybbleError, match="computes model.layers.0 wrongly"):
        LLM(save_model(tmp_path, family), backend="reference", device="cpu", threads=1, max_model_len=48)


class StaleGraphs(SoundKernels):
    """Only the whole model's decode steps are wrong: they read the inputs of an earlier step."""

    def capture(self, forward, buffers):
        run = super().capture(forward, buffers)
        is_whole_model = len(buffers.logit_rows) == 64

        def replay(size):
            if is_whole_model and size.num_tokens == size.num_seqs:
                buffers.token_ids.fill_(7)
            return run(size)

        return replay


def test_a_server_whose_own_graphs_are_wrong_does_not_start(tiny, monkeypatch):
    use_backend(monkeypatch, StaleGraphs)
    with pytest.raises(NybbleError, match="Decode steps are wrong.*--no-verify"):
        LLM(tiny, backend="reference", device="cpu", threads=1)
    LLM(tiny, backend="reference", device="cpu", threads=1, verify=False)


_WITH_TRITON = """
import dataclasses, logging, pathlib, sys
import torch
import nybble
from nybble_kernels.triton.backend import TritonBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.planning.sharding import Shard
from nybble_server.config import EngineConfig
from nybble_server.worker.kernel_check import check_kernels
from nybble_server.worker.startup.decode_check import check_decoding
from nybble_server.worker.startup.loader import start_engine

logging.basicConfig(level=logging.INFO, stream=sys.stdout)
checkpoint = Checkpoint(pathlib.Path(sys.argv[1]))
ops = TritonBackend("cuda" if torch.cuda.is_available() else "cpu", dtype=torch.bfloat16)
check_kernels(ops, checkpoint, Shard.whole(checkpoint.spec), 400, 512)
config = EngineConfig(compute=ComputeConfig(backend="triton"), max_model_len=6, max_num_seqs=4, verify=False)
check_decoding(start_engine(checkpoint.folder, config)[0], checkpoint.spec.vocab_size)

def load_wrongly(self, weight, bias=None, load=TritonBackend.load):
    if weight.format.type == "affine":
        weight = dataclasses.replace(weight, codes=weight.codes ^ 2)
    return load(self, weight, bias)

TritonBackend.load = load_wrongly
try:
    nybble.LLM(sys.argv[1], backend="triton", dtype="bfloat16", max_model_len=2)
except nybble.NybbleError as error:
    print(error)
"""


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_the_triton_kernels_pass_and_are_refused_once_they_decode_weights_wrongly(tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    dense = save_model(tmp_path / "dense", max_position_embeddings=400, **sizes)
    model = quantize(dense, tmp_path / "packed", method="rtn", group_size=64, progress=False)
    env = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    output = subprocess.check_output([sys.executable, "-c", _WITH_TRITON, model], env=env, text=True)
    assert "The kernels match the reference" in output and "Decode steps match prompt steps" in output
    assert "The triton back end computes model.layers.0 wrongly" in output
