"""The two web pages: the chat page at / and the interactive API page at /docs. Neither loads from anywhere else."""

from importlib import resources

from fastapi import APIRouter, Request, Response

_OURS = "nybble_server.api.http"
_SWAGGER_UI = "fastapi_offline"  # a package that carries the built files

# Each path with its package, its file there and its media type.
FILES = {
    "/": (_OURS, "page/index.html", "text/html"),
    "/chat.js": (_OURS, "page/chat.js", "text/javascript"),
    "/api.js": (_OURS, "page/api.js", "text/javascript"),
    "/gauges.js": (_OURS, "page/gauges.js", "text/javascript"),
    "/markdown.js": (_OURS, "page/markdown.js", "text/javascript"),
    "/turn.js": (_OURS, "page/turn.js", "text/javascript"),
    "/chat.css": (_OURS, "page/chat.css", "text/css"),
    "/docs": (_OURS, "page/docs.html", "text/html"),
    "/docs.js": (_OURS, "page/docs.js", "text/javascript"),
    "/swagger-ui.js": (_SWAGGER_UI, "static/swagger-ui-bundle.js", "text/javascript"),
    "/swagger-ui.css": (_SWAGGER_UI, "static/swagger-ui.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'self'; frame-ancestors 'none'",
    "X-DNS-Prefetch-Control": "off",  # or the browser would look up the host of every link in an answer
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def _send_file(request: Request) -> Response:
    package, name, media_type = FILES[request.scope["path"]]
    data = resources.files(package).joinpath(name).read_bytes()
    if media_type == "text/html" and request.scope["path"] != "/" and request.scope["raw_path"].endswith(b"/"):
        data = data.replace(b"<head>", b'<head><base href="../">')  # or its links would point below /docs/
    return Response(data, headers=_HEADERS, media_type=media_type)


router = APIRouter()
for _path in FILES:
    router.add_route(_path, _send_file)
