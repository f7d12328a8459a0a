"""Keeps web pages away from a server that has no key.

A browser lets any page POST to any address, the user's own machine included, and says in `Origin` which page it was.
A page can also point its own DNS name at 127.0.0.1 (DNS rebinding) and so share our origin; `Host` then has that name.
Programs send no `Origin`, and reach a loopback address by number or as localhost.
"""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from nybble_server.api.errors import ApiError

# How a container reaches the machine that runs it. No public DNS server answers for these.
_LOCAL_NAMES = ("host.docker.internal", "host.containers.internal")


class OriginPolicy:
    """Decides whether a request without a key may have come from a web page that is not allowed."""

    def __init__(self, listen_host: str, allowed_origins: Collection[str], probe_paths: Collection[str]) -> None:
        self._allowed_origins = allowed_origins
        self._probe_paths = probe_paths  # they tell a page nothing, and load balancers ask them by any name
        self._checks_host = _is_loopback(listen_host)  # a server on a network has names that we cannot know
        self._known_names = {*_LOCAL_NAMES, listen_host.lower(), *(urlsplit(each).hostname for each in allowed_origins)}

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        """The 403 for a request from a foreign page or under a foreign name, or None if it may pass."""
        if "*" in self._allowed_origins or path in self._probe_paths:
            return None
        host = headers.get("host", "")
        if self._checks_host and host and not self._is_our_host(host):
            return _forbidden(f"requests for the host {host!r}", "foreign_host")
        origin = headers.get("origin")
        if origin is None or origin in self._allowed_origins or _is_same_origin(origin, headers):
            return None
        return _forbidden(f"requests from the web page {origin!r}", "foreign_origin")

    def _is_our_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        name = name.removesuffix(".")
        if "." not in name:  # localhost, this machine or a proxy's upstream: nobody can register such a name
            return True
        return name in self._known_names or name.endswith(".localhost") or _is_address(name)


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Whether the page is one of ours. Over HTTPS the browser says so itself, even if a proxy has rewritten `Host`."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    host = headers.get("host", "").lower()
    return origin in (f"http://{host}", f"https://{host}")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    return any(ipaddress.ip_address(address).is_loopback for address in addresses)


def _forbidden(what: str, code: str) -> ApiError:
    remedy = "Start it with that site's origin in --allowed-origins, or with --api-key."
    return ApiError(403, f"This server has no API key, so it refuses {what}. {remedy}", code=code)
