"""`LLM.embed` against sentence-transformers, and on quantized checkpoints, GGUF files and several ranks."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from tests.adapters import save_adapter
from tests.embedders import MAX_TOKENS, save_decoder, save_embedder, texts
from tests.mock_hub import MockHub
from tests.model.export.gguf_models import SIZES
from tests.model.gguf.files import changed
from tests.models import edit_json, held_out_prose, random_ids

EXACT = {"device": "cpu", "dtype": "float32", "threads": 1, "progress": False}
SMALL_STEPS = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
ALL_MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


def with_everything(modules, width):
    return [
        modules.Pooling(width, ALL_MODES, include_prompt=False),
        modules.Dense(6 * width, 48, use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.Dense(48, 48, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(48),
        modules.Normalize(),
    ]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def elaborate(decoder, tmp_path_factory):
    """Its folder, and the library's model."""
    folder = tmp_path_factory.mktemp("elaborate")
    return folder, save_embedder(decoder, folder, with_everything, default_prompt_name="query", truncate_dim=40)


@pytest.fixture
def copy(elaborate, tmp_path):
    return shutil.copytree(elaborate[0], tmp_path / "copy")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_matches_the_library(decoder, tmp_path, include_prompt):
    theirs = save_embedder(decoder, tmp_path, lambda m, width: [m.Pooling(width, ALL_MODES, include_prompt)])
    with LLM(tmp_path, **EXACT, **SMALL_STEPS) as llm:
        for options in ({}, {"prompt_name": "query"}, {"prompt": "Say:"}):
            assert_close(llm.embed(texts()[:3], **options), theirs.encode(list(texts()[:3]), **options))
        assert_close(llm.embed(texts()), theirs.encode(list(texts())))
        assert_close(llm.embed("Hello", normalize=True), theirs.encode("Hello", normalize_embeddings=True))


def test_modules_the_default_prompt_and_the_length_limit_match_the_library(elaborate):
    folder, theirs = elaborate
    long = [*texts(), held_out_prose()[:20_000]]
    with LLM(folder, **EXACT, **SMALL_STEPS) as llm:
        assert_close(llm.embed(long, truncate_prompt_tokens=-1), theirs.encode(long))
        assert_close(llm.embed("Hello", prompt_name="document"), theirs.encode_document("Hello"))
        cut = theirs.encode("Hello", truncate_dim=8, normalize_embeddings=True)
        assert_close(llm.embed("Hello", dimensions=8), cut)
        with pytest.raises(NybbleError, match=rf"length is {MAX_TOKENS} tokens, and input\[1\] has \d+ tokens"):
            llm.embed(["Hello", long[-1][:900]])
        with pytest.raises(NybbleError, match="loaded to embed text"):
            llm.generate("Hello")
    with LLM(folder, max_model_len=200, **EXACT) as llm:
        assert llm.embed(random_ids(200)).shape == (40,)


@pytest.mark.parametrize("side", ["left", "right"])
def test_files_in_the_form_of_qwen3_embedding(decoder, tmp_path, side):
    """An older release wrote them. The config names a model with a head, which the weights lack."""
    from sentence_transformers import SentenceTransformer

    save_embedder(decoder, tmp_path)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 50, "do_lower_case": true}')
    pooling = {"word_embedding_dimension": 80, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    shutil.rmtree(tmp_path / "2_Normalize")
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(list(texts()))
    with LLM(tmp_path, **EXACT) as llm:
        assert_close(llm.embed(texts(), truncate_prompt_tokens=-1), expected)
    with pytest.raises(NybbleError, match="no language-model head"):
        LLM(tmp_path, runner="generate", **EXACT)


def test_a_model_that_takes_messages_gets_its_chat_template(tmp_path):
    decoder = save_decoder(tmp_path / "decoder", "llama", has_template=True)
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    theirs = save_embedder(decoder, tmp_path / "embedder", transformer=options)
    inputs = [*texts(), held_out_prose()[:900]]
    with LLM(tmp_path / "embedder", **EXACT) as llm:
        for name in (None, "query"):
            actual = llm.embed(inputs, prompt_name=name, truncate_prompt_tokens=-1)
            assert_close(actual, theirs.encode(inputs, prompt_name=name))


def test_a_generative_model_embeds_if_asked_with_any_adapter(tiny, tmp_path):
    import peft

    ids = random_ids(40)
    save_adapter(tiny, tmp_path)
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path)
    with torch.no_grad():
        plain = transformers.AutoModel.from_pretrained(tiny)(torch.tensor([ids])).last_hidden_state[0].numpy()
        changed_rows = adapted.base_model.model.model(torch.tensor([ids])).last_hidden_state[0].numpy()

    with LLM(tiny, runner="pooling", backend="reference", **EXACT) as llm:
        assert_close(llm.embed(ids), plain[-1] / np.linalg.norm(plain[-1]))
    overrides = {"pooling_type": "MEAN", "normalize": False, "dimensions": 16}
    with LLM(tiny, convert="embed", pooler_config=overrides, enable_lora=True, **EXACT) as llm:
        llm.load_lora_adapter("mine", tmp_path)
        assert_close(llm.embed(ids), plain.mean(0)[:16])
        assert_close(llm.embed(ids, model="mine"), changed_rows.mean(0)[:16])
    with LLM(tiny, **EXACT) as llm, pytest.raises(NybbleError, match="--runner pooling"):
        llm.embed(ids)


