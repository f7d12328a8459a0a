"""Listening sockets that work on IPv4, IPv6 or both."""

import socket

EVERY_ADDRESS = "::"


def create_listener(host: str, port: int, *, backlog: int | None = None) -> socket.socket:
    """Listen on an address or a name. `::` means every address of both stacks, or of IPv4 where IPv6 is absent."""
    if host != EVERY_ADDRESS:
        families = {family for family, *_ in socket.getaddrinfo(host, port)}
        family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
        return socket.create_server((host, port), family=family, backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server((host, port), family=socket.AF_INET6, backlog=backlog, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", port), backlog=backlog)
