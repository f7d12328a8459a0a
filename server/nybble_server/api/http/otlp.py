"""Where traces go: --otlp-traces-endpoint, by the protocol that OpenTelemetry's environment variables name.

It imports no part of OpenTelemetry, so the command line can be checked before anything slow.
"""

import contextlib
import importlib.util
import os
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from nybble_model.errors import NybbleError

_EXPORTERS = {  # by protocol
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
}
_HTTP_PATH = "/v1/traces"


@dataclass(frozen=True, slots=True, kw_only=True)
class Collector:
    """The receiver of a server's spans."""

    uses_grpc: bool
    url: str  # it starts with https:// for TLS, and otherwise with http://


def find_collector(endpoint: str) -> Collector:
    """Read an endpoint. Raises NybbleError if it cannot work, or if the packages that send to it are missing."""
    protocol = _variable("PROTOCOL") or "grpc"
    if protocol not in _EXPORTERS:
        cause = f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL or OTEL_EXPORTER_OTLP_PROTOCOL cannot be {protocol!r}."
        raise NybbleError(cause, "Use grpc or http/protobuf.")
    if not _is_installed(_EXPORTERS[protocol]) or not _is_installed("opentelemetry.sdk"):
        cause = "--otlp-traces-endpoint needs OpenTelemetry, which is not installed."
        raise NybbleError(cause, "Install the extra nybble[otel]: run pip install '.[otel]' in nybble's repository.")
    if protocol == "grpc":
        return Collector(uses_grpc=True, url=_grpc_url(endpoint))
    url = _split(endpoint, ("http", "https"))
    if not url.path.strip("/"):
        url = url._replace(path=_HTTP_PATH)
    return Collector(uses_grpc=False, url=url.geturl())


def _grpc_url(endpoint: str) -> str:
    """As in vLLM, the connection is plain unless the endpoint or the environment asks for TLS."""
    url = _split(endpoint, ("grpc", "http", "https"))
    if url.path.strip("/"):
        raise NybbleError(
            f"--otlp-traces-endpoint has the path {url.path!r}, but traces go by gRPC, which takes none.",
            "Leave out the path, or set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf.",
        )
    if url.scheme != "grpc":
        return f"{url.scheme}://{url.netloc}"
    scheme = "https" if _variable("INSECURE") == "false" else "http"
    return f"{scheme}://{url.netloc}"


def _split(endpoint: str, schemes: tuple[str, ...]) -> SplitResult:
    """The parts of an endpoint. One without a scheme gets the first of `schemes`. No error quotes a password."""
    endpoint = endpoint.strip()
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"{schemes[0]}://{endpoint}")
        is_valid = url.scheme in schemes and bool(url.hostname) and url.port != 0 and " " not in endpoint
    except ValueError:
        is_valid = False
    if not is_valid:
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise NybbleError("--otlp-traces-endpoint is not a collector's address.", f"Write HOST:PORT after {starts}.")
    if url.username is not None:
        cause = "--otlp-traces-endpoint holds a user name. Errors would write it to the log."
        raise NybbleError(cause, "Put credentials in OTEL_EXPORTER_OTLP_TRACES_HEADERS.")
    return url


def _variable(name: str) -> str:
    """An exporter's setting in lower case: the one for traces, or else the one for all signals."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    for_all = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()
    return (for_traces or for_all).lower()


def _is_installed(module: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):  # of a parent package
        return importlib.util.find_spec(module) is not None
    return False
