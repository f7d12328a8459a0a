"""How much calibration text a model gets, and the part of it that the model writes."""

import contextlib
import shutil

import pytest

import nybble
from nybble import text_writer
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.data.degeneration import before_degeneration
from nybble_quantize.data.prompts import Prompts
from nybble_quantize.job import own_text, pipeline, writer_plan
from nybble_quantize.job.journal import Journal
from nybble_quantize.job.recipe import Recipe
from tests.families.table import tiny_config
from tests.models import TEMPLATE, held_out_prose, random_ids, save_tokenizer

OWN = {"method": "gptq", "allocation": "uniform", "calibration": "self", "samples": 8, "seq_len": 64}
QUIET = {"threads": 1, "progress": False}


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


def spec_of(family, **sizes):
    return read_layout(tiny_config(family, max_position_embeddings=4096, **sizes).to_dict()).spec


@pytest.mark.parametrize(("width", "samples"), [(128, 64), (8192, 64), (14336, 160), (28672, 384), (53248, 512)])
def test_the_default_amount_grows_with_the_widest_input(width, samples):
    spec = spec_of("llama", intermediate_size=width)
    recipe = Recipe().resolved(spec)
    assert (recipe.samples, recipe.seq_len, recipe.writes_text) == (samples, 512, width > 8192)
    assert recipe.num_tokens <= Recipe().num_tokens  # or too little of a user's text would be read
    assert Recipe(seq_len=2048).resolved(spec).samples == max(64, samples // 4)
    for settings in ({"calibration": "built-in"}, {"calibration": "mine.txt"}, {"samples": 64}, {"method": "rtn"}):
        assert not Recipe(**settings).resolved(spec).writes_text
    assert not Recipe(method="rtn", allocation="measured").resolved(spec).writes_text  # it has no Hessians


def test_an_expert_counts_as_wider_by_the_share_of_tokens_that_it_misses():
    spec = spec_of("mixtral", intermediate_size=3584, num_local_experts=8, num_experts_per_tok=2)
    assert Recipe().resolved(spec).samples == Recipe().resolved(spec_of("llama", intermediate_size=14336)).samples


def test_an_interrupted_run_writes_the_same_text_and_a_resumed_one_does_not_write_it_again(tiny, tmp_path, monkeypatch):
    whole = nybble.inspect(nybble.quantize(tiny, tmp_path / "whole", **OWN, **QUIET))
    assert whole["recipe"]["calibration"] == {
        "text": "the model's own text",
        "samples": 8,
        "seq_len": 64,
        "num_tokens": 512,
        "own_text": {"num_tokens": 512, "bits": 8},
    }
    write, seeds = text_writer._EngineWriter.write, []

    def interrupted(writer, prompts, *arguments):
        seeds.extend(prompts)
        if len(seeds) == 2:
            raise KeyboardInterrupt
        return write(writer, prompts, *arguments)

    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(own_text, "_MAX_ROUND_PROMPTS", 1)
        patch.setattr(own_text, "_TRIAL_PROMPTS", 1)
        patch.setattr(text_writer._EngineWriter, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            nybble.quantize(tiny, tmp_path / "q", **OWN, **QUIET)
        patch.setattr(pipeline, "calibration_windows", stop)
        with pytest.raises(KeyboardInterrupt):
            nybble.quantize(tiny, tmp_path / "q", **OWN, **QUIET)
    assert seeds[:3] == [0, 1, 1]

    monkeypatch.delattr(text_writer, "_EngineWriter")
    assert nybble.inspect(nybble.quantize(tiny, tmp_path / "q", **OWN, **QUIET))["checksums"] == whole["checksums"]
    assert not [path for path in (tmp_path / "q").iterdir() if path.is_dir()]


def test_by_default_the_model_writes_what_the_built_in_corpus_lacks(tiny, tmp_path, monkeypatch):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(held_out_prose()[:300], encoding="utf-8")
    monkeypatch.setattr(corpora, "CALIBRATION", corpus)
    monkeypatch.setattr("nybble_quantize.data.amount.USUAL_TOKENS", 256)
    quantizer, seen = pipeline.LayerQuantizer, []
    monkeypatch.setattr(pipeline, "LayerQuantizer", lambda *given: seen.append(given) or quantizer(*given))

    packed = nybble.quantize(tiny, tmp_path / "q", **OWN | {"calibration": None}, **QUIET)
    record = nybble.inspect(packed)["recipe"]["calibration"]
    assert record["text"] == "built-in corpus and the model's own text"
    assert record["own_text"]["num_tokens"] == 512 - len(Tokenizer(tiny).encode(corpus.read_text().strip()))
    (windows,) = [given.calibration for given in seen[-1] if isinstance(given, pipeline.preflight.Texts)]
    assert [len(window) for window in windows] == [64] * 8 and min(len(set(window)) for window in windows) > 10


def test_a_copy_that_does_not_fit_is_refused_and_the_remedy_works(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writer_plan, "free_memory_bytes", lambda: 1000)
    with pytest.raises(NybbleError, match=r"whole model runs at 8 bits.*--calibration built-in"):
        nybble.quantize(tiny, tmp_path / "q", **OWN, **QUIET)
    packed = nybble.quantize(tiny, tmp_path / "q", **OWN | {"calibration": "built-in"}, **QUIET)
    assert nybble.inspect(packed)["recipe"]["calibration"]["text"] == "built-in corpus"


def test_by_default_a_copy_that_does_not_fit_leaves_the_built_in_corpus_and_a_note(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writer_plan, "free_memory_bytes", lambda: 1000)
    monkeypatch.setattr("nybble_quantize.data.amount.USUAL_TOKENS", 100)
    summary = nybble.inspect(nybble.quantize(tiny, tmp_path / "q", seq_len=8, **QUIET))
    assert summary["recipe"]["calibration"]["text"] == "built-in corpus"
    assert "only the built-in corpus is used" in summary["cost"]["notes"][0]


def test_a_file_named_self_is_read_as_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").write_text("mine")
    assert corpora.read_calibration("self", None, num_tokens=1) == []
    for source in ("./self", tmp_path / "self"):
        assert corpora.read_calibration(source, None, num_tokens=1) == ["mine"]
        assert not Recipe(calibration=corpora.calibration_name(source), samples=1000).writes_text
    with pytest.raises(NybbleError, match="Only quantize and compare"):
        nybble.sensitivity("./absent", calibration="self")


def test_loops_and_counting_are_cut_off_and_real_text_is_not(tiny):
    tokenizer = Tokenizer(tiny)
    start = tokenizer.encode(held_out_prose()[:300])
    for tail in ("So it goes on and on, as it always has. " * 30, " ".join(map(str, range(300))), "\n" * 300):
        kept = before_degeneration(start + tokenizer.encode(tail))
        assert len(start) - 20 < len(kept) < len(start) + 40
    texts = [tokenizer.encode(row)[:384] for row in corpora.read_rows(corpora.HELD_OUT) if isinstance(row, str)]
    assert sum(len(before_degeneration(ids)) for ids in texts) > 0.9 * sum(map(len, texts))


@pytest.mark.parametrize("usable_every", [2, 8])
def test_empty_and_looping_answers_are_left_out_and_too_many_are_an_error(tiny, tmp_path, usable_every):
    class Stammerer:
        def write(self, prompts, max_tokens, on_tokens):
            unusable = [[1], [7, 8] * 50]
            return [unusable[seed // 2 % 2] if seed % usable_every else random_ids(50, seed) for seed in prompts]

    def write():
        opened = contextlib.nullcontext(Stammerer())
        journal = Journal(identity={})
        return own_text.write_own_text(lambda _: opened, tokenizer, journal, tmp_path, num_tokens=3000, context=200)

    tokenizer = Tokenizer(tiny)
    if usable_every == 8:
        with pytest.raises(NybbleError, match=r"28 of 32 answers were empty or repeated.*--calibration"):
            write()
        assert not list(tmp_path.iterdir())
        return
    end = -len(tokenizer.encode("\n\n"))
    answers = [list(document[end - 50 : end]) for document in write()]
    assert len(answers) > 16 and answers == [random_ids(50, 2 * index) for index in range(len(answers))]


@pytest.mark.parametrize("template", [None, "{{ strftime_now('%d %B %Y') }}" + TEMPLATE], ids=["base", "chat"])
def test_prompts_are_varied_and_do_not_change_with_the_day(tiny, tmp_path, template):
    shutil.copy(tiny / "config.json", tmp_path)
    save_tokenizer(tmp_path, template)
    tokenizer = Tokenizer(tmp_path)
    prompts = Prompts(tokenizer)
    texts = [tokenizer.decode(prompts.encode(index)) for index in range(800)]
    assert len(set(texts)) > 600
    for sign in ("#include", "import", "\\section", '"parameters"', "。", "статья"):
        assert any(sign in text.lower() for text in texts), sign
    chats = [text for text in texts if text.endswith("<|start|>assistant\n" if template else "Assistant:")]
    assert 100 < len(chats) < 600
    assert template is None or all(text.startswith("16 June 2025") for text in chats)
