"""The tokenizer, the chat templates and the generation settings in a GGUF file."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from nybble import NybbleError
from nybble_model.storage.folder import read_generation_config
from nybble_model.storage.gguf.pre_tokenizers import PRE_TOKENIZERS
from nybble_model.text.tokenizer import Tokenizer
from tests.model.gguf.files import CHAT_FILE, RECORDED, changed, write_gguf
from tests.model.gguf.make_fixtures import CHAT_TEXTS
from tests.models import held_out_prose


def under_ggml(**settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def test_ids_are_llama_cpps_and_user_defined_tokens_are_whole_but_not_special():
    tokenizer = Tokenizer(CHAT_FILE)
    for index, text in enumerate(CHAT_TEXTS):
        assert tokenizer.encode(text) == RECORDED[f"text-{index}"].tolist()
        assert tokenizer.decode(tokenizer.encode(text)) == text
    (think,), (turn,) = tokenizer.encode("<think>"), tokenizer.encode("<|im_start|>")
    assert think not in tokenizer.special_ids and turn in tokenizer.special_ids
    assert tokenizer.token_bytes(287) == b""  # a spare row of the embedding


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(adds_space, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*held_out_prose()[:6000].splitlines(), *["a    b      c"] * 30]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(500)
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 241]
    settings = under_ggml(
        model="llama",
        tokens=[original.id_to_piece(id_) for id_ in ids],
        scores=[original.get_score(id_) for id_ in ids],
        token_type=list(map(int, types)),
        add_space_prefix=adds_space,
    )
    tokenizer = Tokenizer(write_gguf(tmp_path / "vocabulary.gguf", settings))
    for text in (held_out_prose()[6000:9000], " naïve\t你好" + "".join(" " * count + "x" for count in range(12))):
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(original.encode(text)) == text


def test_gemma_4_merges_characters_and_always_begins_with_bos(tmp_path):
    settings = under_ggml(
        model="gemma4",
        tokens=["<bos>", "<0x21>", "▁", "a", "\n", "▁a", "\n\n"],
        token_type=[3, 6, 1, 1, 1, 1, 1],
        merges=["▁ a", "\n \n"],
        bos_token_id=0,
        add_bos_token=False,
    )
    assert Tokenizer(write_gguf(tmp_path / "vocabulary.gguf", settings)).encode("a a\n\n!") == [0, 3, 5, 6, 1]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["fooBar", "'s", " 12345", "好"]),
        ("smollm", ["fooBar", "'s", " ", *"12345", "好"]),
        ("llama-bpe", ["fooBar", "'s", " ", "123", "45", "好"]),
        ("qwen35", ["fooBar", "'s", " ", *"12345", "好"]),
        ("tekken", ["foo", "Bar", "'s", " ", *"12345", "好"]),
        ("gpt-4o", ["foo", "Bar's", " ", "123", "45", "好"]),
        ("kimi-k2", ["foo", "Bar's", " ", "123", "45", "好"]),
        ("deepseek-v3", ["fooBar", "'s", " ", "123", "45", "好"]),
    ],
)
def test_each_pattern_splits_words_in_its_own_way(name, words):
    splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in PRE_TOKENIZERS[name].patterns]
    pieces = tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str("fooBar's 12345好")
    assert [word for word, _ in pieces] == words


def test_named_templates_and_the_tokens_around_a_text(tmp_path):
    templates = {"tokenizer.chat_template.tool_use": "{{ bos_token }} {{ messages | length }}"}
    settings = under_ggml(add_bos_token=True, add_eos_token=True, bos_token_id=0, eos_token_id=2)
    tokenizer = Tokenizer(changed("qwen3", tmp_path, templates | settings))
    assert tokenizer.surrounding_ids == ([0], [2])
    assert tokenizer.render_chat([{"role": "user", "content": "a"}], tools=[{"name": "f"}]) == "<|im_start|> 1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "unheard-of"}, "pre-tokenizer 'unheard-of'"),
        ({"model": "t5"}, "kind 't5'"),
        ({"tokens": ...}, "holds no tokenizer"),
        ({"merges": ["q? z?"]}, "Cannot load the tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_names_the_way_out(settings, message, tmp_path):
    with pytest.raises(NybbleError, match=f"{message}.*--tokenizer"):
        Tokenizer(changed("qwen3", tmp_path, under_ggml(**settings)))


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|end|>", "<eos>"], [0, 1, 2, 3]),
        (["<|end|>", "<|call|>", "<|return|>"], [0, 2, 3, 4]),
        (["<|end|>", "<|calls|>", "<|flush|>"], [0, 2, 3, 4]),
    ],
)
def test_generation_settings_have_every_end_of_a_turn_and_the_files_sampling(tokens, ends, tmp_path):
    settings = under_ggml(
        tokens=["</s>", *tokens, "<|im_end|>"], token_type=[3] * (len(tokens) + 1) + [1], eos_token_id=0
    )
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    fields = read_generation_config(write_gguf(tmp_path / "vocabulary.gguf", settings | sampling))
    assert fields == {"temperature": 0.6, "top_k": 20, "eos_token_id": ends}


def test_an_end_of_turn_that_is_typed_as_a_word_is_a_control_token(tmp_path):
    settings = under_ggml(model="llama", tokens=["<unk>", "<s>", "</s>", "<end_of_turn>"], token_type=[2, 3, 3, 1])
    tokenizer = Tokenizer(write_gguf(tmp_path / "vocabulary.gguf", settings))
    assert tokenizer.encode("<end_of_turn>") == [1, 3]
    assert 3 in tokenizer.special_ids


def test_lists_of_tokens_are_read_without_ids_that_the_vocabulary_lacks(tmp_path):
    settings = under_ggml(tokens=list("abcd"), eos_token_id=0, eos_token_ids=[0, 2, 9], suppress_tokens=[3, 4, -1])
    fields = read_generation_config(write_gguf(tmp_path / "vocabulary.gguf", settings))
    assert fields == {"eos_token_id": [0, 2], "suppress_tokens": [3]}


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_begins_with_one_bos_if_the_file_or_its_template_asks_for_it(start, adds_bos, tmp_path):
    settings = under_ggml(model="llama", tokens=["<unk>", "<s>", "a"], token_type=[2, 3, 1], add_bos_token=adds_bos)
    settings["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    prompt = Tokenizer(write_gguf(tmp_path / "vocabulary.gguf", settings)).render_chat(
        [{"role": "user", "content": "a"}]
    )
    assert prompt == ("<s>a" if adds_bos or start else "a")


def test_a_token_of_absurd_length_is_refused(tmp_path):
    with pytest.raises(NybbleError, match="none may be longer than 4096 characters"):
        Tokenizer(write_gguf(tmp_path / "vocabulary.gguf", under_ggml(model="llama", tokens=["a", "a" * 5000])))


def test_all_that_the_http_process_reads_of_a_file_needs_no_torch():
    program = f"""
import sys
from pathlib import Path
from nybble_model.storage.folder import read_config, read_generation_config
from nybble_model.text.tokenizer import Tokenizer
path = Path({json.dumps(str(CHAT_FILE))})
read_config(path), read_generation_config(path), Tokenizer(path)
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
