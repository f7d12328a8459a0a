"""A sequence's penalties and biases as a sparse table, which is updated token by token and never rebuilt.

The table has an entry for each token that is biased or has occurred, in order of id. The sampler divides a positive
logit by `factor`, multiplies a negative one by it, and then adds `shift`. Tables are bytes, so that they travel in a
plan as they are, and one for a draft token leaves the sequence's own untouched.

A row as long as the vocabulary for each sequence would make every step on a CPU read and write all its logits again.
"""

import bisect
import math
import struct
from collections.abc import Collection, Sequence

import numpy as np

from nybble_server.engine.sampling_params import SamplingParams

ENTRY = np.dtype([("token", "i4"), ("count", "i4"), ("factor", "f4"), ("shift", "f4")])  # count: in the answer
_PACKED_ENTRY = struct.Struct("iiff")
# The bias of a token that the model's rules forbid. Its probability is 0 at any temperature, but the logit stays
# finite, so that a grammar which leaves no other token is still obeyed.
FORBIDDING_BIAS = -1e4


def initial_table(prompt: Sequence[int], params: SamplingParams) -> bytes:
    """The table for the first token of an answer."""
    seen = np.array(prompt if params.repetition_penalty != 1 else [], np.int32)
    biased = np.fromiter(params.logit_bias, np.int32)
    tokens = np.union1d(seen, biased)
    table = np.zeros(len(tokens), ENTRY)
    table["token"] = tokens
    table["factor"] = np.where(np.isin(tokens, seen), params.repetition_penalty, 1)
    table["shift"][np.searchsorted(tokens, biased)] = list(params.logit_bias.values())
    return table.tobytes()


def table_after(table: bytes, token: int, params: SamplingParams) -> bytes:
    """The table once `token` has been generated."""
    if not params.has_penalties:
        return table
    words = memoryview(table).cast("i")
    tokens = words[0::4]
    counts = words[1::4]
    index = bisect.bisect_left(tokens, token)
    start = end = index * ENTRY.itemsize
    count = 1
    if index < len(tokens) and tokens[index] == token:
        count += counts[index]
        end += ENTRY.itemsize
    shift = params.logit_bias.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
    return table[:start] + _PACKED_ENTRY.pack(token, count, params.repetition_penalty, shift) + table[end:]


def table_without(table: bytes, token_ids: Collection[int]) -> bytes:
    """The table with these distinct tokens forbidden. It serves for one draw, and `table_after` cannot take it."""
    if not token_ids:
        return table
    bans = np.zeros(len(token_ids), ENTRY)
    bans["token"] = list(token_ids)
    bans["factor"] = 1
    bans["shift"] = FORBIDDING_BIAS
    entries = np.frombuffer(table, ENTRY)
    return entries[~np.isin(entries["token"], bans["token"])].tobytes() + bans.tobytes()


def banning_table(token_ids: Collection[int]) -> bytes:
    """A table under which none of these distinct tokens can be drawn."""
    table = np.zeros(len(token_ids), ENTRY)
    table["token"] = list(token_ids)
    table["factor"] = 1
    table["shift"] = -math.inf
    return table.tobytes()
