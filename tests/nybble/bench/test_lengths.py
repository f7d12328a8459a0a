"""The prompts of `nybble bench` have the lengths that were asked for, whatever the server's tokenizer."""

import asyncio
import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from nybble.bench.words import LEAD, measure_pieces
from nybble_model.errors import NybbleError
from tests.models import held_out_prose
from tests.nybble.bench.test_bench import END, TOKEN, bench, mock, text_of, usage_chunk


def trained(kind):
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "across spaces":
        tokenizer.normalizer = normalizers.Replace(" ", "_")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "byte-level" else pre_tokenizers.Metaspace()
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    tokenizer.train_from_iterator(held_out_prose()[:10_000].split("."), trainer(vocab_size=500, show_progress=False))
    return lambda text: len(tokenizer.encode(text).ids)


def words(text):
    return len(text.split())


def counter(kind):
    rules = {"words": words, "characters": len, "a guess from the characters": lambda text: 1 + len(text) // 4}
    return rules.get(kind) or trained(kind)


@pytest.mark.parametrize(
    "kind", ["words", "characters", "a guess from the characters", "byte-level", "unigram", "across spaces"]
)
def test_a_text_has_the_asked_length(kind):
    count = counter(kind)

    async def with_template(text):
        return count(text) + 7

    pieces = asyncio.run(measure_pieces(with_template, count(LEAD) + 7))
    rng = random.Random(0)
    for length in [*range(8, 80), 1000, 5001]:
        text, claimed = pieces.draw(rng, length)
        assert claimed == length == count(LEAD + text) - count(LEAD)
    assert len({pieces.draw(rng, 40)[0] for _ in range(50)}) == 50  # or the prefix cache would hit


def run(count, *flags, reports_usage=True):
    served_count = count if reports_usage else None
    with mock(lambda number: [TOKEN, usage_chunk(served_count, bodies[number]), END], count=served_count) as (
        url,
        bodies,
    ):
        status, report, text = bench(url, "--seed=0", *flags)
    assert status == 0
    return bodies, report, text


def test_a_range_gives_every_length_in_it_and_the_longest_goes_first():
    flags = ["--endpoint=completions", "--input-len=20-23", "--prefix-len=30", "--output-len=2:4", "--requests=30"]
    bodies, report, _ = run(lambda text: 1 + len(text), *flags)  # with a BOS
    shapes = [(1 + len(text_of(body)), body["max_tokens"]) for body in bodies]
    assert shapes[0] == (53, 4) and [set(lengths) for lengths in zip(*shapes, strict=True)] == [
        {50, 51, 52, 53},
        {2, 3, 4},
    ]
    assert len({text_of(body)[:29] for body in bodies}) == 1
    assert (report["settings"]["input_len"], report["stages"][0]["num_off_length"]) == ([20, 23], 0)


def test_vllms_spellings_give_its_ranges():
    flags = ["--random-input-len=100", "--random-output-len=15", "--random-range-ratio=0.1", "--random-prefix-len=3"]
    settings = run(words, *flags, "--requests=1")[1]["settings"]
    assert (settings["input_len"], settings["output_len"], settings["prefix_len"]) == ([90, 110], [13, 17], 3)


def test_a_server_without_usage_needs_a_tokenizer_for_exact_lengths(tiny):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    assert "give --tokenizer" in run(None, "--requests=1", reports_usage=False)[2]
    bodies, _, text = run(None, "--requests=3", "--tokenizer", tiny, reports_usage=False)
    assert {len(tokenizer.encode(text_of(body)).ids) for body in bodies} == {128} and "--tokenizer" not in text


def test_lengths_that_come_out_wrong_are_reported(tiny):
    assert "another length in 2 prompts. Try --tokenizer" in run(lambda _: 7, "--requests=2")[2]
    assert "another length in 2 prompts. Leave out or correct" in run(len, "--requests=2", "--tokenizer", tiny)[2]


def test_a_line_of_text_is_sent_without_the_spaces_at_its_end(tmp_path):
    (tmp_path / "prompts.txt").write_text("One \t\n")
    assert text_of(run(words, "--prompts", tmp_path / "prompts.txt", "--requests=1")[0][0]) == "One"


def test_a_published_conversation_is_sent_without_its_answer(tmp_path):
    path = tmp_path / "alpaca.jsonl"
    path.write_text(json.dumps({"instruction": "Name a river.", "input": "", "output": "The Nile.", "topic": "Maps"}))
    assert run(words, "--prompts", path, "--requests=1")[0][0]["messages"] == [
        {"role": "user", "content": "Name a river."}
    ]
    assert run(words, "--prompts", path, "--requests=1", "--endpoint=completions")[0][0]["prompt"] == "Name a river."
    assert text_of(run(words, "--prompts", path, "--requests=1", "--text-column=topic")[0][0]) == "Maps"
    path.write_text('{"input_ids": [5, 6]}')
    with pytest.raises(NybbleError, match="token ids, which a chat cannot take"):
        run(words, "--prompts", path)
