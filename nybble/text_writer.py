"""Runs the engine for the quantizer, which has a model write its own calibration text but may not import it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from nybble.llm import LLM
from nybble_model.backends import pick_device
from nybble_model.opening import Content
from nybble_model.storage.folder import ModelFolder
from nybble_quantize.job.own_text import Writer
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.writer_plan import MEMORY_SHARE, WriterPlan, check_writer_fits
from nybble_server.text.request_builder import GenerationOptions

# Calibration wants rare tokens too, so the model's own distribution is sampled, without only its far tail.
_TEMPERATURE = 1.0
_MIN_P = 0.01


class _EngineWriter(LLM):
    """An `LLM` as a `Writer`. `generate` would give all the prompts of a batch one seed, and so the same noise."""

    def write(
        self, prompts: dict[int, list[int]], max_tokens: int, on_tokens: Callable[[int], None]
    ) -> list[list[int]]:
        choices = []
        for index, (seed, prompt) in enumerate(prompts.items()):
            options = GenerationOptions(max_tokens=max_tokens, temperature=_TEMPERATURE, min_p=_MIN_P, seed=seed)
            choice = self._prepare_prompt(options, prompt)
            choice.index = index
            choices.append(choice)

        answers: list[list[int]] = [[] for _ in choices]
        with contextlib.closing(self._run(choices)) as deltas:
            for delta in deltas:
                answers[delta.index] += [token.id for token in delta.tokens]
                on_tokens(len(delta.tokens))
        return answers


@contextlib.contextmanager
def open_writer(source: ModelFolder, content: Content, plan: WriterPlan, folder: Path) -> Iterator[Writer]:
    """An `OpenWriter`. It computes on the threads of the job that calls it."""
    check_writer_fits(plan, pick_device(plan.recipe.device))
    threads = torch.get_num_threads()
    copy = folder / "copy"
    quantize_model(source, copy, plan.recipe, content=content, threads=threads)
    with _EngineWriter(
        copy,
        tokenizer=plan.recipe.tokenizer,
        device=plan.recipe.device,
        threads=threads,
        tensor_parallel_size=1,  # the quantizer's own device
        gpu_memory_utilization=MEMORY_SHARE,
        max_model_len=plan.max_model_len,
        max_num_seqs=plan.max_num_seqs,
        num_speculative_tokens=0,
        prefix_cache_snapshots=0,
        weight_cache="off",  # the copy is loaded only once
        generation_config="vllm",  # the model's own defaults may be greedy, or cut the distribution short
    ) as writer:
        yield writer
