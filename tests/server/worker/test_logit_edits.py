"""Penalties and biases, against transformers' processors and for a whole step at once."""

import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from nybble_server.engine import penalties
from nybble_server.engine.plan import Work
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.logit_edits import LogitEdits

VOCAB = 12
TOKENS = st.integers(0, VOCAB - 1)


def work_with(**fields):
    place = {"request_id": 0, "token_ids": [0], "start": 0, "num_logits": 1, "next_token_id": None, "block_tables": []}
    return Work(**place, num_prompt_tokens=1, params=SamplingParams(min_tokens=5), **fields)


@given(
    st.lists(TOKENS, min_size=1),
    st.lists(TOKENS),
    st.dictionaries(TOKENS, st.floats(-9, 9)),
    st.sampled_from([1.0, 0.5, 1.7]),
    st.sampled_from([0.0, 0.4]),
    st.sampled_from([0.0, -0.3]),
)
def test_a_table_that_is_updated_by_token_gives_what_the_whole_history_does(
    prompt, answer, bias, repetition, presence, frequency
):
    options = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    params = SamplingParams(logit_bias=bias, **options)
    table = penalties.initial_table(prompt, params)
    for token in answer:
        table = penalties.table_after(table, token, params)
    logits = torch.randn(2, VOCAB + 3, generator=torch.Generator().manual_seed(0))[:, :VOCAB]
    expected = logits.clone()
    processor = transformers.RepetitionPenaltyLogitsProcessor(repetition)
    expected[1:] = processor(torch.tensor([prompt + answer]), expected[1:])
    for token in range(VOCAB):
        expected[1, token] += bias.get(token, 0) - presence * (token in answer) - frequency * answer.count(token)

    edits = LogitEdits()
    edits.add(1, work_with(penalties=[table]), 0, 1, VOCAB)
    edits.apply(logits)
    torch.testing.assert_close(logits, expected)


def test_the_number_of_torch_calls_does_not_grow_with_the_rows():
    class Counting(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    table = penalties.initial_table([1, 2], SamplingParams(repetition_penalty=2, logit_bias={3: 1}))
    work = work_with(penalties=[table], early_bans=penalties.banning_table([4]), masks=[b"\x3f\x00"])

    def count_calls(num_rows):
        logits, edits = torch.ones(num_rows + 1, VOCAB), LogitEdits()
        with Counting() as counting:
            for row in range(num_rows):
                edits.add(row, work, 0, 1, VOCAB)
            edits.apply(logits)
        assert logits.tolist() == [[1, 0.5, 0.5, 2, -torch.inf, 1, *[-torch.inf] * 6]] * num_rows + [[1] * VOCAB]
        return counting.count

    assert count_calls(1) == count_calls(50)
