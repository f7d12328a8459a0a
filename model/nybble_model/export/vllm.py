"""What vLLM needs of an export. It fuses some projections at load, and looks up their settings by the fused name."""

from collections.abc import Iterable, Iterator, Mapping

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
WIDTHS = (4, 8)


def with_fused_names(modules: Iterable[str]) -> list[str]:
    """The modules, and vLLM's name for each set of them that it fuses."""
    names = list(modules)
    present = set(names)
    return names + [fused for fused, parts in _fusions(names) if present.issuperset(parts)]


def uneven_fusion(schemes: Mapping[str, object]) -> str | None:
    """The first of vLLM's fused modules whose parts have different schemes, which it cannot load."""
    for fused, parts in _fusions(schemes):
        if len({schemes[part] for part in parts if part in schemes}) > 1:
            return fused
    return None


def _fusions(modules: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """The full name and the parts of each fused module whose first part is among these."""
    for module in modules:
        parent, _, name = module.rpartition(".")
        for fused, parts in _FUSED.items():
            if name == parts[0]:
                yield f"{parent}.{fused}", [f"{parent}.{part}" for part in parts]