def test_an_adapter_keeps_its_bases_modules_and_cannot_bring_its_own(decoder, elaborate, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(decoder, adapter, target_modules=["q_proj"])
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(elaborate[0]))
    merged = nybble.quantize(adapter, tmp_path / "merged", method="rtn", bits=8, progress=False)
    assert (merged / "2_Dense/model.safetensors").is_file() and (merged / "modules.json").is_file()
    shutil.copy(elaborate[0] / "modules.json", adapter)
    with pytest.raises(NybbleError, match="modules of its own"):
        LLM(adapter, **EXACT)


def test_a_checkpoint_keeps_the_files_and_needs_no_head(elaborate, tmp_path, monkeypatch):
    folder, theirs = elaborate
    with MockHub() as hub:
        hub.add_repo("org/embedder", folder)
        hub.use_in_this_process(monkeypatch, tmp_path / "home")
        packed = nybble.quantize("org/embedder", tmp_path / "packed", method="rtn", bits=8, progress=False)
    with LLM(packed, **EXACT) as llm:
        ours, expected = llm.embed(texts()[:3]), theirs.encode(list(texts()[:3]))
    cosines = (ours * expected).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() > 0.995
    with pytest.raises(NybbleError, match="no language-model head"):
        LLM(packed, runner="generate", **EXACT)
    edit_json(packed / "1_Pooling/config.json", include_prompt=True)
    with pytest.raises(NybbleError, match="1_Pooling/config.json was changed.*--pooler-config"):
        LLM(packed, **EXACT)
    with pytest.raises(NybbleError, match="embedding model cannot write calibration text"):
        nybble.quantize(folder, tmp_path / "other", calibration="self", progress=False)


def test_pipeline_stages_give_the_same_bits_with_bits(elaborate):
    settings = {"bits": 4, "device": "cpu", "threads": 1, "progress": False}
    with LLM(elaborate[0], **settings) as llm:
        alone = np.stack([llm.embed(text, truncate_prompt_tokens=-1) for text in texts()])
    with LLM(elaborate[0], pipeline_parallel_size=2, **settings, **SMALL_STEPS) as llm:
        np.testing.assert_array_equal(llm.embed(texts(), truncate_prompt_tokens=-1), alone)


def test_a_gguf_file_states_its_pooling(tmp_path):
    ids = list(range(5, 25))
    with LLM(changed("qwen3", tmp_path), runner="pooling", pooler_config={"pooling_type": "MEAN"}, **EXACT) as llm:
        expected = llm.embed(ids)
    (tmp_path / "mean").mkdir()
    with LLM(changed("qwen3", tmp_path / "mean", {"qwen3.pooling_type": 1}), **EXACT) as llm:
        np.testing.assert_array_equal(llm.embed(ids), expected)
    with pytest.raises(NybbleError, match="pooling_type to 4"):
        LLM(changed("qwen3", tmp_path, {"qwen3.pooling_type": 4}), **EXACT)


def test_an_export_to_gguf_keeps_the_pooling_or_is_refused(tmp_path):
    decoder = save_decoder(tmp_path / "decoder", **SIZES)
    theirs = save_embedder(decoder, tmp_path / "embedder", lambda m, width: [m.Pooling(width, "mean"), m.Normalize()])
    nybble.export(tmp_path / "embedder", tmp_path / "mean.gguf", format="gguf", progress=False)
    with LLM(tmp_path / "mean.gguf", **EXACT) as llm:
        assert_close(llm.embed(texts()[2]), theirs.encode(texts()[2]))
    edit_json(tmp_path / "embedder/1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(NybbleError, match="GGUF cannot hold an embedder with the pooling max"):
        nybble.quantize(tmp_path / "embedder", tmp_path / "max.gguf", target="gguf", progress=False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"model_type": "bert"}, "'bert'.*both directions"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("config.json", {"architectures": ["Qwen3BidirectionalModel"]}, "Qwen3BidirectionalModel"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "max_length"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "encode"}}}, "method"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ("1_Pooling/config.json", {"pooling_mode": "mean"}, "in_features"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.PReLU"}, "PReLU"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"bias": False}, "'linear.bias', which its module has no place for"),
        ("modules.json", {"type": "sentence_transformers.models.Router"}, "module Router"),
        ("modules.json", {"type": "custom.Dense"}, "module custom.Dense"),
        ("modules.json", {"type": "sentence_transformers.models.Pooling"}, "its only Pooling"),
        ("modules.json", {"path": "../2_Dense"}, "Dense module in '../2_Dense'"),
        ("modules.json", {"path": "3_Normalize"}, "lacks in_features"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(copy, name, changes, message):
    if name == "modules.json":
        listed = json.loads((copy / name).read_text())
        listed[2] |= changes
        (copy / name).write_text(json.dumps(listed))
    else:
        edit_json(copy / name, **changes)
    with pytest.raises(NybbleError, match=message):
        LLM(copy, **EXACT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pooler_config": {"pooling_type": "MEAN"}}, "6 kinds of pooling"),
        ({"pooler_config": {"dimensions": 41}}, "Use 1 to 40"),
        ({"pooler_config": {"dimensions": 9}, "hf_overrides": {"matryoshka_dimensions": [8]}}, "trained for: 8, 40"),
        ({"speculative_config": {"method": "ngram"}}, "no use for a model that embeds"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(elaborate, settings, message):
    with pytest.raises(NybbleError, match=message):
        LLM(elaborate[0], **settings, **EXACT)


def test_an_embedding_that_is_not_finite_is_an_error(copy):
    path = copy / "2_Dense/model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"linear.bias": tensors["linear.bias"] * torch.nan}, path)
    with LLM(copy, **EXACT) as llm, pytest.raises(NybbleError, match="not finite"):
        llm.embed("Hello")
