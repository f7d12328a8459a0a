"""The search for the highest rate that meets the goals."""

import math
from collections.abc import Mapping

_PRECISION = 1.1  # the search ends when a rate that passes and one that fails are this close
_MAX_HALVINGS = 4
_MAX_DOUBLINGS = 12


def next_rate(passed: Mapping[float, bool]) -> float | None:
    """The rate to try next, or None when the search is over. `passed` has the verdict on each rate so far.

    It doubles or halves until the limit is bracketed, and then bisects.
    """
    best = highest_rate(passed)
    failing = min((rate for rate, is_met in passed.items() if not is_met), default=None)
    if best is None:
        return min(passed) / 2 if len(passed) <= _MAX_HALVINGS else None
    if failing is None:
        return best * 2 if len(passed) <= _MAX_DOUBLINGS else None
    if failing / best <= _PRECISION:
        return None
    return float(f"{math.sqrt(best * failing):.3g}")  # the geometric mean, to three digits


def highest_rate(passed: Mapping[float, bool]) -> float | None:
    """The highest rate that passed, if any did."""
    return max((rate for rate, is_met in passed.items() if is_met), default=None)
