"""Chooses a matmul's tile sizes: from the locally tuned table, else the shipped table, else a rule."""

# A table maps a card's name to {weight's key: {"short": "16x128", "tall": "64x128", "splits": 4}}.
# It can only name the tiles below, so that the set of binaries stays small enough to check.

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nybble_kernels.cache import cache_root
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton.layout import PlanarWeight

log = logging.getLogger(__name__)

SHIPPED_TABLE = Path(__file__).with_name("tiles.json")
MAX_SHORT = 16  # tokens: the narrowest tensor-core product
MAX_SMALL_BATCH = 64  # about where a 4-bit layer stops being bound by memory on an H100
_TARGET_PROGRAMS = 512  # about four for each of an H100's 132 SMs
_MIN_SPLIT_INPUTS = 512  # shorter runs spend their time filling the load pipeline


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, with its launch options."""

    tokens: int
    outputs: int
    num_warps: int
    num_stages: int


TILES = {
    "16x64": Tile(16, 64, 4, 3),
    "16x128": Tile(16, 128, 4, 3),
    "64x64": Tile(64, 64, 8, 3),  # four warps spill on sm_80 when sizes are ragged
    "64x128": Tile(64, 128, 8, 3),  # 128 tokens spill registers on sm_80
}
SHORT_TILES = ("16x128", "16x64")
TALL_TILES = ("64x128", "64x64")


@dataclass(frozen=True, slots=True, kw_only=True)
class Tiling:
    """The tiles and the split-K factor of one weight's matmuls."""

    short: str  # for up to MAX_SHORT tokens
    tall: str
    splits: int  # of K, the same in every small batch so that a token's sums are ordered alike

    def __post_init__(self) -> None:
        known = self.short in SHORT_TILES and self.tall in TALL_TILES
        if not (known and isinstance(self.splits, int) and self.splits >= 1):
            raise ValueError(f"no kernel has {self}")

    def for_tokens(self, num_tokens: int) -> tuple[Tile, int]:
        """The tile and the number of splits for a step of that size."""
        tile = TILES[self.short if num_tokens <= MAX_SHORT else self.tall]
        return tile, self.splits if num_tokens <= MAX_SMALL_BATCH else 1


def by_rule(weight: PlanarWeight) -> Tiling:
    """The tiling of an untuned weight: wide tiles, and enough splits to fill the card."""
    num_output_tiles = ceil_div(weight.num_outputs, TILES[SHORT_TILES[0]].outputs)
    wanted = _TARGET_PROGRAMS // max(1, num_output_tiles)
    splits = max(1, min(wanted, weight.num_inputs // _MIN_SPLIT_INPUTS))
    return Tiling(short=SHORT_TILES[0], tall=TALL_TILES[0], splits=splits)


def key(weight: PlanarWeight, dtype: torch.dtype) -> str:
    """A weight's name in a table, such as "affine4/128 float16 K=4096 N=6144"."""
    return f"{weight.format} {str(dtype).removeprefix('torch.')} K={weight.num_inputs} N={weight.num_outputs}"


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
    draft.write_text(json.dumps(table, default=asdict, indent=1, sort_keys=True) + "\n")
    return draft.replace(path)


def _read(path: Path) -> dict[str, dict[str, Tiling]]:
    try:
        table: dict[str, dict[str, Any]] = json.loads(path.read_text())
        return {card: {name: Tiling(**entry) for name, entry in entries.items()} for card, entries in table.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        log.warning("Ignoring the tile table %s (%s). `nybble doctor --tune` writes a new one.", path, error)
        return {}
