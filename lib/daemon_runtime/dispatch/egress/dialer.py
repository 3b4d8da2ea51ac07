"""Opens a connection to the outside: decided first, then resolved, then made to an address that was checked."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain, zip_longest

import h11

from daemon_runtime.dispatch.egress.company_proxy import CompanyProxies, CompanyProxy
from daemon_runtime.dispatch.egress.sockets import OpenSockets, hang_up
from daemon_runtime.dispatch.egress.streams import IDLE_SECONDS, EgressError, HttpPeer, tunnel
from daemon_runtime.policy.calls import NETWORK, Call
from daemon_runtime.policy.confinement import FOR_MODEL
from daemon_runtime.policy.hosts import Destination, parse_destination

Decide = Callable[[Call], str | None]
"""Decides a connection by the live policy and records it. Gives the reason for a denial."""
Resolve = Callable[[str], Sequence[str]]
"""A name's addresses, best first."""

# Our own gateway decides and records each request that it is sent, so the connection needs no decision.
FOR_GATEWAY = "gateway"

_CONNECT_SECONDS = 30
# While another address is left to try.
_ATTEMPT_SECONDS = 5
_MOST_ADDRESSES = 8
_INTERNAL_SUFFIXES = (".internal", ".local", ".localdomain", ".lan", ".corp", ".home.arpa")


