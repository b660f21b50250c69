"""Decides which `Host` and `Origin` headers are answered, so that no website can use the model.

A browser sends a page's request to any address, loopback included, and names the page in `Origin`.
A website can also point its own name at this machine (DNS rebinding). The browser then takes the
server for part of that site, and only the name in `Host` gives it away.
"""

import ipaddress
import re
import socket
from collections.abc import Sequence

from tunewell.errors import Refused, quoted
from tunewell.serving.rejection import Rejected

EVERYTHING = "*"
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+.-]*)://)?(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d+))?/?",
    re.ASCII,
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# No website can have a name with these endings. Kubernetes and Docker use them.
_PRIVATE_ENDINGS = (".local", ".internal", ".svc")


class Access:
    """The host names and origins that one server answers."""

    def __init__(self, allow: Sequence[str], host: str, *, is_open: bool, has_key: bool) -> None:
        """Read the user's list, and refuse an entry that is neither a name nor an origin.

        Args:
            allow: Further host names, origins such as `https://app.example.com`, or `*` for all.
            host: The name or address that the server was told to listen on.
            is_open: Whether other machines can reach the server.
            has_key: Whether requests must carry an API key.
        """
        self._is_open = is_open
        self._has_key = has_key
        self._own_names = {host.lower(), socket.gethostname().lower()}
        self._allowed_names: set[str] = set()
        self.origins: list[str] = []  # whose pages get CORS headers
        for entry in allow:
            if entry == EVERYTHING:
                self.origins.append(entry)
                continue
            address = _ADDRESS.fullmatch(entry.lower())
            if address is None:
                raise Refused(
                    f"--allow {quoted(entry)} is neither a host name nor an origin. Give a name "
                    "such as models.example.com, or an origin such as http://localhost:3000."
                )
            if address["scheme"]:
                self.origins.append(_as_browsers_send_it(address))
            else:
                self._allowed_names.add(_name_of(address))

    def check(self, host: str | None, origin: str | None) -> None:
        """Raise `Rejected` unless a request with these two headers may be answered."""
        if EVERYTHING in self.origins:
            return
        # Browsers always send a Host. A load balancer's health check may not.
        server = _ADDRESS.fullmatch((host or "localhost").lower())
        if server is None or not self._answers_to(_name_of(server)):
            raise Rejected(
                403,
                f"The Host {quoted(host)} is not one of this server's names. "
                f"To use it, start the server with --allow {server['name'] if server else 'NAME'}.",
            )
        if origin is not None and origin not in self.origins and not self._is_own(origin, server):
            raise Rejected(
                403,
                f"Web pages of the Origin {quoted(origin)} may not use this server. "
                "To let them, start it with --allow and that origin.",
            )

    def _answers_to(self, name: str) -> bool:
        if _is_loopback(name) or name in self._own_names or name in self._allowed_names:
            return True
        if not self._is_open:
            return False
        # A website gains nothing by rebinding its name if it lacks the key. Otherwise only those
        # names pass that no website can have, such as a container's.
        is_private = "." not in name or name.endswith(_PRIVATE_ENDINGS)
        return self._has_key or is_private or _ip_address(name) is not None

    def _is_own(self, origin: str, server: re.Match[str]) -> bool:
        """Whether the origin is that of the page which this server itself serves."""
        page = _ADDRESS.fullmatch(origin.lower())
        if page is None or page["scheme"] not in _DEFAULT_PORTS:
            return False
        name = _name_of(page)
        if name in self._allowed_names and page["port"] is None:
            return True  # A proxy may have replaced the Host with the server's address.
        default_port = _DEFAULT_PORTS[page["scheme"]]
        if (page["port"] or default_port) != (server["port"] or default_port):
            return False
        return name == _name_of(server) or (_is_loopback(name) and _is_loopback(_name_of(server)))


def _name_of(address: re.Match[str]) -> str:
    return address["name"].strip("[]").removesuffix(".")


def _as_browsers_send_it(address: re.Match[str]) -> str:
    origin = f"{address['scheme']}://{address['name']}"
    if address["port"] in (None, _DEFAULT_PORTS.get(address["scheme"])):
        return origin
    return f"{origin}:{address['port']}"


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _ip_address(name)
    return address.is_loopback if address else name == "localhost"
