"""The settings of the HTTP process."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_list, parse_path, parse_words
from nybble_server.config.generation import GenerationConfig
from nybble_server.config.log_settings import LogFormat, LogLevel, parse_log_level
from nybble_server.config.tls import TlsConfig

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_HTTP_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")  # the name of a method or a header
_ROOT_PATH = re.compile(r"(/(?!\.\.?(/|$))[A-Za-z0-9._~:@+=,-]+)*")  # nothing that a client would escape or resolve
_VARIABLE = re.compile(r"\$\{\w+\}|\$\(\w+\)")  # as a shell, Compose and Kubernetes write one


def _parse_keys(given: str | Collection[str]) -> tuple[str, ...] | None:
    keys = parse_words("--api-key", given)
    for key in keys:
        if _VARIABLE.fullmatch(key):
            cause = f"--api-key is {key}, a variable that nothing has filled in. Anyone could guess that key."
            raise NybbleError(cause, "Put the key itself in NYBBLE_API_KEY, or in a file for --api-key-file.")
    return keys or None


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


def _parse_lora_dir(folder: str | Path) -> Path:
    path = parse_path("--runtime-lora-dir", folder).absolute()
    if not path.is_dir():
        raise NybbleError(f"--runtime-lora-dir cannot be {path}, which is no folder.", "Make it first.")
    return path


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
        None,
        "A file of keys, one a line. It is reread, so keys rotate with no restart.",
        convert=partial(parse_path, "--api-key-file"),
        metavar="FILE",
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
    runtime_lora_dir: Path | None = setting(
        None,
        "Let clients load and unload LoRA adapters, from this folder alone.",
        convert=_parse_lora_dir,
        metavar="FOLDER",
    )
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
        "info", "The least severe lines to log.", convert=parse_log_level, metavar="debug|info|warning|error|critical"
    )
    uvicorn_log_level: LogLevel | None = setting(
        None, "The same for uvicorn's own lines and the request log.", convert=parse_log_level, metavar="LEVEL"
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
