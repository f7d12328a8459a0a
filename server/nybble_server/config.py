"""The settings of the engine and of the HTTP server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_positive

LogFormat = Literal["text", "json"]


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
        if "TORCHELASTIC_RUN_ID" not in variables or variables.get("WORLD_SIZE", "1") == "1":
            return None
        numbers = {
            name: int(variables[name.upper()]) for name in ("rank", "world_size", "local_rank", "local_world_size")
        }
        return Torchrun(**numbers, master_addr=variables["MASTER_ADDR"])


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    compute: ComputeConfig = field(default_factory=ComputeConfig)
    max_model_len: int | None = None  # None: the model's own, or the longest that fits
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None  # None: by device
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None  # at most, on each rank; None: what the weights leave
    enable_prefix_caching: bool = True
    prefix_cache_tokens: int | None = None  # None: by device
    num_speculative_tokens: int = 7
    tokenizer: str | None = None  # for grammars; None: the model's
    verify: bool = True  # check a nybble checkpoint's checksums and replay its probe
    tensor_parallel_size: int | None = None  # with neither size: the fewest GPUs that fit
    pipeline_parallel_size: int | None = None
    torchrun: Torchrun | None = None
    log_format: LogFormat = "text"

    def __post_init__(self) -> None:
        check_positive("--tensor-parallel-size", self.tensor_parallel_size)
        check_positive("--pipeline-parallel-size", self.pipeline_parallel_size)
        check_positive("--max-model-len", self.max_model_len)
        check_positive("--max-num-seqs", self.max_num_seqs)
        check_positive("--max-num-batched-tokens", self.max_num_batched_tokens)
        check_positive("--kv-cache-memory-bytes", self.kv_cache_memory_bytes)
        check_positive("--prefix-cache-tokens", self.prefix_cache_tokens)
        if self.prefix_cache_tokens and not self.enable_prefix_caching:
            raise NybbleError("--prefix-cache-tokens needs prefix caching.", "Leave out --no-enable-prefix-caching.")
        if self.num_speculative_tokens < 0:
            cause = f"--num-speculative-tokens cannot be {self.num_speculative_tokens}."
            raise NybbleError(cause, "Use 1 or more, or 0 for no speculation.")
        if self.max_model_len == 1:
            raise NybbleError("--max-model-len 1 leaves no room for an answer.", "Use 2 or more.")
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < self.max_num_seqs:
            raise NybbleError(
                f"--max-num-batched-tokens {self.max_num_batched_tokens} is less than a token for each sequence.",
                f"Raise it to {self.max_num_seqs}, or lower --max-num-seqs.",
            )
        if not 0 < self.gpu_memory_utilization <= 1:
            raise NybbleError(
                f"--gpu-memory-utilization cannot be {self.gpu_memory_utilization}.", "Use a fraction such as 0.9."
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpConfig:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    tokenizer: str | None = None
    chat_template: Path | None = None
    step_timeout_s: float = 300
    api_key: str | None = field(default=None, repr=False)
    max_queued_requests: int = 256  # beyond those that run
    queue_timeout_s: float = 60
    shutdown_timeout_s: float = 25
    log_format: LogFormat = "text"
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise NybbleError(f"--port cannot be {self.port}.", "Use 1 to 65535, or 0 for any free port.")
        if not self.step_timeout_s >= 2:
            raise NybbleError(f"--step-timeout cannot be {self.step_timeout_s}.", "Use 2 seconds or more.")
        if self.api_key is not None and not self.api_key.strip():
            raise NybbleError("--api-key is empty.", "Give a key, or leave the flag out to accept every client.")
        if self.max_queued_requests < 0:
            raise NybbleError(f"--max-queued-requests cannot be {self.max_queued_requests}.", "Use 0 or more.")
        if not self.queue_timeout_s > 0:
            raise NybbleError(f"--queue-timeout cannot be {self.queue_timeout_s}.", "Use more than 0 seconds.")
        if not self.shutdown_timeout_s >= 0:
            raise NybbleError(f"--shutdown-timeout cannot be {self.shutdown_timeout_s}.", "Use 0 seconds or more.")
