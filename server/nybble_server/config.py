"""The settings of `nybble serve`. All but those of HTTP itself are also the keywords of `nybble.LLM`."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from nybble_model.architecture.overrides import Overrides, parse_overrides
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_path, check_positive
from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_count, parse_list, parse_object, parse_words

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_HTTP_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")  # the name of a method or a header
_ROOT_PATH = re.compile(r"(/(?!\.\.?(/|$))[A-Za-z0-9._~:@+=,-]+)*")  # nothing that a client would escape or resolve


def _parse_bits(bits: str | float) -> float | None:
    if bits == "none":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 2 <= float(bits) <= 8:
            return float(bits)
    raise NybbleError(f"--bits cannot be {bits!r}.", "Use a number from 2 to 8, such as 4 or 4.5, or none.")


def _parse_download_dir(folder: str | Path) -> Path:
    path = Path(check_path("--download-dir", folder)).expanduser().absolute()
    if path.is_file():
        raise NybbleError(f"--download-dir cannot be {path}, which is a file.", "Give a folder.")
    return path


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
    download_dir: Path | None = setting(
        None, "Where Hub models are kept. Default: Hugging Face's cache.", convert=_parse_download_dir, metavar="FOLDER"
    )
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
class GenerationConfig:
    """What applies to a request that leaves it unset."""

    seed: int | None = setting(
        None,
        "Seeds the requests that have no seed, in their order of arrival.",
        check=number(lambda seed: 0 <= seed < 2**64, "Use a whole number from 0 to 2**64 - 1."),
    )
    generation_config: str = setting(
        "auto",
        "Sampling defaults. auto: the model's. vllm: neutral ones. Or a folder with a generation_config.json.",
        convert=str,
        metavar="auto|vllm|FOLDER",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None,
        "Sampling defaults to replace, as a JSON object.",
        convert=partial(parse_object, "--override-generation-config", example='{"temperature": 0.6}'),
        metavar="JSON",
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        "The chat template's variables, as a JSON object.",
        convert=partial(parse_object, "--default-chat-template-kwargs", example='{"enable_thinking": false}'),
        metavar="JSON",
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
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of what earlier requests began with.")
    prefix_cache_tokens: int | None = setting(
        None,
        "Tokens that the prefix cache keeps. Default: 16384, or all that fit on a GPU.",
        check=check_positive,
        convert=partial(parse_count, "--prefix-cache-tokens"),
        metavar="TOKENS",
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
    log_level: LogLevel = "info"  # likewise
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


def _parse_keys(keys: str | Collection[str]) -> tuple[str, ...] | None:
    return parse_words("--api-key", keys) or None


def _parse_origins(origins: str | Collection[str]) -> frozenset[str]:
    return frozenset(_parse_origin(origin) for origin in parse_list(origins))


def _parse_origin(text: str) -> str:
    """Spell an origin as browsers do."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        remedy = """Write each as https://HOST or http://HOST:PORT, as in '["https://chat.example.com"]', or use *."""
        raise NybbleError(f"--allowed-origins cannot hold {text!r}.", remedy)
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port)


def _parse_http_names(flag: str, spell: Callable[[str], str], given: str | Collection[str]) -> frozenset[str]:
    names = parse_list(given)
    for name in names:
        if not _HTTP_TOKEN.fullmatch(name):
            raise NybbleError(f"{flag} cannot hold {name!r}.", "Give a JSON list of names, or * for all.")
    return frozenset(map(spell, names))


def _parse_root_path(text: str) -> str:
    path = f"/{str.strip(text, '/')}".removesuffix("/")
    if not _ROOT_PATH.fullmatch(path):
        raise NybbleError(f"--root-path cannot be {text!r}.", "Give only the path of the proxy's URL, such as /llm.")
    return path


def _parse_log_level(level: str) -> str:
    name = str.lower(level)
    return {"warn": "warning", "trace": "debug"}.get(name, name)


