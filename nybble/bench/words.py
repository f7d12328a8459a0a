"""Random text of an exact number of tokens, under a tokenizer of which only counts are known.

Every text is `LEAD` and then pieces, each of which begins with a space. Tokenizers seldom merge across a space, so a
piece adds the same number of tokens wherever it stands. That number is measured once, before the load begins.
"""

import random
from collections.abc import Awaitable, Callable, Mapping

Count = Callable[[str], Awaitable[int]]  # the tokens of a prompt, with any template around it

LEAD = "a"  # a first word has no space before it, and so is tokenized differently

# After a space, each is one token in the usual vocabularies. The first have every length, for tokenizers of characters.
WORDS = """
a of the word water long down day part sound work place year back thing name good man line right old boy form three
small set end time look number way people oil new little great help much same show home hand large big land house point
letter mother answer study world high food country plant school father tree city earth light head story life paper group
side car night sea river book idea face list song family body color music fish area dog horse bird room door ship top
red wind rock fire king road map box
""".split()  # noqa: SIM905 (a list would take a line a word)

_NUM_MEASURED = 24  # words, where some take several tokens. Each takes a request.
_NUM_AT_ONCE = 16  # pieces in one check, so that it fits a small context
_NUM_REPEATS = 4  # of a piece that is measured. It must add the same each time.


class Pieces:
    """Pieces of text, each with the number of tokens that it adds."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self.lengths = dict(lengths)
        self._pieces = list(lengths)
        self._longest = max(lengths.values())
        self._ending = self._longest**2 + self._longest  # the last tokens of a text, which are chosen to fit
        self._sums = {0}  # the lengths up to that one that pieces can make
        for total in range(1, self._ending + 1):
            if any(total - length in self._sums for length in lengths.values()):
                self._sums.add(total)

    def draw(self, rng: random.Random, num_tokens: int) -> tuple[str, int]:
        """Random text of that many tokens, or of the nearest number that the pieces can make, with its length."""
        drawn: list[str] = []
        num_left = num_tokens
        while num_left > self._ending:
            more = rng.choices(self._pieces, k=1 + (num_left - self._ending) // self._longest)
            drawn += more
            num_left -= sum(self.lengths[piece] for piece in more)
        nearest = min(self._sums, key=lambda total: abs(total - num_left))
        length = num_tokens - num_left + nearest
        while nearest:
            piece = rng.choice([piece for piece in self._pieces if nearest - self.lengths[piece] in self._sums])
            drawn.append(piece)
            nearest -= self.lengths[piece]
        return "".join(drawn), length


def usual_pieces() -> Pieces:
    """Every word, taken to be one token."""
    return Pieces({f" {word}": 1 for word in WORDS})


async def measure_pieces(count: Count, base: int) -> Pieces:
    """Pieces whose lengths add up under this tokenizer, or else the nearest found. `base` is the count of `LEAD`."""
    pieces = usual_pieces()
    # A tokenizer that does merge across spaces needs pieces that all end alike, so that each has the same neighbours.
    for ending in ("", f" {LEAD}", f" {LEAD} {LEAD}"):
        if await _lengths_add_up(pieces, count, base):
            break
        lengths = {}
        for word in WORDS[:_NUM_MEASURED]:
            piece = f" {word}{ending}"
            length, remainder = divmod(await count(LEAD + piece * _NUM_REPEATS) - base, _NUM_REPEATS)
            if length > 0 and not remainder:
                lengths[piece] = length
        if len(lengths) > 1:
            pieces = Pieces(lengths)
    return pieces


async def _lengths_add_up(pieces: Pieces, count: Count, base: int) -> bool:
    in_order = list(pieces.lengths)
    for start in range(0, len(in_order), _NUM_AT_ONCE):
        some = in_order[start : start + _NUM_AT_ONCE]
        if await count(LEAD + "".join(some)) != base + sum(pieces.lengths[piece] for piece in some):
            return False
    return True
