"""What only Gemma 4 has: caches and embeddings that cross layers, experts beside an MLP, and two spellings of heads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nybble import LLM, NybbleError, export
from nybble_kernels.weights import DenseWeight
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.nn.layer import DecoderLayer
from nybble_model.planning.kv_cache import kv_bytes_per_token
from nybble_model.planning.sharding import make_shard
from nybble_model.storage import writer
from nybble_model.storage.hub import resolve_model
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.gradients import _logit_noise
from nybble_quantize.calibration.side_gradients import SideGradients
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from tests.builders import randn, relative_error
from tests.families.table import ROWS, layout_of, tiny_config
from tests.models import edit_json, logprob_gap, random_ids, save_model, transformers_logprobs
from tests.ranks import logits_on_threads

IDS = random_ids(40)
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Layers 1 and 2 own the caches that layers 3 to 6 borrow, so each has two readers."""
    types = [SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING, FULL]
    settings = {"num_hidden_layers": 7, "layer_types": types, "num_kv_shared_layers": 4, "attention_k_eq_v": False}
    return save_model(tmp_path_factory.mktemp("deep"), "gemma4_text", **settings)


def test_stages_may_be_cut_before_between_and_after_the_layers_that_share_caches(deep):
    expected = transformers_logprobs(deep, IDS)
    for tensor_size, boundaries in [(1, [0, 2, 7]), (2, [0, 3, 7]), (3, [0, 4, 5, 7])]:
        logits = logits_on_threads(Checkpoint(deep), tensor_size, boundaries, IDS)
        assert relative_error(logits.log_softmax(-1), expected) < 1e-3, boundaries


def test_a_server_of_two_stages_prefills_in_chunks_as_transformers_does(deep):
    llm = LLM(deep, device="cpu", dtype="float32", pipeline_parallel_size=2, max_num_batched_tokens=16, max_num_seqs=1)
    try:
        assert logprob_gap(llm, deep, IDS) < 1e-4
    finally:
        llm.close()


def test_a_stage_plans_for_one_copy_of_each_cache_that_it_reads(deep):
    spec = Checkpoint(deep).spec
    full, sliding = 2 * 2 * 32, 2 * 2 * 16  # the keys and values of two KV heads
    assert kv_bytes_per_token(spec, make_shard(spec, 1, [0, 7], 0), 2) == [2 * full, 2 * 2 * sliding]
    assert kv_bytes_per_token(spec, make_shard(spec, 1, [0, 3, 7], 1), 2) == [2 * full, 2 * sliding]


def test_gradients_a_layer_at_a_time_are_those_of_the_whole_model(deep):
    checkpoint, ops = Checkpoint(deep), ExactBackend(kv_dtype=torch.float32)
    layers = [DecoderLayer(ops, checkpoint, spec) for spec in checkpoint.spec.layers]
    stream, inputs = Stream([IDS], checkpoint, ops), []
    for layer in layers:
        inputs.append(stream.hidden.clone().requires_grad_())
        stream.advance(layer)
    side = SideGradients(checkpoint.spec)
    gradient = last_gradient = randn(*stream.hidden.shape)
    for layer, x in zip(reversed(layers), reversed(inputs), strict=True):
        context = side.watch(stream.context(0, layer.spec))
        (gradient,) = side.backward(0, context, layer(x, context), gradient, [x])

    model = transformers.AutoModelForCausalLM.from_pretrained(deep).model
    model.norm = torch.nn.Identity()
    first_input = inputs[0].detach()[None].requires_grad_()
    model.layers[0].register_forward_pre_hook(lambda _, arguments: (first_input, *arguments[1:]))
    rows = model.embed_tokens_per_layer.weight[IDS][None].detach().requires_grad_()
    model.embed_tokens_per_layer.register_forward_hook(lambda table, *_: rows * table.embed_scale)
    model(torch.tensor([IDS])).last_hidden_state[0].backward(last_gradient)
    assert relative_error(gradient, first_input.grad[0]) < 0.01
    assert relative_error(side.table_energy, rows.grad[0].square().sum(0)) < 0.01


