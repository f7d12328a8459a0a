"""`export --format gguf`: the architecture and the tokenizer carry over, or are refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import nybble
from nybble import NybbleError
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.gguf.hyperparameters import describe_model
from nybble_model.export.gguf.vocabulary import describe_text
from nybble_model.text.tokenizer import Tokenizer as OurTokenizer
from tests.families.table import ROWS, VOCAB, tiny_config
from tests.model.export.gguf_models import FAMILIES, LLAMA3, LONGROPE, SIZES, YARN, metadata_of, save_family, tensors_of
from tests.model.formats.samples import logprobs
from tests.models import TEMPLATE, edit_json, held_out_prose, random_ids, transformers_logprobs

IDS = random_ids(40)
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def export(model, output, **settings):
    return nybble.export(model, output, format="gguf", progress=False, **settings)


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 512)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("original"), "llama", attention_bias=False, mlp_bias=False)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def described(family, **settings):
    config = tiny_config(family, **SIZES | FAMILIES.get(family, {}) | settings).to_dict()
    return describe_model(config, read_layout(config).spec)


def text_entries(model, vocab_size=VOCAB):
    entries = describe_text(OurTokenizer(model), model, {}, vocab_size).entries
    return {key.removeprefix("tokenizer.ggml."): value for key, value in entries.items()}


def edit_tokenizer(model, **parts):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(model / "tokenizer.json"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_reads_back_as_transformers_computes_it(family, tmp_path):
    source = save_family(tmp_path / "source", family)
    file = export(source, tmp_path / "model.gguf")
    assert (logprobs(Checkpoint(file), IDS) - transformers_logprobs(source, IDS)).abs().max() < 2e-3


def test_transformers_reads_a_quantized_file_as_the_checkpoint_computes(model, tmp_path):
    edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    packed = nybble.quantize(model, tmp_path / "packed", target="gguf", samples=0, progress=False)
    folder = export(packed, tmp_path / "out")
    assert "llama-server --model model.gguf" in (folder / "README.md").read_text()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert (logprobs(Checkpoint(packed), IDS) - expected).abs().mean() < 2e-3


@pytest.mark.parametrize(("family", "scaling"), [("llama", LLAMA3), ("qwen2", YARN), ("phi3", LONGROPE)])
def test_both_spellings_of_rope_scaling_give_the_same_keys_and_factors(family, scaling):
    new = tiny_config(family, **SIZES | FAMILIES[family]).to_dict()
    old = {key: value for key, value in new.items() if key != "rope_parameters"}
    parameters = dict(new["rope_parameters"])
    old |= {key: parameters.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    old["rope_scaling"] = {"type": parameters.pop("rope_type"), **parameters}
    first, second = (describe_model(config, read_layout(config).spec) for config in (new, old))
    assert first == second
    if family == "llama":
        divisors = first.tensors["rope_freqs.weight"]
        assert divisors[0] == pytest.approx(1) and divisors[-1] == pytest.approx(8)
    elif family == "phi3":
        assert first.tensors["rope_factors_long.weight"] == scaling["long_factor"]
    else:
        assert (first.metadata["rope.scaling.type"], first.metadata["rope.scaling.factor"]) == ("yarn", 16)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("qwen2", {"rope_parameters": LLAMA3}, "llama3 RoPE scaling"),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "YaRN's attention_factor = 1.0"),
        ("qwen2", {"head_dim": 32}, "head_dim = 32"),
        ("qwen3", {"attention_bias": True}, "attention_bias = True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_text", {"linear_key_head_dim": 16}, "linear_key_head_dim"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("olmoe", {"clip_qkv": 1.0}, "clip_qkv"),
        ("olmoe", {"num_key_value_heads": 2}, "num_key_value_heads"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(family, settings, cause):
    with pytest.raises(NybbleError, match=f"GGUF's .* cannot hold a model with .*{cause}"):
        described(family, **settings)


def test_every_other_family_is_refused_by_name():
    for family in ROWS.keys() - FAMILIES.keys():
        config = tiny_config(family).to_dict()
        with pytest.raises(NybbleError, match=f"A {family} model cannot be written as GGUF.*qwen3_moe"):
            describe_model(config, read_layout(config).spec)


def test_a_window_that_llama_cpp_would_ignore_bounds_the_context():
    result = described("mistral")
    assert result.metadata["context_length"] == 128 and "without a sliding window" in result.notes[0]


def test_tokens_keep_their_types_and_the_model_its_template_and_its_ends(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|stop|>"]})
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}" + TEMPLATE}
    tokenizer.save_pretrained(model)
    think, stop = tokenizer.convert_tokens_to_ids(["<think>", "<|stop|>"])
    edit_json(model / "generation_config.json", eos_token_id=[stop, 1], temperature=0.5, top_k=7, suppress_tokens=[9])
    file = export(model, tmp_path / "model.gguf")

    metadata = metadata_of(file)
    types = metadata["tokenizer.ggml.token_type"]
    expected = [TokenType.CONTROL, TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED]
    assert [types[each] for each in (1, 50, think, stop, VOCAB - 1)] == expected
    assert (metadata["tokenizer.ggml.eos_token_id"], metadata["tokenizer.ggml.eot_token_id"]) == (1, stop)
    assert metadata["tokenizer.chat_template"] == TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"].startswith("{{ tools }}")
    assert (metadata["general.sampling.temp"], metadata["general.sampling.top_k"]) == (0.5, 7)
    assert metadata["tokenizer.ggml.suppress_tokens"] == [9]
    text = "<|start|>user\nIs 12345 <think> größer?<|stop|>"
    assert OurTokenizer(file).encode(text) == tokenizer.encode(text)


def test_the_splitting_of_words_is_found_by_its_patterns(model):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps_by_name = {
        "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "qwen2": [pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated"), as_bytes],
    }
    for name, steps in steps_by_name.items():
        edit_tokenizer(model, pre_tokenizer=pre_tokenizers.Sequence(steps))
        assert text_entries(model)["pre"] == name
    edit_tokenizer(
        model, pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Split(Regex("x+"), "isolated"), as_bytes])
    )
    with pytest.raises(NybbleError, match=r"llama.cpp has no name for: x\+"):
        text_entries(model)


def test_what_gguf_cannot_say_of_a_tokenizer_is_refused_by_name(model):
    with pytest.raises(NybbleError, match="beyond the model's 300 embeddings"):
        text_entries(model, vocab_size=300)
    edit_json(model / "generation_config.json", eos_token_id=[1, 40, 41, 42])
    with pytest.raises(NybbleError, match="room for three tokens that end an answer.*generation_config.json"):
        text_entries(model)
    edit_tokenizer(model, normalizer=normalizers.Lowercase())
    with pytest.raises(NybbleError, match="the normalizer Lowercase"):
        text_entries(model)


def test_the_name_says_phi3_only_of_its_tokenizer(model):
    def name_for(name):
        return describe_text(OurTokenizer(model), model, {}, VOCAB).model_name(name)

    assert name_for("Phi-3-like") == "Phi 3-like"
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>", AddedToken("</s>", rstrip=True)])
    tokenizer.save(str(model / "tokenizer.json"))
    assert (name_for("mine"), name_for("phi3-mini")) == ("mine (Phi-3)", "phi3-mini")


def test_a_sentencepiece_vocabulary_gives_the_same_tokens(model, tmp_path):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    first_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=first_tokens, limit_alphabet=40, show_progress=False)
    trained.train_from_iterator([held_out_prose()], trainer)
    learned = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)
    wrapped.save_pretrained(model)

    file = export(model, tmp_path / "model.gguf")
    assert metadata_of(file)["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]
    text = held_out_prose()[:600] + " größer 😀"
    assert OurTokenizer(file).encode(text) == wrapped.encode(text)


@pytest.mark.parametrize(("target", "type_name"), [("gptq", "Q4_0"), ("awq", "Q4_1")])
def test_longer_groups_of_other_targets_fit_the_types_of_32(original, target, type_name, tmp_path):
    settings = {"method": "awq", "samples": 2, "seq_len": 32, "group_size": 64, "progress": False}
    packed = nybble.quantize(original, tmp_path / "packed", target=target, **settings)
    file = export(packed, tmp_path / "model.gguf")
    assert tensors_of(file)["blk.0.ffn_down.weight"].tensor_type.name == type_name
    assert (logprobs(Checkpoint(file), IDS) - logprobs(Checkpoint(packed), IDS)).abs().mean() < 5e-3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"samples": 0, "search_paths": 0}, "rotates its inputs"),
        ({"method": "rtn", "bits": 3, "group_size": 32}, "no block type holds"),
    ],
)
def test_codes_that_gguf_cannot_hold_are_refused_with_the_remedy(original, settings, cause, tmp_path):
    packed = nybble.quantize(original, tmp_path / "packed", progress=False, **settings)
    with pytest.raises(NybbleError, match=f"{cause}.*nybble quantize --target gguf"):
        export(packed, tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["packed"]


def test_dense_matrices_take_the_dtype_and_no_file_is_replaced(original, tmp_path):
    file = export(original, tmp_path / "model.gguf", dtype="bfloat16")
    types = {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}
    assert (types["token_embd.weight"], types["output_norm.weight"]) == ("BF16", "F32")
    with pytest.raises(NybbleError, match="already exists"):
        export(original, file)
    with pytest.raises(NybbleError, match="Use --format gguf"):
        nybble.export(original, tmp_path / "other.gguf")
