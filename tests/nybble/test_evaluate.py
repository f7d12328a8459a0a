import json
import math
import statistics

import pytest
import torch
import transformers
from typer.testing import CliRunner

import nybble
from nybble import LLM, NybbleError
from nybble.cli import app
from nybble_quantize.quality.scoring import clustered_standard_error
from tests.families.table import VOCAB
from tests.models import held_out_prose, random_ids

IDS = random_ids(110)
WINDOWS = [IDS[start : start + 32] for start in range(0, len(IDS), 32)]  # the last is short


def evaluate(model, text=IDS, **settings):
    return nybble.evaluate(model, text, **{"seq_len": 32, "progress": False, "threads": 1} | settings)


def close_to(figures):
    return {key: value if isinstance(value, str) else pytest.approx(value, rel=1e-3) for key, value in figures.items()}


def load(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)


@torch.no_grad()
def kl_by_window(original, candidate):
    by_window = []
    for window in WINDOWS:
        p, q = (
            model(torch.tensor([window])).logits[0, :-1].double().log_softmax(-1) for model in (original, candidate)
        )
        by_window.append((p.exp() * (p - q)).sum(-1))
    return by_window


@pytest.fixture(scope="module")
def dequantized(packed, tmp_path_factory):
    return nybble.export(packed, tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


def test_the_standard_error_is_that_of_the_windows_means(tiny, packed, dequantized):
    means = [float(kl.mean()) for kl in kl_by_window(load(tiny), load(dequantized))[:3]]
    figures = evaluate(packed, windows=3)
    assert figures["kl"] == pytest.approx(statistics.mean(means), rel=1e-3)
    assert figures["kl_stderr"] == pytest.approx(statistics.stdev(means) / math.sqrt(3), rel=1e-2)
    assert evaluate(packed, windows=1)["kl_stderr"] is None


def test_the_standard_error_is_the_spread_of_the_mean_though_tokens_are_correlated():
    generator = torch.Generator().manual_seed(0)
    sizes = [40] * 11 + [7]
    means, errors = [], []
    for _ in range(400):
        shared = torch.randn(len(sizes), generator=generator).repeat_interleave(torch.tensor(sizes))
        values = shared + torch.randn(sum(sizes), generator=generator)
        means.append(float(values.mean()))
        errors.append(clustered_standard_error(values, sizes))
    assert statistics.mean(errors) == pytest.approx(statistics.stdev(means), rel=0.1)


def test_all_windows_are_scored_in_passes_of_any_size(packed, monkeypatch):
    figures = evaluate(packed, windows="all")
    assert (figures["num_windows"], figures["num_tokens"]) == (4, len(IDS) - 4)
    monkeypatch.setattr("nybble_quantize.quality.predictors._PASS_TOKENS", 96)
    monkeypatch.setattr("nybble_quantize.quality.predictors.ExactPredictor.max_batch_tokens", 64)
    assert evaluate(packed, windows="all") == close_to(figures)
    assert evaluate(packed, IDS[:33], windows="all")["num_windows"] == 1  # a lone last token predicts nothing


def test_as_served_gives_the_servers_own_log_probabilities(packed):
    served = evaluate(packed, as_served=True, device="cpu")
    with LLM(packed, device="cpu", threads=1, progress=False) as llm:
        answers = llm.generate(WINDOWS, max_tokens=0, echo=True, logprobs=0)
    logprobs = [logprob for answer in answers for logprob in answer.logprobs[1:]]
    exact = evaluate(packed, device="cpu")
    assert served["perplexity"] == pytest.approx(math.exp(-statistics.mean(logprobs)), rel=1e-6)
    assert served["perplexity"] != pytest.approx(exact["perplexity"], rel=1e-5)
    assert served["original_perplexity"] == pytest.approx(exact["original_perplexity"], rel=1e-5)
    assert (served["activations"], exact["activations"]) == ("int8", "float32")


def test_loaded_models_score_as_their_folders_do(tiny, packed, dequantized, tokenizer, caplog):
    expected = evaluate(packed)
    assert evaluate(packed, against=load(tiny)) == expected and not caplog.messages
    both = evaluate(load(dequantized), against=load(tiny), tokenizer=tokenizer)
    assert both == close_to(expected)


def test_a_hooked_model_runs_as_it_is_and_is_left_in_its_mode(tiny):
    hooked = load(tiny, attention_dropout=0.5)
    hooked.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.round(decimals=1))
    expected = torch.cat(kl_by_window(load(tiny), hooked)).mean().item()
    hooked.model.layers.train()
    assert evaluate(hooked, against=tiny)["kl"] == pytest.approx(expected, rel=1e-2) and expected > 1e-4
    assert hooked.model.layers[0].training and not hooked.training
    with pytest.raises(NybbleError, match="as_served needs a model whose weights nybble can read"):
        evaluate(hooked, against=tiny, as_served=True)


def test_a_family_that_nybble_lacks_is_scored(tokenizer):
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=VOCAB, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    original, other = (transformers.BloomForCausalLM(config).eval() for _ in range(2))
    expected = torch.cat(kl_by_window(original, other)).mean().item()
    assert evaluate(other, against=original, tokenizer=tokenizer)["kl"] == pytest.approx(expected, rel=1e-4)


def test_text_comes_as_objects_or_from_a_named_column(tiny, tmp_path):
    texts = held_out_prose().split("\n\n")[:2]
    rows = [{"id": "1", "article": text} for text in texts]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = evaluate(tiny, texts, windows=2)["perplexity"]
    assert evaluate(tiny, iter(texts), windows=2)["perplexity"] == expected
    assert evaluate(tiny, rows, windows=2, text_column="article")["perplexity"] == expected
    flags = ["--text", str(tmp_path / "a.jsonl"), "--text-column", "article", "--windows", "2", "--seq-len", "32"]
    printed = CliRunner().invoke(app, ["eval", str(tiny), *flags, "--json"]).stdout
    assert json.loads(printed)["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_the_command_prints_the_standard_error_and_the_activations(packed, tmp_path):
    (tmp_path / "a.txt").write_text(held_out_prose()[:300], encoding="utf-8")
    flags = ["--text", str(tmp_path / "a.txt"), "--windows", "all", "--seq-len", "32", "--as-served", "--device", "cpu"]
    printed = CliRunner().invoke(app, ["eval", str(packed), *flags]).stdout
    assert "with int8 activations" in printed and "(standard error 0." in printed


def test_an_original_with_another_tokenizer_is_refused(packed, tiny_copy):
    saved = json.loads((tiny_copy / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tiny_copy / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(NybbleError, match="different tokenizers"):
        evaluate(packed, against=tiny_copy)


def test_what_cannot_be_scored_is_refused_by_its_argument(tiny, tokenizer):
    loaded = load(tiny)
    mistakes = {
        "model is a LlamaModel, and not a causal": {"model": loaded.model},
        "against is a Linear": {"against": torch.nn.Linear(2, 2)},
        "against cannot be": {"against": tokenizer},
        "needs its tokenizer": {"model": loaded},
        "tokenizer cannot be": {"tokenizer": loaded},
        "text cannot be": {"text": 5},
        "revision applies": {"model": loaded, "revision": "main"},
        "windows cannot be 'some'": {"windows": "some"},
        "windows cannot be 0": {"windows": 0},
        "windows cannot be True": {"windows": True},
        "names a column": {"text": None, "text_column": "a"},
        "meta device": {"model": load(tiny).to("meta"), "tokenizer": tokenizer},
    }
    for message, arguments in mistakes.items():
        with pytest.raises(NybbleError, match=message):
            evaluate(**{"model": tiny} | arguments)
