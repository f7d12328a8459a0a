"""Chooses a matmul's tile sizes: from the locally tuned table, else the shipped table, else a rule."""

# A table maps a card's name to {weight's key: [["16x128", 4], ["64x128", 4], ...]}, a plan for each of the first
# STEP_SIZES. It can only name the tiles below, so that the set of binaries stays small enough to check.

import json
import logging
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nybble_kernels.cache import cache_root
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton.layout import PlanarWeight

log = logging.getLogger(__name__)

SHIPPED_TABLE = Path(__file__).with_name("tiles.json")
STEP_SIZES = (16, 64, 128, 256, 512, 1024)  # steps of up to so many tokens share a plan
MAX_SMALL_BATCH = 64  # up to which a token's sums are ordered the same
MAX_SPLITS = 8  # the kernel that adds them holds them all in registers
_MAX_DECODINGS = 4  # of each weight in a step, beyond which the rule decodes it once, for cuBLAS
_SHORT_PROGRAMS_PER_SM = 3  # as many as its registers hold
_MIN_SPLIT_INPUTS = 512  # shorter runs spend their time filling the load pipeline


class Card(NamedTuple):
    """What the choice of tiles needs to know of a GPU."""

    num_sms: int
    is_hopper: bool  # whose tensor cores read tall tiles from shared memory, and so leave registers for them


H100 = Card(num_sms=132, is_hopper=True)


def find_card(device: torch.device) -> Card:
    """A GPU's properties. The interpreter and the meta device take an H100's."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, is_hopper=properties.major == 9 and torch.version.hip is None)


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, with its launch options."""

    tokens: int
    outputs: int
    num_warps: int
    num_stages: int

    def fits(self, card: Card, weight: PlanarWeight) -> bool:
        """Whether the card has the registers and the shared memory for it, with that weight."""
        if weight.format.startswith("singles"):  # which hold an address for each weight
            return self.outputs == 64
        is_aligned = weight.num_inputs % 16 == weight.num_outputs % 16 == 0  # or its copies are narrow, and many
        return self.tokens <= MAX_SMALL_BATCH or (card.is_hopper and is_aligned)


TILES = {  # by height, and then in the order in which the rule prefers them
    "16x128": Tile(16, 128, 4, 4),
    "16x64": Tile(16, 64, 4, 4),
    "64x128": Tile(64, 128, 8, 3),
    "64x64": Tile(64, 64, 8, 3),
    "128x128": Tile(128, 128, 8, 3),
}


class Plan(NamedTuple):
    """How to multiply steps of some size."""

    tile: str
    splits: int  # of K


@dataclass(frozen=True, slots=True)
class Tiling:
    """A weight's plan for each of the first STEP_SIZES. Longer steps decode it into a buffer for cuBLAS."""

    plans: tuple[Plan, ...]

    def __post_init__(self) -> None:
        small = self.plans[: STEP_SIZES.index(MAX_SMALL_BATCH) + 1]
        are_known = all(plan.tile in TILES and plan.splits in range(1, MAX_SPLITS + 1) for plan in self.plans)
        if not are_known or not 0 < len(self.plans) <= len(STEP_SIZES):
            raise ValueError(f"no kernel has {self}")
        if len(small) < 2 or len({plan.splits for plan in small}) > 1:
            raise ValueError(f"the sums of small batches would differ under {self}")

    def for_tokens(self, num_tokens: int, *, float32: bool) -> Plan | None:
        """The plan for a step of that size, or None for cuBLAS.

        Only a head has fp32 results, and it is too large to decode whole, so those keep the last plan.
        """
        index = bisect_left(STEP_SIZES, num_tokens)
        if index < len(self.plans):
            return self.plans[index]
        return self.plans[-1] if float32 else None


def by_rule(weight: PlanarWeight, card: Card) -> Tiling:
    """The tiling of an untuned weight: the tallest tiles that a step fills, and enough splits to fill the card."""
    fitting = [name for name, tile in TILES.items() if tile.fits(card, weight)]
    plans: list[Plan] = []
    for num_tokens in STEP_SIZES:
        filled = [name for name in fitting if TILES[name].tokens <= num_tokens]
        name = max(filled, key=lambda name: TILES[name].tokens)
        tile = TILES[name]
        if num_tokens > _MAX_DECODINGS * tile.tokens:
            break
        if plans and num_tokens <= MAX_SMALL_BATCH:
            plans.append(Plan(name, plans[0].splits))
            continue
        num_programs = ceil_div(max(1, weight.num_outputs), tile.outputs) * ceil_div(num_tokens, tile.tokens)
        programs_per_sm = 1 if plans else _SHORT_PROGRAMS_PER_SM
        most_splits = min(MAX_SPLITS, weight.num_inputs // _MIN_SPLIT_INPUTS)
        plans.append(Plan(name, max(1, min(most_splits, programs_per_sm * card.num_sms // num_programs))))
    return Tiling(tuple(plans))


def key(weight: PlanarWeight) -> str:
    """A weight's name in a table, such as "affine4/128 K=4096 N=6144"."""
    return f"{weight.format} K={weight.num_inputs} N={weight.num_outputs}"


def local_table() -> Path:
    """The file that `nybble doctor --tune` writes."""
    return cache_root() / "tiles.json"


def tuned(card: str) -> dict[str, Tiling]:
    """The tuned tilings for a model of GPU, by `key`."""
    return _read(SHIPPED_TABLE).get(card, {}) | _read(local_table()).get(card, {})


def save(card: str, tilings: dict[str, Tiling]) -> Path:
    """Merge `tilings` into the local table."""
    path = local_table()
    table = _read(path)
    table[card] = table.get(card, {}) | tilings
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")  # a server that starts meanwhile must not read half a file
    draft.write_text(_format(table))
    return draft.replace(path)


def _format(table: dict[str, dict[str, Tiling]]) -> str:
    """JSON with a line for each weight."""
    cards = []
    for card, tilings in sorted(table.items()):
        lines = [f"  {json.dumps(name)}: {json.dumps(tilings[name].plans)}" for name in sorted(tilings)]
        cards.append(f" {json.dumps(card)}: {{\n" + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(cards) + "\n}\n"


def _to_tiling(entry: list[Any]) -> Tiling:
    return Tiling(tuple(Plan(*plan) for plan in entry))


def _read(path: Path) -> dict[str, dict[str, Tiling]]:
    try:
        table: dict[str, dict[str, Any]] = json.loads(path.read_text())
        return {card: {name: _to_tiling(entry) for name, entry in entries.items()} for card, entries in table.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        log.warning("Ignoring the tile table %s (%s). `nybble doctor --tune` writes a new one.", path, error)
        return {}
