"""The engine's progress while it starts, as the log and the 503 tell it.

The engine sends its status when that changes, and the heartbeat runs here. So nothing that holds the engine up can
silence it, and an engine that hangs still uses no CPU time, by which `ProcessWatch` knows it.
"""

from nybble_model.progress.displays import LineDisplay
from nybble_server.api.errors import ApiError

_MAX_RETRY_AFTER_S = 30  # the estimate may be wrong, and OpenAI's clients ignore one of over a minute


class StartProgress(LineDisplay):
    """The latest status of the start, which is logged while `running`."""

    def __init__(self) -> None:
        super().__init__("Starting the engine")

    def still_loading(self) -> ApiError:
        """The answer to a request that has come too early."""
        message = f"The model is still loading. {self.status.describe()}. Try again when /readyz answers 200."
        left_s = self.status.main_stage.left_s() or 1
        return ApiError(503, message, code="loading", retry_after_s=min(left_s, _MAX_RETRY_AFTER_S))
