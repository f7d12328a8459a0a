"""The log format that every nybble process shares."""

import logging


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for package in ("nybble", "nybble_server", "nybble_quantize", "nybble_model", "uvicorn"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.WARNING if package == "uvicorn" else logging.INFO)
        logger.propagate = False
