"""Turns a matplotlib figure into a file or a notebook's image. Names in it stay text."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from nybble.display.tables import html_text
from nybble_model.errors import NybbleError
from nybble_model.storage.file_errors import writing

STYLE: dict[Any, Any] = {  # draw within `matplotlib.rc_context(STYLE)`
    "svg.fonttype": "none",  # text stays text in the file
    "svg.hashsalt": "nybble",  # the same figures give the same file
    "text.parse_math": False,  # a dollar sign in a name does not start a formula
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def picture_format(path: Path) -> str:
    """The format that a file's suffix asks for."""
    file_format = path.suffix.removeprefix(".").lower()
    if file_format not in ("svg", "png", "pdf"):
        raise NybbleError(f"The suffix of {path} names no format for a plot.", "Use .svg, .png or .pdf.")
    return file_format


def render(figure: Figure, file_format: str) -> bytes:
    """The figure as a file's contents."""
    picture = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        if file_format == "svg":  # its viewer draws the text, in fonts that matplotlib may lack
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(picture, format=file_format, metadata={"Date": None} if file_format == "svg" else None)
    return picture.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure in the format of the path's suffix."""
    picture = render(figure, picture_format(path))
    with writing(path):
        path.write_bytes(picture)


def html_image(figure: Figure, description: str) -> str:
    """The figure as an element for `_repr_html_`."""
    data = base64.b64encode(render(figure, "svg")).decode()
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{html_text(description)}">'
