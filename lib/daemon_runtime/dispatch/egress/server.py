"""Accepts the sandbox's connections, and says what the programs inside must know to make them."""

import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from daemon_runtime.dispatch.egress.company_proxy import CompanyProxies
from daemon_runtime.dispatch.egress.model import KEY_VARIABLES, OPENAI_KEYS, BaseUrl, ModelAccess
from daemon_runtime.dispatch.egress.sockets import OpenSockets
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.confinement import FOR_FETCH
from daemon_runtime.policy.hosts import Destination, parse_destination, url_destination

if TYPE_CHECKING:
    from daemon_runtime.dispatch.egress.handlers import Handlers

# Above the ports that Linux hands out by itself. The APIs' ports follow it.
PROXY_PORT = 61080
# For each port, so that a command cannot crowd out the model. More wait their turn.
MOST_CONNECTIONS = 128
_FIRST_UNPRIVILEGED_PORT = 1024
_FETCH_SECONDS = 30
_RETRY_SECONDS = 0.1
# A shorter value may be part of an unrelated setting by chance.
_SHORTEST_SECRET = 12


class Egress:
    """Starts nothing until `serve`. Raises InputError for a company's proxy that it cannot use.

    `decide` decides a connection by the live policy, records it, and gives the reason for a denial. It is called from
    other threads, one call at a time, and never after `close`. `environ` is the dispatcher's own.
    """

    def __init__(
        self, decide: Callable[[Call], str | None], access: ModelAccess | None, environ: Mapping[str, str], *,
        local_ports: Iterable[int] = (), resolve: Callable[[str], Sequence[str]] | None = None,
        fetch_seconds: float = _FETCH_SECONDS, may_search: Callable[[], bool] = lambda: False,
    ) -> None:  # fmt: skip
        self._decide, self._environ, self._resolve = decide, environ, resolve
        self._proxies, self._sockets = CompanyProxies(environ), OpenSockets()
        self._fetches: dict[tuple[str, int], float] = {}
        self._fetch_seconds, self._may_search = fetch_seconds, may_search
        self._deciding, self._fetching = threading.Lock(), threading.Lock()
        self._gateways: dict[int, BaseUrl] = {}
        self._apis = dict(enumerate(access.apis if access else (), PROXY_PORT + 1))
        # Programs skip a proxy for loopback, so these ports of the host appear inside as themselves.
        self._local = {it: parse_destination("127.0.0.1", it) for it in local_ports if it >= _FIRST_UNPRIVILEGED_PORT}

    @property
    def ports(self) -> tuple[int, ...]:
        """Where the sandbox must listen, on its own 127.0.0.1."""
        return tuple(dict.fromkeys([PROXY_PORT, *self._apis, *self._gateways, *self._local]))

    def add_upstream(self, base_url: str, headers: Mapping[str, str]) -> int:
        """A new port whose requests go below a gateway's URL with these headers. They are not decided here."""
        port = PROXY_PORT + 1 + len(self._apis) + len(self._gateways)
        self._gateways[port] = BaseUrl.at(base_url, headers)
        return port

    def variables(self, inside: Mapping[str, str]) -> dict[str, str]:
        """`inside` without the keys and the company's proxy, even as copies, and with ours in their place."""
        names = {name for name in (*inside, *self._environ) if name in KEY_VARIABLES or name.lower().endswith("_proxy")}
        # A key that no API of ours uses is there only because the grant's `env` names it.
        names -= set(OPENAI_KEYS).difference(*(api.inside for api in self._apis.values()))
        values = {name: self._environ.get(name, "").strip() for name in names}
        secrets = [
            it for name, it in values.items() if len(it) >= _SHORTEST_SECRET and (name in KEY_VARIABLES or "@" in it)
        ]
        kept = {name: it for name, it in inside.items() if name not in names and not any(s in it for s in secrets)}
        ours = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{PROXY_PORT}")
        ours["NO_PROXY"] = "localhost,127.0.0.1,::1"
        kept |= ours | {name.lower(): value for name, value in ours.items()} | {"NODE_USE_ENV_PROXY": "1"}
        for port, api in self._apis.items():
            kept |= {api.url_variable: f"http://127.0.0.1:{port}", **api.inside}
        return kept

    def allow_fetch(self, url: object) -> None:
        """For a short while, connections to the URL's host are decided as that fetch."""
        with suppress(ValueError):
            to, now = url_destination(url), time.monotonic()
            # The client turns http into https, and follows a redirect that adds or drops `www.`.
            bare = to.host.removeprefix("www.")
            opened = [(host, port) for host in (bare, f"www.{bare}") for port in (to.port, 443 if to.port == 80 else 0)]
            with self._fetching:
                self._fetches = {key: until for key, until in self._fetches.items() if until > now}
                self._fetches |= dict.fromkeys(opened, now + self._fetch_seconds)

    def serve(self, port: int, listener: socket.socket) -> None:
        """Takes over a listening socket, of any family, that stands for one of `ports`."""
        threading.Thread(target=self._accept, args=(port, listener), name="grantgate-egress", daemon=True).start()

    def close(self) -> None:
        """Ends every connection, and waits for a decision that is being recorded."""
        with self._deciding:
            self._sockets.close()

    def _decide_while_open(self, call: Call) -> str | None:
        with self._deciding:
            return "the run has ended" if self._sockets.is_closed else self._decide(call)

    def _purpose_of(self, to: Destination) -> str | None:
        return FOR_FETCH if self._fetches.get((to.host, to.port), 0) > time.monotonic() else None

    @cached_property
    def _handlers(self) -> "Handlers":
        # h11 and ssl load at the first connection, not before the agent can start.
        from daemon_runtime.dispatch.egress.dialer import Dialer, system_resolver
        from daemon_runtime.dispatch.egress.handlers import Handlers

        resolve = self._resolve or system_resolver
        dialer = Dialer(self._decide_while_open, resolve, self._proxies, self._sockets, self._environ)
        return Handlers(dialer, self._purpose_of, self._may_search)

    def _accept(self, port: int, listener: socket.socket) -> None:
        room = threading.Semaphore(MOST_CONNECTIONS)
        with suppress(ConnectionAbortedError), self._sockets.holding(listener):
            listener.setblocking(True)
            while room.acquire() and not self._sockets.is_closed:
                try:
                    connection, _ = listener.accept()
                    threading.Thread(target=self._handle, args=(port, connection, room), daemon=True).start()
                except (OSError, RuntimeError):
                    # Out of descriptors or threads for now, or closed.
                    room.release()
                    time.sleep(0 if self._sockets.is_closed else _RETRY_SECONDS)

    def _handle(self, port: int, connection: socket.socket, room: threading.Semaphore) -> None:
        try:
            with suppress(OSError), self._sockets.holding(connection):
                if connection.family != socket.AF_UNIX:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if port == PROXY_PORT:
                    self._handlers.proxy(connection)
                elif port in self._apis:
                    self._handlers.model(self._apis[port], connection)
                elif port in self._gateways:
                    self._handlers.gateway(self._gateways[port], connection)
                else:
                    self._handlers.port(self._local[port], connection)
        finally:
            room.release()
