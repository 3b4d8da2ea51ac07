"""HTTP to Neotoma: the token, the four forms of its errors, and the one retry policy."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, stop_before_delay
from tenacity.wait import wait_random_exponential

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError, StoreError, StoreUnavailable
from daemon_runtime.base.redaction import shorten
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.neotoma.rate_limit import RateLimiter, number
from daemon_runtime.store.neotoma.replies import Stored, Written
from daemon_runtime.store.token import is_loopback, remember_token

# A 500 can be permanent, so both the attempts and their time are bounded.
ATTEMPTS = 4
PATIENCE_SECONDS = 10.0
# For the requests that a call waits for.
CALL_PATIENCE_SECONDS = 3.0
_CONNECT_SECONDS = 3.0
_WRITE_SECONDS = 30.0
# The stream pings every 25 s.
_SILENCE_SECONDS = 60.0
_LONGEST_QUOTE = 300
_JSON = {"Content-Type": "application/json"}

_Reply = TypeVar("_Reply")


class NeotomaError(StoreError):
    """Neotoma, or something in front of it, answered with an error."""

    status = 0
    code = ""
    """Empty unless the answer was Neotoma's own JSON."""
    refused: Mapping[int, str] = {}
    """Why entities of a batch were refused, by their place in it."""
    retry_after: float | None = None


class TransientNeotomaError(NeotomaError, StoreUnavailable):
    """An answer that a later attempt may not get."""


def new_key() -> str:
    return f"grantgate-{os.urandom(16).hex()}"


@cache
def _tls_context() -> ssl.SSLContext:
    """Loading the authorities takes longer than a request."""
    return httpx.create_ssl_context()


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return (getattr(error, "retry_after", None) or 0.0) + wait_random_exponential(multiplier=0.1, max=2)(state)


def _retry_after(response: httpx.Response) -> float | None:
    text = response.headers.get("retry-after")
    try:
        return max(parsedate_to_datetime(text or "").timestamp() - time.time(), 0.0)
    except ValueError:
        return number(text)


