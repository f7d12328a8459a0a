"""Checks the graphs that a server will replay, on all its ranks, against its own steps for prompts."""

import logging
import math
import random
import time
from statistics import median

from nybble_model.errors import NybbleError
from nybble_server.engine.core import Engine
from nybble_server.engine.messages import Output, Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.kernel_check import WRONG_KERNEL_REMEDY

log = logging.getLogger(__name__)

# The tokens of each prompt and answer. The first is long enough for attention to split it, and the answers end at
# different times, so that graphs of several sizes run.
_LENGTHS = [(300, 12), (40, 8), (24, 6)]
# Prompts repeat a few random tokens. A trained model is then sure of the next, and rounding hardly moves it.
_PERIOD = 11
_MAX_TOKEN_ID = 4096  # the ends of vocabularies hold tokens that were never trained
# In nats, for the median over an answer. A graph that reads the wrong memory is off by several.
_TOLERANCE = 1.0


def check_decoding(engine: Engine, vocab_size: int) -> None:
    """Generate a few answers, and raise NybbleError unless they get the same log-probabilities as prompts.

    The engine must be idle.
    """
    started_s = time.monotonic()
    rng = random.Random(0)
    max_model_len = engine.workers.limits.max_model_len
    prompts = []
    requests = []
    for prompt_length, answer_length in _LENGTHS:
        max_tokens = min(answer_length, max_model_len // 2)
        pattern = rng.choices(range(min(vocab_size, _MAX_TOKEN_ID)), k=_PERIOD)
        prompt = [pattern[index % _PERIOD] for index in range(min(prompt_length, max_model_len - max_tokens))]
        prompts.append(prompt)
        requests.append((prompt, SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=0)))
    answers = _run(engine, requests)

    texts = []
    for prompt, answer in zip(prompts, answers, strict=True):
        texts.append(prompt + [output.token_id for output in answer if output.token_id is not None])
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    scored = _run(engine, [(text, scoring) for text in texts])

    difference = max(_difference(answer, outputs[0]) for answer, outputs in zip(answers, scored, strict=True))
    if difference > _TOLERANCE:
        raise NybbleError(
            f"Decode steps are wrong: their log-probabilities differ from those of the same tokens in a prompt by "
            f"{difference:.2f}, and at most {_TOLERANCE} is rounding.",
            WRONG_KERNEL_REMEDY,
        )
    seconds = time.monotonic() - started_s
    log.info("Decode steps match prompt steps, in %.1f s: within %.3f (limit %s).", seconds, difference, _TOLERANCE)


def _run(engine: Engine, requests: list[tuple[list[int], SamplingParams]]) -> list[list[Output]]:
    """The outputs of requests that run together. Their ids are negative, as no client's are."""
    outputs: dict[int, list[Output]] = {}
    for index, (prompt, params) in enumerate(requests, start=1):
        outputs[-index] = []
        engine.receive(Request(id=-index, prompt=prompt, params=params))
    while not all(own and own[-1].finish_reason for own in outputs.values()):
        for output in engine.step().outputs:
            outputs[output.id].append(output)
    return list(outputs.values())


def _difference(answer: list[Output], scored: Output) -> float:
    """The median difference between an answer's log-probabilities and those at the end of `scored`'s prompt."""
    decoded = [output.score.logprob for output in answer if output.score is not None]
    if not decoded or not scored.prompt_scores:
        raise NybbleError(
            "The model's logits are not finite. Its activations overflow, or a weight or a kernel is wrong.",
            f"Try --dtype bfloat16, which has the wider range. {WRONG_KERNEL_REMEDY}",
        )
    if answer[-1].failure:  # logits that were not finite, in a decode step alone
        return math.inf
    pairs = zip(decoded, scored.prompt_scores[-len(decoded) :], strict=True)
    return median(abs(logprob - score.logprob) for logprob, score in pairs)
