"""Measures decoding with a draft model, against prompt lookup alone, which is the default. It needs nybble installed.

python benchmarks/draft_model.py smol-1.7b-4bit smol-135m-4bit
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import geometric_mean

from engine import new_request, run

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig, SpeculativeConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.startup.loader import start_engine

_MAX_PROMPT_TOKENS = 256  # with any system prompt that the template adds
PROMPTS = {
    "explain": "Explain why the sky is blue.",
    "story": "Write a story about a lighthouse keeper.",
    "python": "Write a Python function that merges two sorted lists.",
    "c": "Write a C function that reverses a linked list.",
}


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("draft_model")
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--streams", type=int, default=1, help="Samples of each prompt that run at once.")
    args = parser.parse_args()

    tokenizer = Tokenizer(args.model)
    speculation = SpeculativeConfig(method="draft_model", model=args.draft_model)
    config = EngineConfig(
        speculative_config=speculation,
        max_model_len=args.max_tokens + _MAX_PROMPT_TOKENS,
        max_num_seqs=args.streams,
        verify=False,
    )
    drafting, _ = start_engine(args.model, config)
    # The two take turns on one copy of the weights. No request reads what another has left in the KV cache.
    workers = drafting.workers
    default = Engine(workers, Scheduler(workers.limits, drafting.scheduler.policy, PromptLookup()), drafting.grammars)

    speedups = []
    for name in args.prompts:
        text = tokenizer.render_chat([{"role": "user", "content": PROMPTS[name]}], add_generation_prompt=True)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        options = {"temperature": args.temperature, "stop_token_ids": [tokenizer.eos_token_id]}
        requests = [new_request(prompt, args.max_tokens, seed=seed, **options) for seed in range(args.streams)]
        before = drafting.scheduler.load
        usual, drafted = run(default, *requests), run(drafting, *requests)
        after = drafting.scheduler.load
        for request in requests:
            answers = [[out.token_id for out in each.outputs if out.id == request.id] for each in (usual, drafted)]
            assert answers[0] == answers[1]

        speedups.append(drafted.decoding_rate / usual.decoding_rate)
        print(
            f"{name:8} {usual.decoding_rate:.1f} tokens/s, and {drafted.decoding_rate:.1f} with the draft model: "
            f"{speedups[-1]:.2f}x. {after.num_accepted_tokens - before.num_accepted_tokens} of "
            f"{after.num_draft_tokens - before.num_draft_tokens} draft tokens accepted in {len(usual.outputs)} tokens",
            flush=True,
        )
    print(f"geometric mean {geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
