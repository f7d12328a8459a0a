"""One task score through lm-eval, for an original and its quantized copies: LAMBADA, in OpenAI's version.

    python benchmarks/task_score.py ORIGINAL [CHECKPOINT_OR_GGUF ...] [--limit N] [--data FILE] [--save FILE]

The task (Paperno et al., 2016) is to predict the last word of a passage from a novel. lm-eval builds the requests and
computes the accuracy and the word's perplexity. Passages differ far more than models do, so each model is also compared
with the original passage by passage, which has a much smaller standard error.

Folders and Hub ids run on nybble's engine. transformers dequantizes a GGUF file and runs it in float32.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import harness
import torch
import transformers

import nybble
from nybble_model.errors import NybbleError

TASK = "lambada_openai"
_MAX_MODEL_LEN = 512  # the longest passage has about half as many tokens
_BATCH = 8

Pair = tuple[list[int], list[int]]  # the token ids of a context and of its continuation
Answer = tuple[float, bool]  # the continuation's log-probability, and whether greedy decoding gives it
Scorer = Callable[[list[Pair]], list[Answer]]


@dataclass(frozen=True, kw_only=True)
class Score:
    """One model's result."""

    accuracy: float
    accuracy_stderr: float
    perplexity: float
    logprobs: list[float]  # of each passage's last word
    hits: list[int]  # 1 for each passage whose last word is the model's first choice


@contextlib.contextmanager
def engine_scorer(model: str, *, activations: str = "auto", threads: int | None = None) -> Iterator[Scorer]:
    """Scores as `nybble serve` would."""

    def score(pairs: list[Pair]) -> list[Answer]:
        completions = llm.generate([[*context, *word] for context, word in pairs], max_tokens=0, echo=True, logprobs=1)
        answers = []
        for (context, _), completion in zip(pairs, completions, strict=True):
            logprobs = completion.logprobs[len(context) :]
            best = [max(top.values()) for top in completion.top_logprobs[len(context) :]]
            answers.append((sum(logprobs), logprobs == best))
        return answers

    sizes = {"max_num_seqs": _BATCH, "enable_prefix_caching": False}
    context = min(_MAX_MODEL_LEN, nybble.inspect(model)["max_model_len"])
    with nybble.LLM(model, activations=activations, threads=threads, max_model_len=context, **sizes) as llm:
        yield score


def transformers_scorer(model: Any) -> Scorer:
    """Scores with a loaded transformers model."""

    @torch.no_grad()
    def score_one(context: list[int], word: list[int]) -> Answer:
        logits = model(torch.tensor([[*context, *word[:-1]]]), logits_to_keep=len(word), use_cache=False).logits[0]
        logprobs = logits.log_softmax(-1)[range(len(word)), word]
        return float(logprobs.sum()), logits.argmax(-1).tolist() == word

    return lambda pairs: [score_one(*pair) for pair in pairs]


@contextlib.contextmanager
def open_scorer(model: str, args: argparse.Namespace) -> Iterator[Scorer]:
    if not model.endswith(".gguf"):
        with engine_scorer(model, activations=args.activations, threads=args.threads) as scorer:
            yield scorer
        return
    file = Path(model)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    yield transformers_scorer(loaded)


def load_task(data: Path | None) -> Any:
    """lm-eval's own definition of the task, over the Hub's data or over a local copy of it."""
    import lm_eval.tasks
    import yaml

    config = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / "lambada" / f"{TASK}.yaml").read_text())
    if data is not None:
        config |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(data)}}}
    return lm_eval.tasks.TaskManager(include_defaults=False).load([config])


