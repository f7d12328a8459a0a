"""The `nybble` command."""

import os
import signal
import sys
from typing import Annotated

import typer

from nybble.cli import bench, chat, compare, doctor, evaluate, export, inspect, push, quantize, sensitivity, serve
from nybble_model import __version__
from nybble_model.errors import NybbleError
from nybble_model.host import limit_spinning
from nybble_model.settings import check_not_blank
from nybble_server.logs import configure_logging

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=serve.ServeCommand)(serve.serve)
app.command()(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command()(push.push)
app.command()(sensitivity.sensitivity)
app.command()(compare.compare)
app.command()(chat.chat)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(bench.bench)
app.command()(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"nybble {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Quantize language models to a few bits a weight, and serve them over the OpenAI API."""
    check_not_blank("NYBBLE_CACHE_DIR", os.environ.get("NYBBLE_CACHE_DIR"))


def main() -> None:
    """Run the command. A NybbleError ends it with one line and no traceback."""
    limit_spinning()  # before torch is imported
    configure_logging()
    # Kubernetes sets this for any Service named nybble. It is that Service's address, not a setting.
    if "://" in os.environ.get("NYBBLE_PORT", ""):
        del os.environ["NYBBLE_PORT"]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes partial output
    try:
        app(prog_name="nybble")
    except NybbleError as error:
        sys.exit(f"Error: {error}")