@dataclass(frozen=True, slots=True, kw_only=True)
class TlsConfig:
    """The files and rules of HTTPS. Without a certificate, the server speaks plain HTTP."""

    ssl_certfile: Path | None = setting(
        None, "Serve HTTPS with this PEM certificate chain.", convert=Path, metavar="FILE"
    )
    ssl_keyfile: Path | None = setting(
        None, "Its private key, unless the same file holds it.", convert=Path, metavar="FILE"
    )
    ssl_ca_certs: Path | None = setting(
        None, "The authorities that sign clients' certificates.", convert=Path, metavar="FILE"
    )
    ssl_cert_reqs: int = setting(
        0,
        "A client's certificate is 0: not asked for, 1: optional, 2: required.",
        check=number(lambda mode: 0 <= mode <= 2, "Use 0, 1 or 2."),
    )
    ssl_ciphers: str | None = setting(None, "OpenSSL's cipher list, for TLS 1.2.")

    def __post_init__(self) -> None:
        check_settings(self)
        if self.ssl_certfile is None and (
            self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        ):
            raise NybbleError("The other --ssl flags need a certificate.", "Add --ssl-certfile FILE.")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise NybbleError("--ssl-cert-reqs needs an authority to check clients by.", "Add --ssl-ca-certs FILE.")
        if self.ssl_ca_certs and not self.ssl_cert_reqs:
            cause = "--ssl-ca-certs alone would check no client's certificate."
            raise NybbleError(cause, "Add --ssl-cert-reqs 2 to require one, or leave it out.")


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpConfig:
    """The settings of the HTTP process."""

    host: str = setting("127.0.0.1", ":: accepts other machines over IPv4 and IPv6, and 0.0.0.0 over IPv4.")
    port: int = setting(
        8000,
        "0 picks a free one.",
        check=number(lambda port: 0 <= port <= 65535, "Use 1 to 65535, or 0 for any free port."),
    )
    served_model_name: str = setting("", "The names that clients use. Replies have the first. Default: MODEL.")
    api_key: tuple[str, ...] | None = setting(
        None,
        "Clients must send one of these keys. NYBBLE_API_KEY keeps a key out of ps.",
        convert=_parse_keys,
        metavar="KEY...",
        secret=True,
    )
    api_key_file: Path | None = setting(
        None, "A file of keys, one a line. It is reread, so keys rotate with no restart.", convert=Path, metavar="FILE"
    )
    tls: TlsConfig = field(default_factory=TlsConfig)
    root_path: str = setting(
        "", "The path under which a proxy offers the server, such as /llm.", convert=_parse_root_path, metavar="PATH"
    )
    allowed_origins: frozenset[str] | None = setting(
        None, "Web pages that may call the server, as a JSON list.", convert=_parse_origins, metavar="ORIGINS"
    )
    allowed_methods: frozenset[str] | None = setting(
        None,
        "The methods that those pages may use. Default: GET and POST.",
        convert=partial(_parse_http_names, "--allowed-methods", str.upper),
        metavar="METHODS",
    )
    allowed_headers: frozenset[str] | None = setting(
        None,
        "The headers that those pages may send. Default: all.",
        convert=partial(_parse_http_names, "--allowed-headers", str.lower),
        metavar="HEADERS",
    )
    allow_credentials: bool = setting(False, "Let those pages send cookies, for a proxy that checks them.")
    generation: GenerationConfig = field(default_factory=GenerationConfig)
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
    keep_alive_timeout_s: float = setting(
        75,  # load tools keep idle connections for 60 seconds, and would race with an earlier close
        "Seconds that an idle connection stays open. Make it longer than a load balancer's.",
        check=number(lambda seconds: 0 < seconds < math.inf, "Use a number of seconds above 0."),
        flag="--keep-alive-timeout",
    )
    log_format: LogFormat = setting("text", "json: one object a line.")
    log_level: LogLevel = setting(
        "info", "The least severe lines to log.", convert=_parse_log_level, metavar="debug|info|warning|error|critical"
    )
    uvicorn_log_level: LogLevel | None = setting(
        None, "The same for uvicorn's own lines and the request log.", convert=_parse_log_level, metavar="LEVEL"
    )
    enable_log_requests: bool = setting(True, "Log a line for each request, without its text.")
    otlp_traces_endpoint: str | None = setting(
        None, "Send a trace span for each request to this OpenTelemetry collector.", metavar="URL"
    )

    served_model_aliases: tuple[str, ...] = ()  # the names after the first in --served-model-name
    download_dir: Path | None = None  # ModelConfig's
    tokenizer: str | None = None  # ModelConfig's
    chat_template: Path | None = None  # ModelConfig's

    def __post_init__(self) -> None:
        check_settings(self)
        self._check_cors()

    @property
    def needs_key(self) -> bool:
        """Whether clients must send an API key."""
        return bool(self.api_key) or self.api_key_file is not None

    @property
    def served_model_names(self) -> tuple[str, ...]:
        """Every name that a request may use. Replies and metrics have the first."""
        return (self.served_model_name, *self.served_model_aliases)

    def _check_cors(self) -> None:
        has_companions = self.allow_credentials or self.allowed_methods is not None or self.allowed_headers is not None
        if has_companions and not self.allowed_origins:
            cause = "--allow-credentials, --allowed-methods and --allowed-headers apply only to allowed origins."
            raise NybbleError(cause, "Name the pages in --allowed-origins. Unlike vLLM, nybble allows none by default.")
        if self.allow_credentials and "*" in (self.allowed_origins or ()):
            cause = "--allow-credentials with the origin * would let any web page act with its visitor's cookies."
            raise NybbleError(cause, "List the origins, or leave out --allow-credentials: an API key does not need it.")
