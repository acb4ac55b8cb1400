"""Where the server listens, and the token that it asks for there."""

import os
import re
import socket
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote

TOKEN_VARIABLE = "TEAMRUNNER_MCP_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1000}")
_MAKE_ONE = 'make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_LOOPBACK = IPv4Address("127.0.0.1")


def take_token() -> str | None:
    """Take the token out of the environment, where a team file could name it as a key."""
    token = os.environ.pop(TOKEN_VARIABLE, None)
    return token and token.strip()


@dataclass(frozen=True, slots=True)
class Address:
    host: IPv4Address | IPv6Address
    port: int
    token: str | None = field(repr=False)

    @classmethod
    def checked(cls, host: str, port: int, token: str | None) -> "Address":
        """Raise `TeamConfigError` unless it is safe to listen there."""
        try:
            address = _LOOPBACK if host == "localhost" else ip_address(host.strip("[]"))
        except ValueError:
            raise TeamConfigError(
                f"--host must be an IP address of this machine, with no port, not {quote(host)}"
            ) from None
        if token is None and address != _LOOPBACK:
            raise TeamConfigError(
                f"on any address but {_LOOPBACK}, set {TOKEN_VARIABLE} to a token that callers "
                f"must send; {_MAKE_ONE}"
            )
        # An empty one is a slip in a script, and must not pass for a wish to have none.
        if token is not None and not _TOKEN.fullmatch(token):
            raise TeamConfigError(
                f"{TOKEN_VARIABLE} must be 16 to 1,000 ASCII characters with no space; {_MAKE_ONE}"
            )
        return cls(address, port, token)

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if self.host.version == 6 else socket.AF_INET
        try:
            return socket.create_server((str(self.host), self.port), family=family)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise TeamConfigError(
                f"cannot listen on {self.host}, port {self.port} ({reason}); "
                "choose another --host or --port"
            ) from None

    def url_of(self, listener: socket.socket) -> str:
        host = f"[{self.host}]" if self.host.version == 6 else self.host
        return f"http://{host}:{listener.getsockname()[1]}/mcp"
