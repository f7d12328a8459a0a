"""`nybble sensitivity`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nybble.cli.flags import JsonOption, ModelArgument, with_flags
from nybble.sensitivities import measure
from nybble_model.errors import NybbleError, check_path


@with_flags(*measure.SENSITIVITY_SETTINGS)
def sensitivity(
    model: ModelArgument,
    csv: Annotated[str | None, Option(metavar="FILE", help="Write a row for each matrix.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Write the heat map, as .svg, .png or .pdf.")] = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure how much quantizing each matrix would cost, without quantizing."""
    csv_path = None if csv is None else _output_file("--csv", csv)
    if csv_path is not None and settings["calibration"] is not None:
        _check_is_not_read(csv_path, Path(settings["calibration"]).expanduser())
    plot_path = None if plot is None else _output_file("--plot", plot)
    if plot_path is not None:
        from nybble.display.figures import picture_format  # imports matplotlib

        picture_format(plot_path)
        if plot_path == csv_path:
            raise NybbleError("--csv and --plot name the same file.", "Give each its own.")
    result = measure.sensitivity(model, **settings)
    print(json.dumps(result.to_dict()) if as_json else result)
    if csv_path is not None:
        result.to_csv(csv_path)
    if plot_path is not None:
        result.plot(plot_path)


def _output_file(flag: str, name: str) -> Path:
    """A file's path, checked before the slow part."""
    path = Path(check_path(flag, name)).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise NybbleError(f"{flag} cannot be {name!r}.", "Name a file in a folder that exists.")
    return path


def _check_is_not_read(csv: Path, calibration: Path) -> None:
    """Calibration text may be a CSV file too, which the result would replace."""
    if csv.exists() and calibration.exists() and csv.samefile(calibration):
        raise NybbleError("--csv names the file of --calibration.", "Choose another name for the result.")
