"""A text that is tokenized in windows gets the ids that the library gives it whole."""

import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from nybble_model.text import long_text
from nybble_model.text import tokenizer as ours
from tests.models import held_out_prose

RUNS = ["a", "ab", "7", "123", " ", "\n", " \n", "=", "é", "漢", "🙂", "<|end|>"]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(kind):
    backend, alphabet = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), []
    if kind == "byte-level":
        split = pre_tokenizers.Split(Regex(WORDS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as in Llama 2, where the whole text is one word
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = ["<s>", "<unk>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special, initial_alphabet=alphabet, max_token_length=12, show_progress=False
    )
    backend.train_from_iterator([*held_out_prose()[:9000].splitlines(), *[run * 40 for run in RUNS[:8]] * 9], trainer)
    return backend


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece"])
def test_prose_and_long_runs_get_the_ids_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 500)
    monkeypatch.setattr(long_text, "_MARGIN_CHARS", 64)
    backend, prose, rng = trained(kind), held_out_prose(), random.Random(0)
    before, after = long_text.surrounding_ids(backend)
    texts = [prose[:5000], *(run * 1500 for run in RUNS)]
    for _ in range(30):
        parts = [
            rng.choice([prose[rng.randrange(5000) :][:90], rng.choice(RUNS) * rng.randrange(700)]) for _ in range(9)
        ]
        texts.append("".join(parts))
    for text in texts:
        pieces = list(long_text.encode_in_pieces(backend, text))
        assert [*before, *(id_ for piece in pieces for id_ in piece), *after] == backend.encode(text).ids
    for text in (prose[:5000], "a" * 5000, "7" * 5000):
        assert len(list(long_text.encode_in_pieces(backend, text))) >= 10


def test_a_models_tokenizer_takes_a_text_of_several_windows(tiny):
    text = ("漢 " + held_out_prose() * 9)[: long_text.WINDOW_CHARS + 9000]
    expected = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text).ids
    assert len(text) > long_text.WINDOW_CHARS and ours.Tokenizer(tiny).encode(text) == expected
