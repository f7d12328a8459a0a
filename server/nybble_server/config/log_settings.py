"""The formats and levels of the log, which every process of a server shares."""

from typing import Literal

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]


def parse_log_level(level: str) -> str:
    """A level in either case, or under one of the other names that Python and uvicorn have."""
    name = str.lower(level)
    return {"warn": "warning", "trace": "debug"}.get(name, name)
