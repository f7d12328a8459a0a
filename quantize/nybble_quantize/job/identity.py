"""Tells one quantization from another, by the content of all that decides its bytes."""

from collections.abc import Mapping
from pathlib import Path

from nybble_model import __version__
from nybble_model.opening import Content
from nybble_model.storage.companions import deciding_files, is_tokenizer_file, list_model_files
from nybble_model.storage.digests import meaning_digest, text_digest
from nybble_model.storage.manifest import FORMAT_VERSION
from nybble_quantize.data.corpora import Row
from nybble_quantize.job.recipe import Recipe

# Each fact is under the name by which a user knows it. Those of flags hold their values, and the others digests.
Identity = dict[str, str]

_VERSION = "nybble's version"
_UNSET = "not given"


def run_identity(source: Content, recipe: Recipe, calibration: list[Row] | None = None) -> Identity:
    """The facts of a run. The device is not among them, so a run may be finished on another."""
    fit = recipe.fit
    flags = {
        "--method": recipe.method,
        "--bits": None if recipe.bits is None else f"{recipe.bits:.12g}",
        "--fit": fit.devices if fit else None,
        "--max-model-len": fit.max_model_len if fit else None,
        "--max-num-seqs": fit.max_num_seqs if fit else None,
        "--group-size": recipe.group_size,
        "--hadamard-size": recipe.hadamard_size,
        "--allocation": recipe.allocation,
        "--override": " ".join(recipe.overrides) or None,
        "--target": recipe.target,
        "--samples": recipe.samples if recipe.reads_text else 0,
        "--search-paths": recipe.num_search_paths,
        "--seq-len": recipe.seq_len,
    }
    return {
        _VERSION: f"{__version__} (format {FORMAT_VERSION})",
        **{flag: _UNSET if value is None else str(value) for flag, value in flags.items()},
        "the method's steps": text_digest(repr(recipe.custom_steps)),
        "the source's weights or config": source.digest,
        **{f"the source's {name}": digest for name, digest in source.settings_digests.items()},
        "the tokenizer": _tokenizer_digest(recipe.tokenizer),
        "the text of --calibration": text_digest(ascii(calibration)),
        "whether the model writes calibration text": str(recipe.writes_text),
    }


def differences(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """How two identities differ, a clause for each fact."""
    changed = [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]
    clauses = []
    for name in changed:
        if name.startswith("--") or name == _VERSION:
            clauses.append(f"{name} was {earlier.get(name, _UNSET)} and is now {now.get(name, _UNSET)}")
        else:
            clauses.append(f"{name} has changed")
    return clauses


def _tokenizer_digest(other: str | None) -> str:
    """Of a tokenizer that is not the source's own."""
    if other is None:
        return _UNSET
    folder = Path(other)
    names = filter(is_tokenizer_file, deciding_files(list_model_files(folder)))
    return text_digest(repr({name: meaning_digest(folder / name) for name in names}))
