"""Learns how often a model's draft tokens are accepted, by how sure it was of them."""

import bisect
from collections.abc import Sequence

# Tokens are counted in bands of the drafter's own probability for them.
_BAND_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
# Until there is evidence: the share of draft tokens in each band. It is that of easy text, such as code, since only
# drafting can show that drafting pays.
_FIRST_SHARES = (0.04, 0.04, 0.05, 0.05, 0.06, 0.06, 0.1, 0.6)
# And the chance that one is accepted: about that of SmolLM2-135M for SmolLM2-1.7B, greedy and at a temperature of 0.7.
GREEDY_CHANCES = (0.2, 0.4, 0.55, 0.6, 0.75, 0.87, 0.93, 0.99)
SAMPLED_CHANCES = (0.25, 0.3, 0.35, 0.55, 0.62, 0.77, 0.88, 0.97)
# As how many tokens of evidence a prior counts:
_SHARE_PRIOR_WEIGHT = 8
_CHANCE_PRIOR_WEIGHT = 4


def band_of(confidence: float) -> int:
    """The band of a token to which the drafter gave that probability."""
    return bisect.bisect(_BAND_EDGES, confidence)


class Acceptance:
    """The recent record of one sequence, or of all of them, which is then each one's `prior`.

    Evidence fades with every step. So where drafting has stopped, the estimates drift back to a hopeful prior,
    and a draft is tried now and then.
    """

    def __init__(self, memory_steps: int, prior: "Acceptance | Sequence[float]") -> None:
        """`prior` is the record of all sequences, or for that one the first chances."""
        self._fading = 1 - 1 / memory_steps
        self._prior = prior
        self._num_drafted = [0.0] * len(_FIRST_SHARES)
        self._num_accepted = [0.0] * len(_FIRST_SHARES)
        self.shares = list(_FIRST_SHARES)  # by band, as of the last `step`
        self.chances: list[float] = list(prior.chances if isinstance(prior, Acceptance) else prior)

    def record(self, band: int, *, is_accepted: bool) -> None:
        """Count a draft token, here and in the prior."""
        self._num_drafted[band] += 1
        self._num_accepted[band] += is_accepted
        if isinstance(self._prior, Acceptance):
            self._prior.record(band, is_accepted=is_accepted)

    def step(self) -> None:
        """Bring the estimates up to date, and let the evidence fade."""
        prior = self._prior
        prior_shares = prior.shares if isinstance(prior, Acceptance) else _FIRST_SHARES
        prior_chances = prior.chances if isinstance(prior, Acceptance) else prior
        # A sequence may be easy though those before it were hard, unless the drafter is hardly ever right.
        hope = sum(share * chance for share, chance in zip(prior_shares, prior_chances, strict=True)) ** 2
        total = sum(self._num_drafted) + _SHARE_PRIOR_WEIGHT
        for band, (drafted, accepted) in enumerate(zip(self._num_drafted, self._num_accepted, strict=True)):
            prior_share = (1 - hope) * prior_shares[band] + hope * _FIRST_SHARES[band]
            self.shares[band] = (drafted + _SHARE_PRIOR_WEIGHT * prior_share) / total
            weight = drafted + _CHANCE_PRIOR_WEIGHT
            self.chances[band] = (accepted + _CHANCE_PRIOR_WEIGHT * prior_chances[band]) / weight
            self._num_drafted[band] *= self._fading
            self._num_accepted[band] *= self._fading

    def expected_gain(self, chance_so_far: float, min_chance: float) -> float:
        """The tokens that one more draft token is expected to win, net of checking it, before it has been seen.

        `chance_so_far` is that of the draft up to it. A token below `min_chance` is dropped, and wins nothing.
        """
        bands = zip(self.shares, self.chances, strict=True)
        return sum(share * max(0.0, chance_so_far * chance - min_chance) for share, chance in bands)
