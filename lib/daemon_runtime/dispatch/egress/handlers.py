"""What is done with one connection from inside, for each kind of port."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn
from urllib.parse import unquote

import h11
from msgspec.structs import replace

from daemon_runtime.dispatch.egress.dialer import FOR_GATEWAY, Dialer
from daemon_runtime.dispatch.egress.model import REFUSED, BaseUrl, ModelApi
from daemon_runtime.dispatch.egress.model_requests import MOST_BODY_BYTES, request_refusal
from daemon_runtime.dispatch.egress.sign_ins import SignInError
from daemon_runtime.dispatch.egress.streams import EgressError, Headers, HttpPeer, exchange, passed_on, tunnel
from daemon_runtime.policy.confinement import FOR_MODEL
from daemon_runtime.policy.hosts import SCHEME_PORTS, Destination, parse_destination

_HEAD_SECONDS = 30
_CREDENTIALS = (b"authorization", b"x-api-key")
# `%` is what a second decoding could turn into one of the others.
_CLIMBS = re.compile(r"/\.\.(/|;|$)|[\\%#]")
_ABSOLUTE = re.compile(r"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)


class Handlers:
    def __init__(
        self, dialer: Dialer, purpose_of: Callable[[Destination], str | None], may_search: Callable[[], bool]
    ) -> None:
        self._dialer, self._purpose_of, self._may_search = dialer, purpose_of, may_search

    def proxy(self, connection: socket.socket) -> None:
        with _answering(connection) as (client, stack):
            request = _request(client)
            target = request.target.decode()
            if request.method == b"CONNECT":
                to = self._destination(target, None)
                outside, early = self._dialer.stream(stack, to, self._purpose_of(to))
                client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
                tunnel(connection, outside, early, client.http.trailing_data[0])
            elif url := _ABSOLUTE.match(target):
                scheme, path = url[1].lower(), "/" + url[3].removeprefix("/")
                to = self._destination(url[2], SCHEME_PORTS[scheme])
                headers = passed_on(request, b"host")
                self._forward(client, stack, to, self._purpose_of(to), scheme, request.method, path, headers)
            else:
                raise EgressError(400, "this is a proxy; send CONNECT, or a request for a whole http:// URL")

    def model(self, api: ModelApi, connection: socket.socket) -> None:
        with _answering(connection) as (client, stack):
            request = _request(client)
            path = request.target.decode().partition("?")[0]
            upstream = next((it for paths, it in api.routes.items() if re.fullmatch(paths, path)), None)
            if upstream is None or request.method not in (b"GET", b"POST"):
                # An ordinary request to that host, which `hosts` must grant.
                self._reverse(client, stack, request, replace(next(iter(api.routes.values())), headers={}), None)
                return
            body = self._checked_body(client, request, upstream.to)
            # Under another type or charset, the provider could read the same bytes differently.
            headers = {**upstream.headers, "content-type": "application/json"}
            if api.authorize:
                scheme = "https" if upstream.is_tls else "http"
                url = f"{scheme}://{_authority(upstream.to, scheme)}{upstream.prefix}{request.target.decode()}"
                try:
                    headers |= api.authorize(request.method.decode(), url, body)
                except SignInError as error:
                    self._refuse(upstream.to, str(error))
            self._reverse(client, stack, request, replace(upstream, headers=headers), FOR_MODEL, body)

    def _refuse(self, to: Destination, reason: str) -> NoReturn:
        self._dialer.denial(str(to), {"for": FOR_MODEL, REFUSED: reason})
        raise EgressError(403, reason)

    def _checked_body(self, client: HttpPeer, request: h11.Request, to: Destination) -> bytes:
        pieces, size = [], 0
        for data in client.body():
            pieces.append(data.data)
            if (size := size + len(data.data)) > MOST_BODY_BYTES:
                break
        body = b"".join(pieces)
        if size > MOST_BODY_BYTES:
            refusal: str | None = f"this request to the model is over {MOST_BODY_BYTES >> 20} MB; send less"
        elif any(name == b"content-encoding" for name, _ in request.headers):
            refusal = "the gate cannot read a compressed request to the model; send it without `Content-Encoding`"
        else:
            refusal = request_refusal(body, may_search=self._may_search())
        if refusal:
            self._refuse(to, refusal)
        return body

    def gateway(self, upstream: BaseUrl, connection: socket.socket) -> None:
        with _answering(connection) as (client, stack):
            request = _request(client)
            if _CLIMBS.search(unquote(request.target.decode().partition("?")[0])):
                raise EgressError(400, "the path leaves this service; send it without `..`")
            self._reverse(client, stack, request, upstream, FOR_GATEWAY)

    def _reverse(
        self, client: HttpPeer, stack: ExitStack, request: h11.Request, upstream: BaseUrl, purpose: str | None,
        body: bytes | None = None,
    ) -> None:  # fmt: skip
        target = request.target.decode()
        if not target.startswith("/"):
            raise EgressError(400, "this is not the proxy's port; send a request for a path")
        added = {name.lower().encode(): value.encode() for name, value in upstream.headers.items()}
        # Only where we have no credentials for the model may the client send its own, as from an `apiKeyHelper`.
        keeps_own = purpose == FOR_MODEL and added.keys().isdisjoint(_CREDENTIALS)
        headers = [*passed_on(request, b"host", *(() if keeps_own else _CREDENTIALS), *added), *added.items()]
        path = upstream.prefix if target == "/" and upstream.prefix else upstream.prefix + target
        scheme = "https" if upstream.is_tls else "http"
        self._forward(client, stack, upstream.to, purpose, scheme, request.method, path, headers, body)

    def port(self, to: Destination, connection: socket.socket) -> None:
        with suppress(EgressError), ExitStack() as stack:
            outside, early = self._dialer.stream(stack, to, self._purpose_of(to))
            tunnel(connection, outside, early)

    def _destination(self, authority: str, usual_port: int | None) -> Destination:
        try:
            return parse_destination(authority, usual_port)
        except ValueError as error:
            # For the record, where policy finds the same fault. A password stays out of it.
            self._dialer.denial(re.sub(".*@", "@", authority)[:300], {})
            raise EgressError(403, f"the gate cannot tell where this leads; {error}") from None

    def _forward(
        self, client: HttpPeer, stack: ExitStack, to: Destination, purpose: str | None, scheme: str, method: bytes,
        path: str, headers: Headers, body: bytes | None = None,
    ) -> None:  # fmt: skip
        # Not the client's own Host header, which could pick another site at the same address.
        authority = _authority(to, scheme)
        headers = [(b"Host", authority.encode()), *headers]
        if scheme == "https":
            outside = self._dialer.tls_stream(stack, to, purpose)
        else:
            outside, proxy = self._dialer.first_hop(stack, to, purpose, is_plain_http=True)
            if proxy:
                path, headers = f"http://{authority}{path}", [*headers, *proxy.headers]
        exchange(client, h11.Request(method=method, target=path, headers=headers), outside, body)


def _authority(to: Destination, scheme: str) -> str:
    return str(to).removesuffix(f":{SCHEME_PORTS[scheme]}")


def _request(client: HttpPeer) -> h11.Request:
    try:
        request = client.head(_HEAD_SECONDS)
    except h11.RemoteProtocolError as error:
        raise EgressError(error.error_status_hint, "the request is malformed or too long; send HTTP/1.1") from None
    assert isinstance(request, h11.Request)
    return request


@contextmanager
def _answering(connection: socket.socket) -> Iterator[tuple[HttpPeer, ExitStack]]:
    client = HttpPeer(connection, h11.SERVER)
    try:
        with ExitStack() as stack:
            yield client, stack
    except EgressError as error:
        client.send_error(error)
    except (OSError, h11.ProtocolError) as error:
        # h11 quotes the line at fault, which may hold a key.
        cause = error if isinstance(error, OSError) else "malformed HTTP"
        client.send_error(EgressError(502, f"the exchange broke off ({cause}); try again"))
    client.linger()