def system_resolver(name: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


class Dialer:
    """Each socket lives as long as the `stack` that it was opened with. Failures are EgressErrors."""

    def __init__(
        self, decide: Decide, resolve: Resolve, proxies: CompanyProxies, sockets: OpenSockets,
        environ: Mapping[str, str],
    ) -> None:  # fmt: skip
        self._decide, self._resolve, self._proxies = decide, resolve, proxies
        self._sockets, self._environ = sockets, environ

    def denial(self, name: str, arguments: dict[str, str]) -> str | None:
        try:
            return self._decide(Call(NETWORK, name, arguments, kind="network"))
        except Exception:
            # The error's own text could name what the agent must not know.
            return "the connection could not be decided or recorded; ask the operator to run `grantgate doctor`"

    def stream(self, stack: ExitStack, to: Destination, purpose: str | None) -> tuple[socket.socket, bytes]:
        """A byte stream to the destination, and what has already come from it."""
        connection, proxy = self.first_hop(stack, to, purpose, is_plain_http=False)
        if proxy is None:
            return connection, b""
        peer = HttpPeer(connection, h11.CLIENT)
        peer.send(h11.Request(method="CONNECT", target=str(to), headers=[(b"Host", str(to).encode()), *proxy.headers]))
        peer.send(h11.EndOfMessage())
        response = peer.head(_CONNECT_SECONDS)
        assert isinstance(response, h11.Response)
        if not 200 <= response.status_code < 300:
            problem = f"the proxy {proxy.at} answered {response.status_code} for {to}"
            raise EgressError(502, f"{problem}; check its rules, and the credentials in HTTPS_PROXY")
        return connection, peer.http.trailing_data[0]

    def tls_stream(self, stack: ExitStack, to: Destination, purpose: str | None) -> socket.socket:
        connection, _ = self.stream(stack, to, purpose)
        if isinstance(connection, ssl.SSLSocket):
            connection = self._as_plain_socket(stack, connection)
        return self._secured(stack, connection, to, self._model_tls if purpose == FOR_MODEL else self._tls)

    def first_hop(
        self, stack: ExitStack, to: Destination, purpose: str | None, *, is_plain_http: bool
    ) -> tuple[socket.socket, CompanyProxy | None]:
        """A connection to the destination, or else to the company's proxy that is returned with it."""
        if purpose != FOR_GATEWAY and (reason := self.denial(str(to), {"for": purpose} if purpose else {})):
            raise EgressError(403, reason)
        # The operator has named those hosts, and an address has just been decided as itself.
        is_settled = purpose in (FOR_MODEL, FOR_GATEWAY) or to.address is not None
        proxy = self._proxies.towards(to, is_plain_http=is_plain_http)
        if proxy is None:
            addresses = self._addresses(to)
            return self._connect(stack, to, addresses if is_settled else self._permitted(to, addresses)), None
        if not is_settled:
            self._check_for_proxy(to)
        connection = self._connect(stack, proxy.at, self._addresses(proxy.at))
        return self._secured(stack, connection, proxy.at, self._tls) if proxy.is_tls else connection, proxy

    def _addresses(self, to: Destination) -> list[Destination]:
        if to.address is not None:
            return [to]
        found = []
        with suppress(OSError, UnicodeError):
            for text in dict.fromkeys(self._resolve(to.host)):
                with suppress(ValueError):
                    found.append(parse_destination(f"[{text}]" if ":" in text else text, to.port))
        return found

    def _permitted(self, to: Destination, addresses: list[Destination]) -> list[Destination]:
        """The public ones. Failing those, the first private one that is granted: each question is a record."""
        if public := [it for it in addresses if not it.is_private]:
            return public
        reasons = []
        for address in sorted(addresses, key=lambda it: ":" in it.host)[:_MOST_ADDRESSES]:
            if not (reason := self.denial(str(address), {"name": to.host})):
                return [address]
            reasons.append(reason)
        if reasons:
            raise EgressError(403, reasons[0])
        return []

    def _check_for_proxy(self, to: Destination) -> None:
        """The company's proxy resolves the name again, and may take any of its addresses."""
        addresses = self._addresses(to)
        if not addresses and ("." not in to.host or to.host.endswith(_INTERNAL_SUFFIXES)):
            raise EgressError(502, f"{to.host} is an internal name that does not resolve here; use its address")
        for address in addresses:
            if address.is_private and (reason := self.denial(str(address), {"name": to.host})):
                raise EgressError(403, reason)

    def _connect(self, stack: ExitStack, to: Destination, addresses: list[Destination]) -> socket.socket:
        problem = "its name does not resolve"
        attempts = list(_alternating(addresses))[:_MOST_ADDRESSES]
        for address in attempts:
            try:
                family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
                connection = stack.enter_context(self._sockets.holding(socket.socket(family)))
                connection.settimeout(_CONNECT_SECONDS if address is attempts[-1] else _ATTEMPT_SECONDS)
                connection.connect((address.host, address.port))
            except OSError as error:
                problem = error.strerror or str(error)
            else:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(IDLE_SECONDS)
                return connection
        raise EgressError(502, f"{to} cannot be reached ({problem}); check the name and the port")

    def _secured(
        self, stack: ExitStack, connection: socket.socket, to: Destination, context: ssl.SSLContext
    ) -> ssl.SSLSocket:
        secured = context.wrap_socket(connection, server_hostname=to.host, do_handshake_on_connect=False)
        stack.enter_context(self._sockets.holding(secured))
        secured.settimeout(_CONNECT_SECONDS)
        try:
            secured.do_handshake()
        except ssl.SSLCertVerificationError as error:
            problem = f"the certificate of {to} is not trusted ({error.verify_message})"
            raise EgressError(502, f"{problem}; name its authority in NODE_EXTRA_CA_CERTS") from None
        secured.settimeout(IDLE_SECONDS)
        return secured

    def _as_plain_socket(self, stack: ExitStack, outer: ssl.SSLSocket) -> socket.socket:
        """`ssl` cannot wrap a socket twice."""

        def relay() -> None:
            with suppress(OSError, ValueError), far:
                tunnel(far, outer)

        near, far = socket.socketpair()
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(hang_up, outer)
        return stack.enter_context(self._sockets.holding(near))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._new_context()

    @cached_property
    def _model_tls(self) -> ssl.SSLContext:
        context, get = self._new_context(), self._environ.get
        if certificate := get("CLAUDE_CODE_CLIENT_CERT"):
            key, passphrase = get("CLAUDE_CODE_CLIENT_KEY") or None, get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "")
            context.load_cert_chain(certificate, key, passphrase)
        return context

    def _new_context(self) -> ssl.SSLContext:
        get = self._environ.get
        context = ssl.create_default_context(cafile=get("SSL_CERT_FILE") or None, capath=get("SSL_CERT_DIR") or None)
        if extra := get("NODE_EXTRA_CA_CERTS"):
            # Node too goes on without a file that it cannot load.
            with suppress(OSError):
                context.load_verify_locations(extra)
        return context


def _alternating(addresses: list[Destination]) -> Iterator[Destination]:
    """By family, so that a host without a route for one soon tries the other."""
    families: dict[bool, list[Destination]] = {}
    for address in addresses:
        families.setdefault(":" in address.host, []).append(address)
    return filter(None, chain.from_iterable(zip_longest(*families.values())))
