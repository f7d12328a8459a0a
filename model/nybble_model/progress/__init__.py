"""Shows what a long job is doing, on a terminal, in a log or in a notebook.

A job's entry point opens `reporting`, and any code below it names its stages:

    with reporting("Exporting", quiet=not progress):
        for layer in tracked("Writing the weights", layers):
            ...

The display has a heartbeat of its own, so a job is never silent, even in code that names no stage. Outside
`reporting`, stages show nothing. A server gives their names to anyone who asks, so these hold no path or user's text.
"""

from nybble_model.progress.stages import Stage, reporting, reporting_to, say, stage, tracked
from nybble_model.progress.status import StageStatus, Status, format_duration

__all__ = ["Stage", "StageStatus", "Status", "format_duration", "reporting", "reporting_to", "say", "stage", "tracked"]
