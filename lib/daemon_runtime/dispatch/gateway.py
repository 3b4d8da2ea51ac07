"""The agent's side of a gateway. This host holds the agent's key and nothing else: no server secret, no store."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from daemon_runtime.base import environment, exact_json
from daemon_runtime.base.errors import GrantgateError, InputError, StoreUnavailable
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.admission import LaunchPolicy, Refused, signed
from daemon_runtime.gate.gate import Outcome
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.tokens import RunToken
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.file_calls import path_arguments
from daemon_runtime.store.protocol import Record
from daemon_runtime.store.token import is_loopback

_REQUEST_SECONDS = 10.0

_Decoded = TypeVar("_Decoded")


class GatewayBackend:
    # The gateway's own setting ends a prompt. This only has to be longer.
    consent_seconds = 3600.0
    check_seconds = 0.5

    def __init__(
        self,
        url: str,
        wanted: Claim,
        lifetime: float,
        workspace: Workspace,
        environ: Mapping[str, str],
    ) -> None:
        self._url = _checked_url(url)
        self._agent_url = f"{self._url}/agents/{quote(wanted.subject or '', safe='')}"
        self.claim = _proved(wanted, lifetime, environ)
        self.servers_url = f"{self._agent_url}/mcp/servers"
        self._policy_path = f"/mcp/servers?workspace={quote(msgspec.json.encode(workspace), safe='')}"
        self._said_goodbye = False
        self.headers = {"Authorization": f"Bearer {self.claim.token}"}
        # The environment's proxies and authorities count, except for a gateway on this host.
        self._client = httpx.Client(headers=self.headers, trust_env=self._url.startswith("https"))
        try:
            self.policy = self.latest = self._request("GET", self._policy_path, LaunchPolicy)
        except GrantgateError:
            self._client.close()
            raise
        self.claim = msgspec.structs.replace(self.claim, grant_id=self.claim.grant_id or self.policy.grant_id)

    def open(self, *, unconfined: bool) -> None:
        if unconfined:
            self.headers["Grantgate-Sandbox"] = "off"

    def _request(self, method: str, path: str, reply: type[_Decoded], body: bytes | None = None) -> _Decoded:
        timeout = httpx.Timeout(_REQUEST_SECONDS, read=self.consent_seconds if body else _REQUEST_SECONDS)
        headers = {"Content-Type": "application/json"} if body else None
        try:
            response = self._client.request(
                method, self._agent_url + path, content=body, headers=headers, timeout=timeout
            )
        except httpx.HTTPError as error:
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise StoreUnavailable(f"cannot reach {self._url} ({cause}); check that `grantgate serve` runs") from None
        try:
            if response.is_success:
                return msgspec.json.decode(response.content, type=reply)
            reason = msgspec.json.decode(response.content, type=dict[str, Any])["error"]
        except (msgspec.DecodeError, KeyError):
            remedy = "check that `grantgate serve --mcp-config FILE` runs there"
            raise StoreUnavailable(f"{self._url} is no gateway (status {response.status_code}); {remedy}") from None
        raise Refused(reason) if response.status_code in (401, 403) else StoreUnavailable(f"{self._url}: {reason}")

    def answer(self, event: hook.HookEvent, has_left: Callable[[], bool] = lambda: False) -> Mapping[str, Any] | None:
        try:
            return self._request("POST", "/hook", dict[str, Any], exact_json.encode(_with_real_paths(event)))
        except GrantgateError as error:
            return hook.denial(str(error))

    def ended(self, use_id: str, outcome: Outcome, result: object) -> None:
        """Only a call that never ran is worth another request."""
        if outcome == "refused":
            self.answer(hook.ended(use_id, outcome))

    def stop_reason(self) -> str | None:
        try:
            self.latest = self._request("GET", self._policy_path, LaunchPolicy)
        except Refused as error:
            return str(error)
        except StoreUnavailable:
            pass  # No call runs meanwhile, and it may come back.
        return None

    def calls(self) -> list[Record]:
        self._said_goodbye = True
        # It also stops the servers that the gateway started for this run.
        return self._request("DELETE", "/run", dict[str, list[Record]])["calls"]

    def close(self) -> None:
        if not self._said_goodbye:
            with suppress(GrantgateError):
                self.calls()
        self._client.close()


def _with_real_paths(event: hook.HookEvent) -> hook.HookEvent:
    """The gateway checks paths against granted folders, but cannot see where this host's links lead."""
    if not isinstance(arguments := event.get("tool_input"), dict):
        return event
    # The client trims a path and drops `..` before the system follows links.
    named = ((key, path.strip()) for key, path in path_arguments(arguments).items() if "\0" not in path)
    paths = {key: os.path.join(str(event.get("cwd") or "/"), path) for key, path in named if path[:1] not in "~"}
    resolved = {key: resolve_path(os.path.normpath(path)) for key, path in paths.items()}
    return {**event, "tool_input": arguments | resolved}


def _checked_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise InputError("the gateway's address is not a plain URL; write it as https://gate.example.org")
    if url.scheme == "http" and not is_loopback(url.host):
        raise InputError(f"{url} would carry the run token in the clear; use https://, or a tunnel to this host")
    return str(url).rstrip("/")


def _proved(wanted: Claim, lifetime: float, environ: Mapping[str, str]) -> Claim:
    """With a fresh token where the home has the subject's key, or else with one that was signed elsewhere."""
    home = Home.from_environment(environ)
    text = signed(home, wanted, lifetime).token or environ.get(environment.RUN_TOKEN, "").strip()
    token = RunToken.parse(text)
    if token is None or token.claims.sub != wanted.subject or wanted.grant_id not in (None, token.claims.grant_id):
        raise Refused(
            f"a gateway needs proof, and {home.path} has no key file for `{wanted.subject}`;"
            f" copy the one from `grantgate key mint` here, or set {environment.RUN_TOKEN} to a token for this run"
        )
    claims = token.claims
    if wanted.only not in (None, claims.only):
        raise Refused("the gateway would not hold this --only; make the token with `grantgate key token --only FILE`")
    bound = {"grant_id": claims.grant_id, "run_id": claims.run_id, "only": claims.only}
    return msgspec.structs.replace(wanted, operator=claims.operator or wanted.operator, token=text, **bound)
