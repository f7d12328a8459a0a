"""Adapters on the decoder, without the engine, against PEFT."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble_kernels.cpu.backend import CpuBackend
from nybble_model.adapters.files import read_files
from nybble_model.adapters.weights import read_adapter
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.lora import DecoderAdapters
from nybble_model.opening import open_model, source_of
from nybble_model.planning.adapters import AdapterRoom, adapter_bytes
from nybble_model.planning.sharding import make_shard
from tests.adapters import load_dense, peft_logprobs, save_adapter
from tests.builders import make_batch, relative_error
from tests.families.table import tiny_config
from tests.models import edit_json, random_ids, save_model, save_random, transformers_logprobs
from tests.ranks import logits_on_threads, with_every_weight_type

IDS = random_ids(14)
ROOM = AdapterRoom(num_slots=2, max_rank=6)
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def read(folder, checkpoint):
    return read_adapter(read_files(folder, "a"), checkpoint.layout)


def our_logprobs(base, folder, tensor_size=1):
    checkpoint = Checkpoint(base)
    spec, adapter = checkpoint.spec, read(folder, checkpoint)
    barrier, parts = Barrier(tensor_size, timeout=60), {}

    def run(rank):
        def all_reduce(x):
            parts[rank] = x.clone()
            barrier.wait()
            x.copy_(sum(parts[part] for part in range(tensor_size)))
            barrier.wait()

        ops = CpuBackend(num_threads=1, kv_dtype=torch.float32, int8_activations=False)
        shard = make_shard(spec, tensor_size, [0, spec.num_layers], rank)
        decoder = Decoder(ops, checkpoint, shard, all_reduce)
        adapters = DecoderAdapters(ops, checkpoint, shard, ROOM, len(IDS))
        assert adapters.nbytes == adapter_bytes(spec, checkpoint.matrices, shard, ROOM, 4)
        adapters.write(2, adapters.pack(adapter))
        adapters.token_slots.fill_(2)
        num_groups = len(spec.cache_groups)
        batch = make_batch([range(len(IDS))], [[0]], IDS, num_groups=num_groups)
        return decoder(batch, decoder.new_kv_caches([1] * num_groups), adapters=adapters)

    with ThreadPoolExecutor(tensor_size) as pool:
        return torch.cat(list(pool.map(run, range(tensor_size))), dim=1).log_softmax(-1)


def assert_close(actual, expected):
    assert relative_error(actual, expected) < 1e-4


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


# Between them they have fused, interleaved, transposed and reordered modules, and every kind of sublayer.
@pytest.mark.parametrize(
    "family", ["phi3", "gpt2", "gpt_neox", "glm4", "gemma4_text", "qwen3_5_text", "qwen3_next", "lfm2", "deepseek_v3"]
)
def test_each_kind_of_site_matches_peft_over_two_ranks(family, tmp_path):
    base = save_model(tmp_path / "base", family)
    folder = save_adapter(base, tmp_path / "adapter")
    expected = peft_logprobs(base, folder, IDS)
    assert relative_error(transformers_logprobs(base, IDS), expected) > 0.05
    assert_close(our_logprobs(base, folder, tensor_size=2), expected)


def test_input_transforms_are_folded_into_the_adapter(tiny, packed, adapter, tmp_path):
    quantized = with_every_weight_type(tiny, tmp_path / "quantized", Checkpoint(packed).manifest)
    model = load_dense(tiny)
    for module, matrix in Checkpoint(quantized).dequantized().matrices.items():
        model.get_submodule(module).weight.data = matrix.read().values
    model.save_pretrained(tmp_path / "dequantized")
    expected = peft_logprobs(tmp_path / "dequantized", adapter, IDS)
    for tensor_size in (1, 3):
        assert relative_error(our_logprobs(quantized, adapter, tensor_size), expected) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 6, r"layers\.1\..*": 2},
            "alpha_pattern": {"^model.*up_proj": 3},
        },
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "init_lora_weights": "mica"},
        {"target_modules": r".*\.(v|gate)_proj", "exclude_modules": ["0.mlp.gate_proj"], "init_lora_weights": "nora"},
        {"target_modules": "all-linear", "lora_dropout": 0.5, "bias": "all", "init_lora_weights": "orthogonal"},
    ],
)
def test_options_match_peft(tiny, tmp_path, options):
    folder = save_adapter(tiny, tmp_path, **options)
    assert_close(our_logprobs(tiny, folder), peft_logprobs(tiny, folder, IDS))


def test_an_adapter_fits_its_decoder_inside_and_outside_a_wrapper(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    wrapped = save_random(tmp_path / "wrapped", transformers.AutoModelForImageTextToText, config)
    text_only = transformers.Gemma3ForCausalLM(config.text_config)
    text_only.model = wrapped.model.language_model
    text_only.tie_weights()
    text_only.save_pretrained(tmp_path / "text")
    for_text = save_adapter(tmp_path / "text", tmp_path / "for-text")
    assert_close(our_logprobs(tmp_path / "wrapped", for_text), peft_logprobs(tmp_path / "text", for_text, IDS))

    for_wrapper = save_adapter(None, tmp_path / "for-wrapper", model=wrapped, target_modules=["q_proj"])
    assert any("vision_tower" in name for name in load_file(for_wrapper / "adapter_model.safetensors"))
    expected = wrapped.eval()(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert_close(our_logprobs(tmp_path / "text", for_wrapper), expected)
    edit_json(for_wrapper / "adapter_config.json", base_model_name_or_path=str(tmp_path / "wrapped"))
    assert_close(merged_logprobs(for_wrapper), expected)


def merged_logprobs(folder):
    with open_model(folder) as opened:
        checkpoint = Checkpoint(source_of(opened))
        return logits_on_threads(checkpoint, 2, [0, checkpoint.spec.num_layers], IDS).log_softmax(-1)


@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn", "c_proj"]), ("deepseek_v3", ["kv_b_proj"])])
def test_merging_matches_peft(family, targets, tmp_path):
    base = save_model(tmp_path / "base", family)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    assert_close(merged_logprobs(folder), peft_logprobs(base, folder, IDS))
    if family == "deepseek_v3":
        with pytest.raises(NybbleError, match=r"kv_b_proj.*`nybble quantize`, which merges it"):
            read(folder, Checkpoint(base))


def test_quantize_merges_first_but_not_into_a_quantized_base(tiny, adapter, tmp_path):
    peft.PeftModel.from_pretrained(load_dense(tiny), adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    options = {"method": "rtn", "samples": 0, "progress": False}
    expected = Checkpoint(nybble.quantize(tmp_path / "merged", tmp_path / "expected", tokenizer=tiny, **options))
    output = nybble.quantize(adapter, tmp_path / "out", **options)
    checkpoint = Checkpoint(output)
    for module, matrix in checkpoint.matrices.items():  # a last bit of the sum may move a code
        assert (matrix.read().codes == expected.matrices[module].read().codes).float().mean() > 0.99
    assert checkpoint.manifest.source.model == adapter.name and not list(output.glob("adapter*"))
    other = edited(adapter, tmp_path, base_model_name_or_path=str(output))
    with pytest.raises(NybbleError, match="base of the adapter .* is in the nybble format"):
        nybble.quantize(other, tmp_path / "again", progress=False)


def edited(adapter, tmp_path, tensors=None, **options):
    """A copy with other options and tensors. A tensor of None is removed."""
    folder = tmp_path / "edited"
    folder.mkdir()
    config = json.loads((adapter / "adapter_config.json").read_text()) | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = load_file(adapter / "adapter_model.safetensors") | (tensors or {})
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["experts.down_proj"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2]]},
        {"use_qalora": True},
        {"an_option_of_next_year": 1},
        {"init_lora_weights": "pissa_niter_4"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*up_proj"},
        {"layers_to_transform": 0, "target_modules": PROJECTIONS},
        {"r": "4"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_we_would_not_follow_is_refused_by_name(tiny, adapter, tmp_path, option):
    with pytest.raises(NybbleError, match=rf"\b{next(iter(option))}\b"):
        read(edited(adapter, tmp_path, **option), Checkpoint(tiny))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{Q.replace('0', '2')}.lora_A.weight": torch.ones(4, 80)}, r"layers\.2\.self_attn\.q_proj.*has no place"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 96)}, r"lora_A.*\[4, 96\].*calls for floats of \[4, 80\]"),
        ({f"{Q}.lora_B.weight": None}, "lacks the tensor .*q_proj.lora_B"),
        ({f"{Q}.lora_B.weight": torch.full((80, 4), torch.inf)}, "not finite"),
        ({f"{Q}.base_layer.bias": torch.ones(80)}, "the option bias"),
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 80)}, "lm_head.*the embedding or the head"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(9, 80)}, "the embedding or the head"),
        ({"model.layers.0.mlp.experts.1.up_proj.lora_A.weight": torch.ones(4, 80)}, "cannot change experts"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tiny, adapter, tmp_path, tensors, message):
    with pytest.raises(NybbleError, match=message):
        read(edited(adapter, tmp_path, tensors), Checkpoint(tiny))


def test_a_pickle_is_read_and_a_cut_file_is_refused(tiny, adapter, tmp_path):
    folder, checkpoint = edited(adapter, tmp_path), Checkpoint(tiny)
    weights = folder / "adapter_model.safetensors"
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(NybbleError, match="truncated or damaged"):
        read(folder, checkpoint)
    weights.unlink()
    module = Q.removeprefix("base_model.model.")
    assert torch.equal(read(folder, checkpoint).modules[module].b, read(adapter, checkpoint).modules[module].b)
