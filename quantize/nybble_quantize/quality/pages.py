"""Renders the pages in templates/. Names of models and files are the user's text, and never become markup."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2


def render_page(name: str, facts: Mapping[str, Any]) -> str:
    """A template filled with facts. HTML is escaped throughout, and Markdown by the filter `markdown`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"markdown": _as_markdown, "log": lambda value: math.log(max(value, 1e-12))}
    return templates.get_template(name).render(facts)


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
