"""Well-known model types that nybble refuses, each with the part that it does not implement."""

from fnmatch import fnmatchcase

_MAMBA_TYPES = ("*mamba*", "bamba", "falcon_h1", "granitemoehybrid", "jamba", "nemotron_h", "zamba*")
_ENCODER_TYPES = ("*bert*", "*bidirec*", "electra", "gte", "jina*", "mpnet", "new", "nvembed", "t5")
_TYPES_BY_PART = {
    "attention in both directions": _ENCODER_TYPES,
    "extra residual streams": ("qwen4*", "deepseek_v4", "glm5_next*"),
    "Mamba layers": _MAMBA_TYPES,
    "a sparse indexer": ("deepseek_v32", "glm_moe_dsa"),
}


def missing_part(model_type: str) -> str | None:
    """What models of that type have and nybble lacks, if that is known."""
    for part, patterns in _TYPES_BY_PART.items():
        if any(fnmatchcase(model_type, pattern) for pattern in patterns):
            return part
    return None
