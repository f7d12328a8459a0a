"""Renders the chat page's answers: markdown-it-py makes the HTML, and nh3 sanitizes it.

While an answer grows, the page sends only the part whose HTML may still change, so the work stays linear.
"""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import nh3
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from typing_extensions import TypedDict

from nybble_server.api.errors import ApiError, hung_up
from nybble_server.api.http.forked_job import ForkedJob
from nybble_server.api.http.small_body import read_small_body

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

PATH = "/markdown"
MAX_BYTES = 32 << 10  # markdown.js has the same figure

_MAX_WAITING = 64  # past it, the page shows its text as it was written
_THREAD_CHARS = 2 << 10  # a thread holds the GIL, so it gets only texts that take milliseconds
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
    """Renders one text at a time, apart from the requests to the model, so that none of them waits behind it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._turn = asyncio.Lock()
        self._num_waiting = 0

    async def send(self, request: Request) -> Response:
        """Answer a body of Markdown with its `Rendering`."""
        text = await _read_text(request)
        if self._num_waiting >= _MAX_WAITING:
            raise ApiError(429, f"{_MAX_WAITING} texts are waiting to be rendered. Try again.", code="markdown_busy")
        self._num_waiting += 1
        try:
            async with self._turn:
                if await request.is_disconnected():
                    raise hung_up()
                return JSONResponse(await self._render(text))
        finally:
            self._num_waiting -= 1

    async def _render(self, text: str) -> Rendering:
        most_cells = text.count("|") * text.count("\n")  # a table fills up its short rows
        if max(len(text), most_cells) <= _THREAD_CHARS:
            return await asyncio.wrap_future(self._thread.submit(render, text))
        await asyncio.wrap_future(self._thread.submit(_parser))  # or every child would import it
        with contextlib.closing(ForkedJob(lambda: [render(text)], shared=[])) as child:
            rendering: Rendering = await child.receive()
        return rendering


async def _read_text(request: Request) -> str:
    body = await read_small_body(request, MAX_BYTES, name="text", remedy="Send it in parts.")
    return body.decode(errors="replace")
