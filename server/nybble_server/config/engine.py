"""The settings of the engine's processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from nybble_model.architecture.embedder import Embedder
from nybble_model.architecture.overrides import Overrides
from nybble_model.architecture.spec import ModelSpec
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_count
from nybble_server.config.log_settings import LogFormat, LogLevel
from nybble_server.config.lora import LoraConfig
from nybble_server.config.pooling import PoolingConfig
from nybble_server.config.speculation import SpeculativeConfig, parse_speculative_config

_USUAL_DRAFT_TOKENS = 7


@dataclass(frozen=True, slots=True, kw_only=True)
class Torchrun:
    """This process's place in a job that torchrun started."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    master_addr: str

    @staticmethod
    def from_environment(variables: Mapping[str, str]) -> "Torchrun | None":
        """Read torchrun's variables. None outside a job of several processes."""
        if "TORCHELASTIC_RUN_ID" not in variables or variables.get("WORLD_SIZE", "1") == "1":
            return None
        return Torchrun(
            rank=int(variables["RANK"]),
            world_size=int(variables["WORLD_SIZE"]),
            local_rank=int(variables["LOCAL_RANK"]),
            local_world_size=int(variables["LOCAL_WORLD_SIZE"]),
            master_addr=variables["MASTER_ADDR"],
        )


def _parse_context(length: int | str) -> int | None:
    """vLLM's -1 and auto ask for the longest context that fits, which is our default."""
    if str(length).strip().lower() in ("-1", "auto"):
        return None
    count: int = parse_count("--max-model-len", length)
    return count


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """The settings of the scheduler, the KV cache and the workers."""

    compute: ComputeConfig = field(default_factory=ComputeConfig)
    max_model_len: int | None = setting(
        None,
        "The context, as 4096, 32k or 32K. Default: the model's own, or the longest that fits.",
        check=check_positive,
        convert=_parse_context,
        metavar="TOKENS",
    )
    max_num_seqs: int = setting(64, "Sequences that run at once. More wait in a queue.", check=check_positive)
    max_num_batched_tokens: int | None = setting(
        None,
        "Tokens in a step. Default: 512, or 2048 on a GPU.",
        check=check_positive,
        convert=partial(parse_count, "--max-num-batched-tokens"),
        metavar="TOKENS",
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "The share of a GPU, or of a CPU's free memory, to use.",
        check=number(lambda share: 0 < share <= 1, "Use a fraction such as 0.9."),
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "The most that each rank's KV cache takes. Default: what the weights leave.",
        check=check_positive,
        convert=partial(parse_count, "--kv-cache-memory-bytes"),
        metavar="BYTES",
    )
    weight_cache: Literal["auto", "on", "off"] = setting(
        "auto", "On a CPU, keep the repacked weights in a file and map it. auto: if its experts do not all fit."
    )
    weight_cache_bytes: int | None = setting(
        None,
        "The most that the files of all models take on disk. Default: 50g.",
        check=check_positive,
        convert=partial(parse_count, "--weight-cache-bytes"),
        metavar="BYTES",
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of what earlier requests began with.")
    prefix_cache_tokens: int | None = setting(
        None,
        "Tokens that the prefix cache keeps. Default: 16384, or all that fit on a GPU.",
        check=check_positive,
        convert=partial(parse_count, "--prefix-cache-tokens"),
        metavar="TOKENS",
    )
    prefix_cache_snapshots: int | None = setting(
        None,
        "Snapshots of a hybrid model's recurrent state that the prefix cache keeps. Default: up to 256, by memory.",
        check=number(lambda count: count >= 0, "Use 0 or more."),
        metavar="COUNT",
    )
    num_speculative_tokens: int = setting(
        _USUAL_DRAFT_TOKENS,
        "The most draft tokens for a sequence in a step. 0: none.",
        check=number(lambda count: count >= 0, "Use 1 or more, or 0 for no speculation."),
    )
    speculative_config: SpeculativeConfig | None = setting(
        None,
        "vLLM's JSON object that names a draft model, or the method mtp for the model's own head.",
        convert=parse_speculative_config,
        metavar="JSON",
    )
    tensor_parallel_size: int | None = setting(  # with neither size: the fewest GPUs that fit
        None, "Ranks that share each layer.", check=check_positive, aliases=("-tp",)
    )
    pipeline_parallel_size: int | None = setting(
        None, "Stages that take whole layers.", check=check_positive, aliases=("-pp",)
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    pooling: PoolingConfig = field(default_factory=PoolingConfig)
    verify: bool = setting(True, "Check a nybble checkpoint's checksums and probe, and a GPU's kernels, at the start.")

    hf_overrides: Overrides | None = None  # ModelConfig's
    download_dir: Path | None = None  # likewise
    default_adapter: Path | None = None  # LocatedModel's, for the requests that name no adapter
    embedder: Embedder | None = None  # what `pooling` comes to, once the model is open. None: it generates.
    log_format: LogFormat = "text"  # HttpConfig's, for the processes that the engine runs in
    log_level: LogLevel = "info"  # likewise
    torchrun: Torchrun | None = None

    def __post_init__(self) -> None:
        check_settings(self)
        if self.prefix_cache_tokens and not self.enable_prefix_caching:
            raise NybbleError("--prefix-cache-tokens needs prefix caching.", "Leave out --no-enable-prefix-caching.")
        if self.prefix_cache_snapshots and not self.enable_prefix_caching:
            raise NybbleError("--prefix-cache-snapshots needs prefix caching.", "Leave out --no-enable-prefix-caching.")
        if self.num_speculative_tokens not in (_USUAL_DRAFT_TOKENS, self.max_draft_tokens):
            raise NybbleError(
                f"--num-speculative-tokens is {self.num_speculative_tokens}, "
                f"but --speculative-config asks for {self.max_draft_tokens}.",
                "Leave out one of the two.",
            )
        if self.speculative_config and self.speculative_config.method != "ngram" and not self.max_draft_tokens:
            raise NybbleError("--speculative-config has no use with 0 speculative tokens.", "Use 1 or more.")
        if self.weight_cache_bytes and self.weight_cache == "off":
            raise NybbleError("--weight-cache-bytes has no use with --weight-cache off.", "Leave out one of the two.")
        if self.max_model_len == 1:
            raise NybbleError("--max-model-len 1 leaves no room for an answer.", "Use 2 or more.")
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < self.max_num_seqs:
            raise NybbleError(
                f"--max-num-batched-tokens {self.max_num_batched_tokens} is less than a token for each sequence.",
                f"Raise it to {self.max_num_seqs}, or lower --max-num-seqs.",
            )

    def check_suits(self, spec: ModelSpec) -> None:
        """Refuse a setting for which that model has no use."""
        if self.prefix_cache_snapshots and not spec.is_recurrent:
            raise NybbleError("--prefix-cache-snapshots is for models with recurrent state.", "Leave it out.")

    @property
    def num_snapshots(self) -> int | None:
        """The snapshots of recurrent state to keep, or None to choose by the memory."""
        return self.prefix_cache_snapshots if self.enable_prefix_caching else 0

    @property
    def max_draft_tokens(self) -> int:
        """For a sequence in a step: the count in --speculative-config, or else --num-speculative-tokens."""
        if self.speculative_config is None or self.speculative_config.max_draft_tokens is None:
            return self.num_speculative_tokens
        return self.speculative_config.max_draft_tokens

    def with_draft_folder(self, folder: Path) -> "EngineConfig":
        """These settings, once the draft model has been found."""
        assert self.speculative_config is not None
        return replace(self, speculative_config=replace(self.speculative_config, model=str(folder), revision=None))
