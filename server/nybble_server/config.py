"""The settings of `nybble serve`. Those of ModelConfig and EngineConfig are also the keywords of `nybble.LLM`."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nybble_model.architecture.overrides import Overrides, parse_overrides
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import check_settings, number, setting

LogFormat = Literal["text", "json"]

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")


def _parse_bits(bits: str | float) -> float | None:
    if bits == "none":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 2 <= float(bits) <= 8:
            return float(bits)
    raise NybbleError(f"--bits cannot be {bits!r}.", "Use a number from 2 to 8, such as 4 or 4.5, or none.")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
    """Which weights, tokenizer and chat template to load for a model's name."""

    bits: float | None = setting(
        None,
        "Quantize a dense model at load, without calibration. The result is cached.",
        convert=_parse_bits,
        metavar="none|2..8",
    )
    revision: str | None = setting(None, "A branch, tag or commit of a Hub model.")
    hf_overrides: Overrides | None = setting(
        None, "Keys of config.json to replace, as a JSON object.", convert=parse_overrides, metavar="JSON"
    )
    tokenizer: str | None = setting(None, "A folder or Hub id to take the tokenizer from.", convert=str)
    chat_template: Path | None = setting(
        None, "A Jinja file to use as the chat template.", convert=Path, metavar="FILE"
    )

    def __post_init__(self) -> None:
        check_settings(self)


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


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """The settings of the scheduler, the KV cache and the workers."""

    compute: ComputeConfig = field(default_factory=ComputeConfig)
    max_model_len: int | None = setting(
        None, "The context. Default: the model's own, or the longest that fits.", check=check_positive
    )
    max_num_seqs: int = setting(64, "Sequences that run at once. More wait in a queue.", check=check_positive)
    max_num_batched_tokens: int | None = setting(
        None, "Tokens in a step. Default: 512, or 2048 on a GPU.", check=check_positive
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "The share of a GPU, or of a CPU's free memory, to use.",
        check=number(lambda share: 0 < share <= 1, "Use a fraction such as 0.9."),
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "The most that each rank's KV cache takes. Default: what the weights leave.", check=check_positive
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of what earlier requests began with.")
    prefix_cache_tokens: int | None = setting(
        None, "Tokens that the prefix cache keeps. Default: 16384, or all that fit on a GPU.", check=check_positive
    )
    num_speculative_tokens: int = setting(
        7,
        "The most draft tokens taken from the context in a step. 0: none.",
        check=number(lambda count: count >= 0, "Use 1 or more, or 0 for no speculation."),
    )
    tensor_parallel_size: int | None = setting(  # with neither size: the fewest GPUs that fit
        None, "Ranks that share each layer.", check=check_positive, aliases=("-tp",)
    )
    pipeline_parallel_size: int | None = setting(
        None, "Stages that take whole layers.", check=check_positive, aliases=("-pp",)
    )
    verify: bool = setting(True, "Check a nybble checkpoint's checksums and probe, and a GPU's kernels, at the start.")

    hf_overrides: Overrides | None = None  # ModelConfig's
    log_format: LogFormat = "text"  # HttpConfig's, for the processes that the engine runs in
    torchrun: Torchrun | None = None

    def __post_init__(self) -> None:
        check_settings(self)
        if self.prefix_cache_tokens and not self.enable_prefix_caching:
            raise NybbleError("--prefix-cache-tokens needs prefix caching.", "Leave out --no-enable-prefix-caching.")
        if self.max_model_len == 1:
            raise NybbleError("--max-model-len 1 leaves no room for an answer.", "Use 2 or more.")
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < self.max_num_seqs:
            raise NybbleError(
                f"--max-num-batched-tokens {self.max_num_batched_tokens} is less than a token for each sequence.",
                f"Raise it to {self.max_num_seqs}, or lower --max-num-seqs.",
            )


def _check_key(flag: str, key: str) -> None:
    if not key.strip():
        raise NybbleError(f"{flag} is empty.", "Give a key, or leave the flag out to accept every client.")


def _parse_origins(given: str | Collection[str]) -> frozenset[str]:
    """Read vLLM's JSON list, or origins with commas between them, and spell each as browsers do."""
    origins = given
    if isinstance(given, str):
        origins = given.split(",")
        with contextlib.suppress(ValueError, RecursionError):
            origins = json.loads(given) if given.lstrip().startswith("[") else origins
    return frozenset(_parse_origin(str(origin)) for origin in origins)


def _parse_origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        remedy = """Write each as https://HOST or http://HOST:PORT, as in '["https://chat.example.com"]', or use *."""
        raise NybbleError(f"--allowed-origins cannot hold {text!r}.", remedy)
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port)


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpConfig:
    """The settings of the HTTP process."""

    host: str = setting("127.0.0.1", ":: accepts other machines over IPv4 and IPv6, and 0.0.0.0 over IPv4.")
    port: int = setting(
        8000,
        "0 picks a free one.",
        check=number(lambda port: 0 <= port <= 65535, "Use 1 to 65535, or 0 for any free port."),
    )
    served_model_name: str = setting("", "The name that clients use. Default: MODEL.")
    api_key: str | None = setting(
        None, "Clients must send it. NYBBLE_API_KEY keeps it out of ps.", check=_check_key, secret=True
    )
    allowed_origins: frozenset[str] | None = setting(
        None, "Web pages that may call the server, as a JSON list.", convert=_parse_origins, metavar="ORIGINS"
    )
    tool_call_parser: str = setting("auto", "How the model writes tool calls. auto: by its template.")
    reasoning_parser: str = setting("auto", "How the model marks reasoning. auto: by its template.")
    step_timeout_s: float = setting(
        300,
        "Seconds without a step after which the server fails.",
        check=number(lambda seconds: seconds >= 2, "Use 2 seconds or more."),
        flag="--step-timeout",
    )
    max_queued_requests: int = setting(
        256, "Requests that may wait. More are refused.", check=number(lambda count: count >= 0, "Use 0 or more.")
    )
    queue_timeout_s: float = setting(
        60,
        "Seconds that a request may wait before it is refused.",
        check=number(lambda seconds: seconds > 0, "Use more than 0 seconds."),
        flag="--queue-timeout",
    )
    shutdown_timeout_s: float = setting(
        25,
        "Seconds for open requests to finish after SIGTERM.",
        check=number(lambda seconds: seconds >= 0, "Use 0 seconds or more."),
        flag="--shutdown-timeout",
    )
    log_format: LogFormat = setting("text", "json: one object a line.")

    tokenizer: str | None = None  # ModelConfig's
    chat_template: Path | None = None  # ModelConfig's

    def __post_init__(self) -> None:
        check_settings(self)
