"""The log formats that every nybble process shares. A record's `extra={"fields": {...}}` are its structured part."""

import json
import logging
from datetime import UTC, datetime

from nybble_server.config import HttpConfig, LogFormat, LogLevel

_PACKAGES = ("nybble", "nybble_server", "nybble_quantize", "nybble_model")
_LIBRARIES = ("uvicorn", "asyncio", "opentelemetry")
_REQUEST_LOGGER = "nybble_server.api.http.middleware"  # its lines at INFO are the request log


class _TextFormatter(logging.Formatter):
    """The time, the level and the message, and then each field as name=value."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {record.message}{fields}"


class _JsonFormatter(logging.Formatter):
    """One JSON object a line."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def configure_logging(log_format: LogFormat = "text", level: LogLevel = "info") -> None:
    """Send nybble's logs to standard error. A later call replaces an earlier one."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    lowest = logging.getLevelNamesMapping()[level.upper()]
    for package in (*_PACKAGES, *_LIBRARIES):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(max(lowest, logging.WARNING) if package in _LIBRARIES else lowest)
        logger.propagate = False


def configure_http_logging(config: HttpConfig) -> None:
    """`configure_logging` for the HTTP process, which also has uvicorn's lines and the request log."""
    configure_logging(config.log_format, config.log_level)
    if config.uvicorn_log_level is not None:
        logging.getLogger("uvicorn").setLevel(config.uvicorn_log_level.upper())
    logs_requests = config.enable_log_requests and config.uvicorn_log_level in (None, "debug", "info")
    logging.getLogger(_REQUEST_LOGGER).setLevel(logging.NOTSET if logs_requests else logging.WARNING)
