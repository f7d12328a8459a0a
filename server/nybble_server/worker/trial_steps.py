"""The steps that take the most memory, which a GPU runs before its KV cache is sized."""

from nybble_kernels.packing import ceil_div
from nybble_model.architecture.splits import share
from nybble_server.engine.plan import Limits, Plan, StateMove, Work
from nybble_server.engine.sampling_params import MAX_LOGPROBS, SamplingParams

# Every filter and log-probabilities, so that the sampler makes each of its copies of the logits.
_HUNGRIEST = SamplingParams(top_k=50, top_p=0.9, min_p=0.01, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)


def largest_plans(limits: Limits) -> list[Plan]:
    """A step with as many tokens and logits as the limits allow, and one in which every sequence decodes.

    All positions lie in block 0, and all states in slot 0, so that one of each is enough. The results mean nothing.
    """
    num_seqs = min(limits.max_num_seqs, limits.max_logits_per_step)
    num_tokens = min(limits.max_tokens_per_step, num_seqs * limits.max_model_len)
    num_logits = min(limits.max_logits_per_step, num_tokens)
    prompts = []
    for index in range(num_seqs):
        own_tokens = len(share(num_tokens, num_seqs, index))
        own_logits = len(share(num_logits, num_seqs, index))
        prompts.append(_work(limits, index, own_tokens, min(own_logits, own_tokens)))
    return [prompts, [_work(limits, index, 1, 1) for index in range(num_seqs)]]


def _work(limits: Limits, request_id: int, num_tokens: int, num_logits: int) -> Work:
    return Work(
        request_id=request_id,
        token_ids=[0] * num_tokens,
        start=0,
        num_logits=num_logits,
        next_token_id=None,
        block_tables=[[0] * ceil_div(num_tokens, limits.block_size) for _ in limits.pools],
        params=_HUNGRIEST,
        num_prompt_tokens=num_tokens,
        state=None if limits.states is None else StateMove(source=None, slot=0),
    )
