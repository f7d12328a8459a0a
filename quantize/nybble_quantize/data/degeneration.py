"""Finds where generated text stops saying anything new."""

_SPAN = 64  # tokens that are judged together
_NGRAM = 6
_MAX_REPEATS = 48  # of a span's n-grams. Code and tables repeat themselves too, but less.
_MIN_DISTINCT = 14  # tokens in a span. Counting upwards repeats no n-gram, and has ten digits and a separator.


def before_degeneration(token_ids: list[int]) -> list[int]:
    """The tokens before the first span that is mostly a repetition of earlier text, or has very few distinct tokens."""
    seen: set[tuple[int, ...]] = set()
    is_repeat: list[bool] = []  # of the n-gram that ends at each token
    for end in range(1, len(token_ids) + 1):
        ngram = tuple(token_ids[max(0, end - _NGRAM) : end])
        is_repeat.append(ngram in seen)
        seen.add(ngram)
        start = end - _SPAN
        if start >= 0 and (sum(is_repeat[start:]) > _MAX_REPEATS or len(set(token_ids[start:end])) < _MIN_DISTINCT):
            return token_ids[:start]
    return token_ids
