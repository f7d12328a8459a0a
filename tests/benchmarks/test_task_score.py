"""The parts of the task score that are ours. lm-eval is not among the test dependencies."""

import importlib

import pytest
import transformers

from tests.benchmarks.test_benchmarks import BENCHMARKS
from tests.models import random_ids, transformers_logprobs


@pytest.fixture
def task_score(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("task_score")


def test_both_scorers_give_a_words_log_probability_and_whether_it_is_greedy(task_score, tiny):
    context = random_ids(20)
    first = int(transformers_logprobs(tiny, context)[-1].argmax())
    logprobs = transformers_logprobs(tiny, [*context, first])[-2:]
    words = [[first, int(logprobs[1].argmax())], [first, int(logprobs[1].argmin())]]
    expected = [(pytest.approx(float(logprobs[[0, 1], word].sum()), abs=0.01), word is words[0]) for word in words]

    pairs = [(context, word) for word in words]
    assert task_score.transformers_scorer(transformers.AutoModelForCausalLM.from_pretrained(tiny))(pairs) == expected
    with task_score.engine_scorer(str(tiny), threads=1) as scorer:
        assert scorer(pairs) == expected


def test_a_model_is_compared_passage_by_passage(task_score):
    figures = {"accuracy": 0.5, "accuracy_stderr": 0.5, "perplexity": 3.0}
    original = task_score.Score(logprobs=[-1.0, -9.0], hits=[1, 0], **figures)
    copy = task_score.Score(logprobs=[-1.3, -8.9], hits=[0, 0], **figures)
    assert task_score.table_row("copy", copy, original).endswith("| +0.100 ± 0.200 | 0.200 ± 0.100 | 1, 0 |")
