"""Serves the app under `--root-path`, whether or not the proxy in front removes that prefix."""

from collections.abc import Collection

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Removes the prefix from a request's path, so that the key check and the routes see one and the same path.

    `own_paths` are left as they are: under the root path /v1, /v1/models has come without the prefix.
    """

    def __init__(self, app: ASGIApp, root_path: str, own_paths: Collection[str]) -> None:
        self._app = app
        self._root_path = root_path
        self._own_paths = own_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        path = scope["path"]
        if path not in self._own_paths:
            if path == self._root_path:  # the chat page's links are relative, and need the slash
                app = RedirectResponse(f"{self._root_path}/")
            elif path.startswith(f"{self._root_path}/"):
                scope = {**scope, "path": path.removeprefix(self._root_path)}
        await app(scope, receive, send)