def run_task(scorer: Scorer, tokenizer: Any, task: Any, limit: int | None) -> Score:
    """Have lm-eval score a model."""
    from lm_eval.api.model import TemplateLM
    from lm_eval.evaluator import evaluate
    from tqdm import tqdm

    class Model(TemplateLM):
        eot_token_id = tokenizer.eos_token_id

        def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
            return tokenizer.encode(string, add_special_tokens=add_special_tokens is not False)

        def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Answer]:
            pairs = [(context, word) for _, context, word in requests]
            starts = tqdm(range(0, len(pairs), _BATCH), desc="Scoring", unit="batch")
            return [answer for start in starts for answer in scorer(pairs[start : start + _BATCH])]

        def loglikelihood_rolling(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError(f"{TASK} only scores continuations.")

        generate_until = loglikelihood_rolling

    with contextlib.redirect_stdout(sys.stderr):
        output = evaluate(Model(), task, limit=limit, bootstrap_iters=0)
    samples = sorted(output["samples"][TASK], key=lambda sample: sample["doc_id"])
    hits = [int(sample["acc"]) for sample in samples]
    return Score(
        accuracy=output["results"][TASK]["acc,none"],
        accuracy_stderr=standard_error(hits),
        perplexity=output["results"][TASK]["perplexity,none"],
        logprobs=[sample["perplexity"] for sample in samples],  # lm-eval keeps the log-probability under that name
        hits=hits,
    )


def standard_error(values: list[float]) -> float:
    """Of their mean."""
    return statistics.stdev(values) / math.sqrt(len(values))


def table_row(name: str, score: Score, original: Score) -> str:
    """A model's own figures, and those against the original on the same passages."""
    cells = [name, f"{score.accuracy:.1%} ± {score.accuracy_stderr:.1%}", f"{score.perplexity:.3f}"]
    if score is original:
        return f"| {' | '.join(cells)} | | | |"
    losses = [before - after for before, after in zip(original.logprobs, score.logprobs, strict=True)]
    shifts = [abs(loss) for loss in losses]
    changes = [after - before for before, after in zip(original.hits, score.hits, strict=True)]
    cells += [
        f"{statistics.mean(losses):+.3f} ± {standard_error(losses):.3f}",
        f"{statistics.mean(shifts):.3f} ± {standard_error(shifts):.3f}",
        f"{changes.count(-1)}, {changes.count(1)}",
    ]
    return f"| {' | '.join(cells)} |"


def saved_key(model: str, args: argparse.Namespace) -> str:
    """What decides a score. A model that is made again in the same place has a later time."""
    path = Path(model)
    files = [path, *path.glob("*.safetensors")] if path.exists() else []
    changed_s = max((file.stat().st_mtime for file in files), default=None)
    return json.dumps([model, changed_s, args.original, str(args.data), args.limit, args.activations])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original", help="a folder or a Hub id, whose tokenizer is used for all the models")
    parser.add_argument("models", nargs="*", help="folders, Hub ids or GGUF files")
    parser.add_argument("--limit", type=harness.positive, help="the first passages, of about 85 tokens (default: 5153)")
    parser.add_argument("--data", type=Path, help="lambada_test.jsonl (default: the Hub's EleutherAI/lambada_openai)")
    parser.add_argument("--save", type=Path, help="a JSON file of scores; those that it holds are not measured again")
    parser.add_argument("--activations", choices=["auto", "int8", "float"], default="auto", help="as for nybble serve")
    parser.add_argument("--threads", type=harness.positive)
    args = parser.parse_args()
    if args.limit == 1:
        parser.error("--limit must be 2 or more, for a standard error.")
    gguf_files = [Path(model) for model in args.models if model.endswith(".gguf")]
    for file in filter(None, [args.data, *gguf_files]):
        if not file.is_file():
            parser.error(f"There is no file {file}.")
    for package in ["lm_eval", *(["gguf", "accelerate"] if gguf_files else [])]:
        if find_spec(package) is None:
            parser.error(f"This needs the package {package}. Install it with pip.")
    return args


def main() -> None:
    args = parse_arguments()
    nybble.inspect(args.original)  # a wrong name is reported plainly
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.original)
    try:
        task = load_task(args.data)
    except (OSError, ValueError) as error:
        cause = f"Cannot read the task's data: {str(error).rstrip('.')}."
        raise NybbleError(cause, "Give --data a lambada_test.jsonl.") from None
    saved = json.loads(args.save.read_text()) if args.save and args.save.exists() else {}
    scores = {}
    for model in [args.original, *args.models]:
        key = saved_key(model, args)
        if key not in saved:
            with open_scorer(model, args) as scorer:
                saved[key] = asdict(run_task(scorer, tokenizer, task, args.limit))
            del scorer  # the next model needs the room
            if args.save:
                args.save.write_text(json.dumps(saved))
        scores[model] = Score(**saved[key])

    original = scores[args.original]
    print(f"{TASK}, {len(original.hits)} passages. Each ± is a standard error.\n")
    print("| Model | Accuracy | Perplexity | Log-probability lost | Its mean absolute change | Words lost, gained |")
    print("| --- | --- | --- | --- | --- | --- |")
    for model, score in scores.items():
        print(table_row(model, score, original))


if __name__ == "__main__":
    try:
        main()
    except NybbleError as error:
        sys.exit(f"Error: {error}")
