"""Shares a budget of bytes out, so that the losses add up to as little as possible."""

import heapq
from collections.abc import Sequence

Option = tuple[int, float]  # bytes, loss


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