def test_the_noise_that_measures_sensitivities_goes_back_through_the_cap_on_the_logits():
    x, head, cap = randn(5, 16).requires_grad_(), randn(50, 16, seed=1), 2.5
    noise = _logit_noise(x.detach(), InMemoryWeight(DenseWeight(head)), cap)
    logits = cap * torch.tanh(x @ head.T / cap)
    p = logits.detach().softmax(-1)
    u = p.sqrt() * (2 * torch.randint(2, p.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8) - 1)
    logits.backward(u - p * u.sum(1, keepdim=True))
    assert relative_error(noise.gradient, x.grad) < 1e-4


def test_a_run_that_stops_after_the_caches_owners_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    source = resolve_model(save_model(tmp_path / "source", "gemma4_text"))
    recipe = Recipe(bits=5, samples=2, seq_len=32, measures_loss=False)
    whole = quantize_model(source, tmp_path / "whole", recipe, quiet=True)
    assert "model.embed_tokens_per_layer" in whole.layers and "model.per_layer_model_projection" not in whole.layers
    save = writer.save_file

    def stop_at_the_last_layer(tensors, path, **options):
        if "model.layers.3.layer_scalar" in tensors:
            raise KeyboardInterrupt
        save(tensors, path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "save_file", stop_at_the_last_layer)
        quantize_model(source, tmp_path / "resumed", recipe, quiet=True)
    assert len(list(tmp_path.glob(".*/model-*.safetensors"))) == 4
    assert quantize_model(source, tmp_path / "resumed", recipe, quiet=True).checksums == whole.checksums


def test_published_files_give_heads_by_layer_type_and_hold_keys_that_nothing_reads(tmp_path):
    save_model(tmp_path, "gemma4_text")
    assert "per_layer_config" in json.loads((tmp_path / "config.json").read_text())
    heads = {key: ROWS["gemma4_text"][key] for key in ("global_head_dim", "num_global_key_value_heads")}
    edit_json(tmp_path / "config.json", per_layer_config=..., use_bidirectional_attention="vision", **heads)
    path = tmp_path / "model.safetensors"
    stale = {f"model.layers.2.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")}
    save_file({name: x.clone() for name, x in load_file(path).items()} | stale, path)
    assert Checkpoint(tmp_path).layout == layout_of("gemma4_text")


def test_experts_run_beside_the_mlp_and_are_quantized_and_exported(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
    source = save_model(tmp_path / "source", "gemma4_text", hidden_size_per_layer_input=0, **experts)
    logits = logits_on_threads(Checkpoint(source), 2, [0, 1, 4], IDS)
    assert relative_error(logits.log_softmax(-1), transformers_logprobs(source, IDS)) < 1e-3

    recipe = Recipe(method="gptq", bits=8, samples=2, seq_len=64, measures_loss=False)
    quantize_model(resolve_model(source), tmp_path / "packed", recipe, quiet=True)
    llm = LLM(tmp_path / "packed", device="cpu", activations="float", dtype="float32")
    assert logprob_gap(llm, export(tmp_path / "packed", tmp_path / "dense", dtype="float32"), IDS) < 1e-4
    assert logprob_gap(llm, source, IDS) < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention to 'all'"),
        ({"num_kv_shared_layers": 3}, "a layer of each type must keep its own"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers to 4"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size to 8"),
        ({"per_layer_config": {"3": {"head_dim": 64}}}, "must have the same heads"),
        ({"per_layer_config": {"4": {}}}, "the model has 4 layers"),
        ({"vocab_size_per_layer_input": 7}, "must equal vocab_size"),
        ({"rope_parameters": {"rope_theta": 7.0}}, "one set for each layer type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(NybbleError, match=message):
        read_layout(tiny_config("gemma4_text").to_dict() | changes)
