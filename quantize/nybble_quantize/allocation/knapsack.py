"""Shares a budget of bytes out, so that the losses add up to as little as possible."""

import heapq
from collections.abc import Sequence

Option = tuple[int, float]  # bytes, loss

_PRICE_OCTAVES = 8  # the price of time is sought this far either side of the mean loss per unit of time
_PRICE_BISECTIONS = 9


def allocate(choices: Sequence[Sequence[Option]], budget_bytes: float) -> list[int]:
    """The index of one option in each list. If even the smallest exceed the budget, those are returned.

    From the smallest, it keeps making the affordable upgrade that saves the most loss for each byte. That is
    the best choice for the bytes spent so far, until the first upgrade has to be passed over.
    """
    chosen = [options.index(min(options)) for options in choices]
    bytes_left = budget_bytes - sum(min(options)[0] for options in choices)
    upgrades: list[tuple[float, int, int]] = []  # a heap of (change of loss per byte, item, option)

    def offer_best_upgrade(item: int) -> None:
        nbytes, loss = choices[item][chosen[item]]
        affordable = []
        for index, (new_bytes, new_loss) in enumerate(choices[item]):
            if 0 < new_bytes - nbytes <= bytes_left and new_loss < loss:
                affordable.append(((new_loss - loss) / (new_bytes - nbytes), item, index))
        if affordable:
            heapq.heappush(upgrades, min(affordable))

    for item in range(len(choices)):
        offer_best_upgrade(item)
    while upgrades:
        _, item, index = heapq.heappop(upgrades)
        extra_bytes = choices[item][index][0] - choices[item][chosen[item]][0]
        if extra_bytes <= bytes_left:
            chosen[item] = index
            bytes_left -= extra_bytes
        offer_best_upgrade(item)
    return chosen


def allocate_in_time(
    choices: Sequence[Sequence[Option]],
    times: Sequence[Sequence[float]],
    budget_bytes: float,
    time_limit: float,
    *,
    known: list[int],
) -> list[int]:
    """`allocate`, where each option also takes time, and the sum of that has a limit which the choice `known` keeps.

    Time gets a price in loss (a Lagrange multiplier), and a bisection finds the lowest at which the limit is kept.
    """
    unlimited = allocate(choices, budget_bytes)
    if total_of(times, unlimited) <= time_limit:
        return unlimited
    losses = [[loss for _, loss in options] for options in choices]
    usual_price = total_of(losses, known) / time_limit
    best = known
    low, high = -float(_PRICE_OCTAVES), float(_PRICE_OCTAVES)
    for _ in range(_PRICE_BISECTIONS):
        middle = (low + high) / 2
        price = usual_price * 2**middle
        priced = [
            [(nbytes, loss + price * time) for (nbytes, loss), time in zip(options, own_times, strict=True)]
            for options, own_times in zip(choices, times, strict=True)
        ]
        chosen = allocate(priced, budget_bytes)
        if total_of(times, chosen) > time_limit:
            low = middle
            continue
        high = middle
        if total_of(losses, chosen) < total_of(losses, best):
            best = chosen
    return best


def total_of(values: Sequence[Sequence[float]], chosen: Sequence[int]) -> float:
    """The sum of one value from each list."""
    return sum(own[index] for own, index in zip(values, chosen, strict=True))
