"""Renders the chat page's answers: markdown-it-py makes the HTML, and nh3 sanitizes it.

While an answer grows, the page sends only the part whose HTML may still change, so the work stays linear.
"""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import nh3
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from nybble_server.api.errors import ApiError, hung_up

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

PATH = "/markdown"
MAX_BYTES = 32 << 10  # markdown.js has the same figure

_BODY_TIMEOUT_S = 60
_NUM_OPEN_BLOCKS = 2  # the last one is growing, and may yet join the one before: "2" can become a list's "2. item"
_BLOCK_TAGS = {"blockquote", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "li", "ol", "p", "pre", "ul"}
_TABLE_TAGS = {"table", "tbody", "td", "th", "thead", "tr"}
_INLINE_TAGS = {"a", "br", "code", "em", "s", "strong"}
_SANITIZER = nh3.Cleaner(
    tags=_BLOCK_TAGS | _TABLE_TAGS | _INLINE_TAGS,
    attributes={"*": set(), "a": {"href"}, "ol": {"start"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)


class Rendering(TypedDict):
    """A text as HTML, in two parts."""

    settled: str  # no text that is appended can change it
    num_settled_lines: int  # of the text
    rest: str


def render(text: str) -> Rendering:
    """Render Markdown to safe HTML. Any HTML in it stays text, and an image becomes a link."""
    parser = _parser()
    tokens = parser.parse(text)
    blocks = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    split, num_settled_lines = blocks[-_NUM_OPEN_BLOCKS] if len(blocks) > _NUM_OPEN_BLOCKS else (0, 0)
    settled = _SANITIZER.clean(parser.renderer.render(tokens[:split], parser.options, {}))
    rest = _SANITIZER.clean(parser.renderer.render(tokens[split:], parser.options, {}))
    return Rendering(settled=settled, num_settled_lines=num_settled_lines, rest=rest)


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # only a server whose page is opened needs it

    # Without link references, each block can be rendered alone, and a short text cannot expand to a long one.
    parser = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 20})
    return parser.disable(["image", "reference"])


class MarkdownEndpoint:
    """Renders one text at a time in a thread of its own, so that no request to the model waits behind it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._turn = asyncio.Lock()

    async def send(self, request: Request) -> Response:
        """Answer a body of Markdown with its `Rendering`."""
        text = await _read_text(request)
        async with self._turn:
            if await request.is_disconnected():
                raise hung_up()
            rendering = await asyncio.get_running_loop().run_in_executor(self._thread, render, text)
        return JSONResponse(rendering)


async def _read_text(request: Request) -> str:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for data in request.stream():
                body += data
                if len(body) > MAX_BYTES:
                    raise ApiError(413, f"The text is larger than {MAX_BYTES >> 10} KiB. Send it in parts.")
    except TimeoutError:
        raise ApiError(408, f"The text did not arrive within {_BODY_TIMEOUT_S} seconds.") from None
    except ClientDisconnect:
        raise hung_up() from None
    return body.decode(errors="replace")
