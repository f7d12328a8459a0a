"""The endless supply of prompts that a load test draws on."""

import itertools
import random
from collections.abc import Iterator

from nybble.bench.settings import Endpoint
from nybble_model.errors import NybbleError
from nybble_quantize.data.corpora import Row, is_plain_text, read_rows

# With a space before it, each is one token in the usual vocabularies, so that lengths need no tokenizer.
_WORDS = """
the of and to in is you that it he was for on are as with his they at be this have from or one had by word but not
what all were we when your can said there use an each which she do how their if will up other about out many then them
these so some her would make like him into time has look two more write go see number no way could people my than first
water been call who oil its now find long down day did get come made may part over new sound take only little work know
place year live me back give most very after thing our just name good man think say great where help through much
before line right too mean old any same tell boy follow came want show also around form three small set put end does
"""


def random_prompts(rng: random.Random, *, input_len: int, prefix_len: int, num_prefixes: int) -> Iterator[Row]:
    """Prompts of random words: one of the shared prefixes in turn, and then `input_len` words of its own."""
    words = _WORDS.split()
    seed = rng.getrandbits(64)
    for index in itertools.count():
        shared = random.Random(seed + index % num_prefixes).choices(words, k=prefix_len)
        yield " ".join(shared + rng.choices(words, k=input_len))


def file_prompts(source: str, endpoint: Endpoint) -> Iterator[Row]:
    """The prompts of a file, in its order and then again. Plain text has one on each line."""
    rows = read_rows(source)
    if is_plain_text(source):
        rows = [line for line in str(rows[0]).split("\n") if line.strip()]
    if endpoint == "completions" and not all(isinstance(row, str) for row in rows):
        raise NybbleError(f"{source} holds conversations, which completions cannot take.", "Use --endpoint chat.")
    return itertools.cycle(rows)
