"""Shares a budget of bytes out, so that the losses add up to as little as possible."""

import heapq
from collections.abc import Sequence

Option = tuple[int, float]  # bytes, loss


def allocate(choices: Sequence[Sequence[Option]], budget_bytes: float) -> list[int]:
    """The index of one option in each list. If even the smallest exceed the budget, those are returned.

    From the smallest, it keeps making the affordable upgrade that saves the most loss for each byte. That is
    the best choice for the bytes spent so far, until the first upgrade has to be passed over.
    """
    chosen = [min(range(len(options)), key=options.__getitem__) for options in choices]
    left = budget_bytes - sum(options[index][0] for options, index in zip(choices, chosen, strict=True))
    upgrades: list[tuple[float, int, int]] = []

    def offer(item: int) -> None:
        nbytes, loss = choices[item][chosen[item]]
        better = [
            ((new_loss - loss) / (new_bytes - nbytes), item, index)
            for index, (new_bytes, new_loss) in enumerate(choices[item])
            if 0 < new_bytes - nbytes <= left and new_loss < loss
        ]
        if better:
            heapq.heappush(upgrades, min(better))

    for item in range(len(choices)):
        offer(item)
    while upgrades:
        _, item, index = heapq.heappop(upgrades)
        extra = choices[item][index][0] - choices[item][chosen[item]][0]
        if extra <= left:
            chosen[item], left = index, left - extra
        offer(item)
    return chosen