def _decode(content: bytes) -> Any:
    """None for what is not JSON."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(content)
    with suppress(ValueError, RecursionError):
        # JavaScript stores half a surrogate pair. One such label must not make a whole page unreadable.
        return msgspec.json.decode(json.dumps(json.loads(content), ensure_ascii=False).encode(errors="replace"))
    return None


class Client:
    def __init__(self, location: StoreLocation, patience: float = PATIENCE_SECONDS) -> None:
        self.url = location.url
        self._rate_limiter = RateLimiter(location)
        self.seconds_per_entity = 0.0
        """In the last `store`."""
        self._patience = patience
        self._token = location.environ.get(environment.NEOTOMA_TOKEN, "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError(f"{environment.NEOTOMA_TOKEN} holds a line break or a foreign letter; copy it again")
        is_secure = location.scheme == "https"
        allowed = environment.is_on(location.environ, environment.ALLOW_HTTP)
        if not (is_secure or allowed or is_loopback(urlsplit(self.url).hostname or "")):
            raise InputError(
                f"the token would go to {self.url} in plain text;"
                f" use https, or set {environment.ALLOW_HTTP}=1 on a private network"
            )
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self._token}", "User-Agent": "grantgate"},
                # Plain HTTP goes through no proxy, which would see the token, and needs no certificates loaded.
                trust_env=is_secure,
                verify=_tls_context() if is_secure else False,
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise InputError(f"cannot use {self.url} ({error}); correct {environment.NEOTOMA_URL}") from None
        remember_token(location, self._token)

    def _retrying(self, attempt: Callable[[], _Reply], attempts: int) -> _Reply:
        return Retrying(
            retry=retry_if_exception_type(StoreUnavailable),
            wait=_wait,
            stop=stop_after_attempt(attempts) | stop_before_delay(self._patience),
            reraise=True,
        )(attempt)

    def post(self, path: str, body: object, reply: type[_Reply], attempts: int = ATTEMPTS) -> _Reply:
        return self._retrying(lambda: self._read(self._send(path, body, self._patience), reply), attempts)

    def find(self, path: str, reply: type[_Reply]) -> _Reply | None:
        """None only where Neotoma itself says that there is no such thing."""
        try:
            return self.post(path, None, reply)
        except NeotomaError as error:
            if error.status == 404 and error.code:
                return None
            raise

    def store(self, entities: list[dict[str, Any]], *, throttle: bool, attempts: int = ATTEMPTS) -> list[Written]:
        """Returns only when the reply lists every entity."""

        def attempt() -> list[Written]:
            # Under a key that it has seen, Neotoma reports success for a batch that it refused or half wrote.
            body = {"idempotency_key": new_key(), "observation_source": "workflow_state", "entities": entities}
            started = time.monotonic()
            response = self._send("/store", body, _WRITE_SECONDS)
            self.seconds_per_entity = (time.monotonic() - started) / len(entities)
            self._rate_limiter.count_write(response.headers, _retry_after(response))
            stored = self._read(response, Stored)
            if stored.replayed or len(stored.entities) != len(entities):
                listed = f"{len(stored.entities)} of {len(entities)}"
                raise StoreUnavailable(f"{self.url} confirmed {listed} entities; try again")
            return stored.entities

        if throttle:
            time.sleep(self._rate_limiter.delay())
        return self._retrying(attempt, attempts)

    def lines(self, path: str, parameters: Mapping[str, str]) -> Iterator[str]:
        """Of an event stream, with an empty one first to say that it is open."""
        timeout = httpx.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS)
        with self._reaching(), self._http.stream("GET", path, params=parameters, timeout=timeout) as response:
            if not (response.is_success and "event-stream" in response.headers.get("content-type", "")):
                response.read()
                raise self._failure(response)
            yield ""
            yield from response.iter_lines()

    def _send(self, path: str, body: object, seconds: float) -> httpx.Response:
        timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        with self._reaching():
            return self._http.request(method, path, content=content, headers=_JSON, timeout=timeout)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = self._quote(str(error) or type(error).__name__)
            raise StoreUnavailable(
                f"cannot reach {self.url} ({cause}); check that Neotoma runs there, and the network"
            ) from None

    def _read(self, response: httpx.Response, reply: type[_Reply]) -> _Reply:
        if response.is_success and isinstance(body := _decode(response.content), dict) and body.get("success", True):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(body, reply)
        raise self._failure(response)

    def _failure(self, response: httpx.Response) -> NeotomaError:
        status, body = response.status_code, _decode(response.content)
        body = body if isinstance(body, dict) and not response.is_success else {}
        detail = body["error"] if isinstance(body.get("error"), dict) else body
        code = str(detail.get("code") or detail.get("error_code") or detail.get("status") or "")
        said = self._quote(f"{code}: {detail.get('message') or detail.get('validation_errors') or ''}".strip(": "))
        retry_after = _retry_after(response)
        if status in (401, 403):
            remedy = f"check {environment.NEOTOMA_TOKEN}"
        elif status == 429:
            remedy = f"its rate limit is used up, so try again in {60 if retry_after is None else retry_after:.0f} s"
        elif status >= 500 or code:
            remedy = "see Neotoma's log"
        else:
            said, remedy = "not as Neotoma would", f"check that {environment.NEOTOMA_URL} is its API's address"
        is_transient = status >= 500 or status in (408, 429) or response.is_success
        text = f"{self.url} answered {status}{f' ({said})' if said else ''}; {remedy}"
        failure = TransientNeotomaError(text) if is_transient else NeotomaError(text)
        failure.status, failure.code, failure.retry_after = status, code, retry_after
        issues = detail.get("issues") or detail.get("denied")
        failure.refused = {
            index: self._quote(f"{code}: {issue.get('message') or issue.get('hint')}")
            for issue in (issues if isinstance(issues, list) else [])
            if isinstance(issue, dict)
            and type(index := issue.get("observation_index", issue.get("entity_index"))) is int
        }
        return failure

    def _quote(self, text: str) -> str:
        """A server's words, which may repeat the request's headers."""
        return shorten(" ".join(text.replace(self._token, "***").split()), _LONGEST_QUOTE)

    def close(self) -> None:
        self._http.close()
