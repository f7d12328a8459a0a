"""The search for the highest rate that meets the goals."""

import math
from collections.abc import Mapping

_PRECISION = 1.1  # the search ends when a rate that passes and one that fails are this close
_MAX_HALVINGS = 4
_MAX_DOUBLINGS = 12


def next_rate(passed: Mapping[float, bool]) -> float | None:
    """Doubles or halves until the limit is bracketed, and then bisects. None when the search is over."""
    best = highest_rate(passed)
    failing = min((rate for rate, is_met in passed.items() if not is_met), default=None)
    if best is None:
        return min(passed) / 2 if len(passed) <= _MAX_HALVINGS else None
    if failing is None:
        return best * 2 if len(passed) <= _MAX_DOUBLINGS else None
    return float(f"{math.sqrt(best * failing):.3g}") if failing / best > _PRECISION else None


def highest_rate(passed: Mapping[float, bool]) -> float | None:
    return max((rate for rate, is_met in passed.items() if is_met), default=None)
