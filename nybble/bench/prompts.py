"""The endless supply of prompts that a load test draws on."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from nybble.bench.client import Client
from nybble.bench.settings import Endpoint, LengthRange, PromptConfig
from nybble.bench.words import LEAD, Count, Pieces, measure_pieces, usual_pieces
from nybble_model.errors import NybbleError
from nybble_quantize.data.conversations import Conversation
from nybble_quantize.data.corpora import Row, is_plain_text, read_rows


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenization:
    """What is known of how a server tokenizes random prompts."""

    pieces: Pieces
    num_lead_tokens: int  # what `LEAD` adds to a prompt's length; in a completion, with any special tokens
    num_template_tokens: int | None  # what the server counts on top of that length. None: it sends no usage.
    is_measured: bool


async def measure_tokenization(client: Client, endpoint: Endpoint, count_locally: Count | None) -> Tokenization:
    """Find how many tokens each word takes, from a local tokenizer or else from the usage that the server reports."""
    served_base = await client.count_tokens(LEAD)
    if count_locally is not None:
        num_lead_tokens = await count_locally(LEAD)
        pieces = await measure_pieces(count_locally, num_lead_tokens)
    elif served_base is not None:
        num_lead_tokens = served_base if endpoint == "completions" else 1
        pieces = await measure_pieces(partial(_count_on_server, client), served_base)
    else:
        return Tokenization(pieces=usual_pieces(), num_lead_tokens=1, num_template_tokens=None, is_measured=False)
    return Tokenization(
        pieces=pieces,
        num_lead_tokens=num_lead_tokens,
        num_template_tokens=None if served_base is None else served_base - num_lead_tokens,
        is_measured=True,
    )


async def _count_on_server(client: Client, text: str) -> int:
    num_tokens = await client.count_tokens(text)
    if num_tokens is None:
        raise NybbleError("The server reports the usage of only some requests.", "Name its tokenizer with --tokenizer.")
    return num_tokens


def local_counter(name: str, endpoint: Endpoint) -> Count:
    """Counts with the tokenizer in a folder or on the Hub."""
    from nybble_model.storage.hub import resolve_tokenizer  # few runs need these, and they are slow to import
    from nybble_model.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(resolve_tokenizer(name, takes_gguf=True))

    async def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=endpoint == "completions"))

    return count


class RandomPrompts:
    """Prompts of random words: one of the shared prefixes in turn, and then words of its own."""

    def __init__(self, rng: random.Random, config: PromptConfig, tokenization: Tokenization) -> None:
        self._rng = rng
        self._config = config
        self._tokenization = tokenization
        self._numbers = itertools.count()
        self._seed = rng.getrandbits(64)

    def draw(self, lengths: LengthRange) -> tuple[str, int | None]:
        """A prompt whose own part has one of those lengths, and the count that the server should report for it."""
        known = self._tokenization
        prefix_len = self._config.prefix_len or 0
        length = prefix_len + lengths.draw(self._rng)
        prefix_rng = random.Random(self._seed + next(self._numbers) % (self._config.num_prefixes or 1))
        prefix, num_shared = known.pieces.draw(prefix_rng, prefix_len - known.num_lead_tokens)
        own, _ = known.pieces.draw(self._rng, length - known.num_lead_tokens - num_shared)
        expected = None if known.num_template_tokens is None else known.num_template_tokens + length
        return LEAD + prefix + own, expected


def file_prompts(source: str, column: str | None, endpoint: Endpoint) -> Iterator[Row]:
    """The prompts of a file, in its order and then again. Plain text has one on each line."""
    rows = read_rows(source, column, argument="--prompts", num_tokens=0)
    if is_plain_text(source):
        rows = [line.rstrip() for line in str(rows[0]).split("\n") if line.strip()]
    prompts = [prompt for prompt in map(_without_answer, rows) if prompt]
    if not prompts:
        raise NybbleError(f"{source} holds only answers.", "Give conversations with a user's message.")
    if endpoint == "completions":
        return itertools.cycle([_as_completion(prompt, source) for prompt in prompts])
    if any(isinstance(prompt, tuple) for prompt in prompts):
        raise NybbleError(f"{source} holds token ids, which a chat cannot take.", "Use --endpoint completions.")
    return itertools.cycle(prompts)


def _without_answer(row: Row) -> Row:
    """A published conversation ends with the answer, which the server is to write."""
    if not isinstance(row, Conversation):
        return row
    messages = list(row)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Conversation(messages, row.tools)


def _as_completion(row: Row, source: str) -> Row:
    if not isinstance(row, Conversation):
        return row
    if [message["role"] for message in row] != ["user"] or row.tools:
        raise NybbleError(f"{source} holds conversations, which completions cannot take.", "Use --endpoint chat.")
    return str(row[0]["content"])
