"""The log formats that every nybble process shares. A record's `extra={"fields": {...}}` are its structured part."""

import json
import logging
from datetime import UTC, datetime

from nybble_server.config import LogFormat

_PACKAGES = ("nybble", "nybble_server", "nybble_quantize", "nybble_model")
_LIBRARIES = ("uvicorn", "asyncio")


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


def configure_logging(log_format: LogFormat = "text") -> None:
    """Send nybble's logs to standard error. A later call replaces an earlier one."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    for package in (*_PACKAGES, *_LIBRARIES):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.WARNING if package in _LIBRARIES else logging.INFO)
        logger.propagate = False
