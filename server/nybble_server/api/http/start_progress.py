"""The engine's progress while it starts, as the log and the 503 tell it.

The engine sends its status when that changes, and the heartbeat runs here. So nothing that holds the engine up can
silence it, and an engine that hangs still uses no CPU time, by which `ProcessWatch` knows it.
"""

import logging

from nybble_model.progress import Status
from nybble_model.progress.displays import LineDisplay
from nybble_server.api.errors import ApiError
from nybble_server.config import LogFormat

log = logging.getLogger(__name__)

_MAX_RETRY_AFTER_S = 30  # the estimate may be wrong, and OpenAI's clients ignore one of over a minute


class StartProgress(LineDisplay):
    """The latest status of the start, which is logged while `running`."""

    def __init__(self, log_format: LogFormat) -> None:
        super().__init__("Starting the engine", log.info)
        self._has_fields = log_format == "json"  # in text they would only repeat the line

    def still_loading(self) -> ApiError:
        """The answer to a request that has come too early."""
        message = f"The model is still loading. {self.status.describe()}. Try again when /readyz answers 200."
        left_s = self.status.main_stage.left_s() or 1
        return ApiError(503, message, code="loading", retry_after_s=min(left_s, _MAX_RETRY_AFTER_S))

    def _write_status(self, status: Status) -> None:
        main = status.main_stage
        fields = {
            "stage": main.name,
            "done": main.done,
            "total": main.total,
            "unit": main.unit,
            "left_s": main.left_s(),
        }
        log.info("%s", status.describe(), extra={"fields": fields if self._has_fields else {}})
