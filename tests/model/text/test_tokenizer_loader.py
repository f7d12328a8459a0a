"""Tokenizers in every spelling that is published, against transformers' AutoTokenizer."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers

from nybble import LLM, NybbleError
from nybble_model.architecture.families import FAMILIES
from nybble_model.architecture.wrappers import WRAPPERS
from nybble_model.text.tokenizer import Tokenizer
from tests.families.table import VOCAB
from tests.models import TEMPLATE, edit_json, held_out_prose

TEXTS = ["Hello there, it's 12345.", " a  b\n\n\tc ", "e\u0301 漢🙂", "<s>a</s> b<|end|>c<|endoftext|> d", ""]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def vocabularies(tiny, tmp_path_factory):
    """A folder for each form of vocabulary, with no other file."""
    root = tmp_path_factory.mktemp("vocabularies")
    folders = {name: root / name for name in ("byte-level", "vocab.json", "sentencepiece", "tokenizer.model")}
    for folder in folders.values():
        folder.mkdir()
    shutil.copy(tiny / "tokenizer.json", folders["byte-level"])
    tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).model.save(str(folders["vocab.json"]))

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(  # with Llama 2's settings
        sentence_iterator=(line for line in held_out_prose().splitlines() if line.isascii()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folders["tokenizer.model"] / "tokenizer.model").write_bytes(model.getvalue())
    backend = transformers.LlamaTokenizer.from_pretrained(folders["tokenizer.model"]).backend_tokenizer
    backend.pre_tokenizer = None  # as transformers 4 wrote it
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.save(str(folders["sentencepiece"] / "tokenizer.json"))
    return folders


def make_folder(vocabulary, folder, model_type, **settings):
    shutil.copytree(vocabulary, folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def check_agreement(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert (ours.named_tokens, ours.eos_token_id) == (theirs.special_tokens_map, theirs.eos_token_id)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids and ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("model_type", [*FAMILIES, *WRAPPERS])
def test_every_family_gets_the_class_that_transformers_chooses(vocabularies, model_type, tmp_path):
    is_gemma = model_type.startswith("gemma")
    own = ["GemmaTokenizer", "LlamaTokenizerFast"] if is_gemma else ["GPT2TokenizerFast", "Qwen2Tokenizer"]
    vocabulary = vocabularies["sentencepiece" if is_gemma else "byte-level"]
    check_agreement(make_folder(vocabulary, tmp_path / "bare", model_type))
    for name in [*own, "PreTrainedTokenizerFast", "TokenizersBackend", "NoSuchTokenizer"]:
        check_agreement(make_folder(vocabulary, tmp_path / name, model_type, tokenizer_class=name))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("form", ["sentencepiece", "tokenizer.model"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": True, "add_bos_token": True},
        {"legacy": False, "add_prefix_space": False, "add_bos_token": False, "add_eos_token": True},
        {"eos_token": {"__type": "AddedToken", "content": "</s>", "normalized": True}, "pad_token": None},
    ],
)
def test_sentencepiece_agrees_in_old_spellings(vocabularies, model_type, form, settings, tmp_path):
    folder = make_folder(vocabularies[form], tmp_path / "a", model_type, tokenizer_class="LlamaTokenizer", **settings)
    check_agreement(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": VOCAB}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))
    check_agreement(folder)


@pytest.mark.parametrize("form", ["byte-level", "vocab.json"])
def test_gpt2_has_the_named_tokens_of_its_class(vocabularies, form, tmp_path):
    folder = make_folder(vocabularies[form], tmp_path / "a", "gpt2")
    check_agreement(folder)
    assert Tokenizer(folder).named_tokens["bos_token"] == "<|endoftext|>"


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_byte_level_vocabulary_labelled_as_llamas_keeps_its_spaces(vocabularies, model_type, tmp_path):
    folder = make_folder(vocabularies["byte-level"], tmp_path / "a", model_type, tokenizer_class="LlamaTokenizerFast")
    tokenizer, text = Tokenizer(folder), " a b  c\n"
    ids = tokenizer.encode(text)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == tokenizer.decode(ids) == text


@pytest.fixture
def old_llama(vocabularies, tiny_copy):
    """A model with a tokenizer.model and no tokenizer.json."""
    (tiny_copy / "tokenizer.json").unlink()
    shutil.copy(vocabularies["tokenizer.model"] / "tokenizer.model", tiny_copy)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tiny_copy / "tokenizer_config.json").write_text(json.dumps(settings))
    return tiny_copy


def test_a_model_with_only_tokenizer_model_is_served_and_its_tokenizer_needs_no_torch(old_llama):
    llm = LLM(old_llama)
    library = sentencepiece.SentencePieceProcessor(model_file=str(old_llama / "tokenizer.model"))
    assert llm.tokenizer.encode(TEXTS[0]) == library.encode(TEXTS[0], add_bos=True)
    assert llm.generate("a", grammar='start: "yes" | "no"').text in ("yes", "no")
    code = "import sys, pathlib; from nybble_model.text.tokenizer import Tokenizer\n"
    code += "Tokenizer(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, old_llama], check=True)


def test_a_chat_answer_decodes_as_in_transformers_and_a_continuation_keeps_its_space(old_llama):
    llm, theirs = LLM(old_llama), transformers.AutoTokenizer.from_pretrained(old_llama)
    options = {"max_tokens": 2, "logit_bias": {theirs.convert_tokens_to_ids("▁the"): 100}}
    answer = llm.chat("Hello", **options)
    assert answer.text == theirs.decode(answer.token_ids) == "the the"
    begun = [*HELLO, {"role": "assistant", "content": "In"}]
    assert llm.chat(begun, template={"continue_final_message": True}, **options).text == " the the"
    assert llm.generate("In", **options).text == " the the"


def test_a_damaged_tokenizer_model_is_named(old_llama):
    (old_llama / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(NybbleError, match="not a SentencePiece model"):
        Tokenizer(old_llama)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_again_read_the_same(tiny, tiny_copy, encoding):
    (tiny_copy / "additional_chat_templates").mkdir()
    (tiny_copy / "additional_chat_templates/tool_use.jinja").write_text("tools" + TEMPLATE)
    edit_json(tiny_copy / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    before = Tokenizer(tiny_copy)
    for path in [*tiny_copy.glob("*.json"), *tiny_copy.rglob("*.jinja")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    after = Tokenizer(tiny_copy)
    assert after.to_json() == before.to_json() and after.render_chat(HELLO) == before.render_chat(HELLO)
    assert after.render_chat(HELLO, tools=[{}]).startswith("tools<|start|>")
