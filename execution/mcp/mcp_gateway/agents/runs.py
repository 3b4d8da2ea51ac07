"""Who is calling: each run token that has been verified, with what it holds open."""

import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request

from daemon_runtime.audit.recorder import Recorder
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.dispatch.hook import HookGate
from daemon_runtime.gate.gate import Gate
from daemon_runtime.identity.claim import Claim, operator_name
from daemon_runtime.identity.tokens import RunClaims, RunToken
from daemon_runtime.identity.verification import identify
from daemon_runtime.mcp.results import DENIED
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.sync.keep_alive import WorkerKeepAlive
from mcp_gateway.agents.backlog import FREE_BYTES
from mcp_gateway.agents.limits import (
    MOST_AGENT_BYTES,
    MOST_AGENT_REQUESTS,
    MOST_AGENT_RUNS,
    MOST_REQUEST_BYTES,
    Refusal,
)
from mcp_gateway.agents.pump import log
from mcp_gateway.api.routing import bearer
from mcp_tool_grant_proxy.framing import MOST_BYTES

T = TypeVar("T")

# `off` from a dispatcher that does not confine the agent.
_SANDBOX = "grantgate-sandbox"
_VERIFIERS = 4
# Only saves verifying its token again: a run's sessions do not depend on it.
_KEPT_SECONDS = 30.0
_CLOCK_SLACK_SECONDS = 60
_TOO_LARGE = f"the request is larger than {MOST_BYTES >> 20} MiB, the most that grantgate relays; send less at once"


class VerifiedRun:
    def __init__(self, token: RunToken, open_gate: Callable[[], Gate]) -> None:
        # Not the whole token: its bearer can write the signature in more than one way.
        self.key, self.claims, self._open_gate = token.message, token.claims, open_gate
        # The token's own time is by another host's clock.
        self.began_at = max(min(time.time(), token.claims.iat or 0) - _CLOCK_SLACK_SECONDS, 0)
        self.requests = 0
        self.unconfined = False
        self.used_at = time.monotonic()
        self._gate: Gate | None = None
        self._opening = threading.Lock()
        # Its own threads, so that it can keep no other run waiting for one.
        self._threads = CapacityLimiter(MOST_AGENT_REQUESTS)

    def open_gate(self) -> Gate:
        gate = self._open_gate()
        gate.unconfined = self.unconfined
        return gate

    async def at_gate(self, action: Callable[[Gate], T]) -> T:
        """Runs `action` on a thread, as anything that touches a gate may block."""
        return await to_thread.run_sync(self._act, action, limiter=self._threads)

    def _act(self, action: Callable[[Gate], T]) -> T:
        with self._opening:
            if self._gate is None:
                self._gate = self.open_gate()
                self.hooks = HookGate(self._gate)
        self._gate.unconfined = self.unconfined
        return action(self._gate)

    def close(self) -> None:
        if self._gate:
            self._gate.close()


class Runs:
    def __init__(self, location: StoreLocation) -> None:
        self._location, self._operator = location, operator_name(location.environ)
        self._runs: dict[str, VerifiedRun] = {}
        self._verifiers = CapacityLimiter(_VERIFIERS)
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self.stopping = False

    def open(self) -> None:
        """The recorder also keeps a remote store's copy fresh, with no agent about too."""
        self._recorder = Recorder(self._location, WorkerKeepAlive(self._location))

    def check_running(self) -> None:
        if self.stopping:
            raise Refusal(503, "the gateway is stopping; try again when it is back")

    @asynccontextmanager
    async def serving(self, request: Request) -> AsyncIterator[VerifiedRun]:
        """Raises Refusal unless the request bears a good token of the agent in its path."""
        token, subject = bearer(request), request.path_params["agent_id"]
        if not token:
            raise Refusal(401, "this route needs a run token; send it as `Authorization: Bearer TOKEN`")
        run = self._runs.get(token) or await self._admit(token, subject)
        _check(run.claims, subject)
        self.check_running()
        if self._requests[subject] >= MOST_AGENT_REQUESTS:
            raise Refusal(429, f"{subject} has {MOST_AGENT_REQUESTS} requests open; wait for answers")
        run.unconfined |= request.headers.get(_SANDBOX) == "off"
        run.requests += 1
        self._requests[subject] += 1
        request.state.body_bytes = 0
        try:
            yield run
        finally:
            run.requests, run.used_at = run.requests - 1, time.monotonic()
            self._requests[subject] -= 1
            self._bytes[subject] -= request.state.body_bytes

    async def read_body(self, request: Request, run: VerifiedRun) -> bytes:
        """It counts against the agent until the request ends."""
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            raise Refusal(413, _TOO_LARGE)
        pieces, subject, size = [], run.claims.sub, 0
        async for piece in request.stream():
            request.state.body_bytes = size = size + len(piece)
            self._bytes[subject] += len(piece)
            if size > MOST_BYTES:
                raise Refusal(413, _TOO_LARGE)
            if self._bytes[subject] > MOST_AGENT_BYTES:
                raise Refusal(429, f"{subject} has {MOST_AGENT_BYTES >> 20} MiB of requests open; wait for answers")
            if size > FREE_BYTES and self._bytes.total() > MOST_REQUEST_BYTES:
                raise Refusal(503, f"the gateway has {MOST_REQUEST_BYTES >> 20} MiB of requests open; try again soon")
            pieces.append(piece)
        return b"".join(pieces)

    async def _admit(self, token: str, subject: str) -> VerifiedRun:
        """Until the signature holds, this opens no gate, starts nothing and keeps nothing."""
        parsed = RunToken.parse(token)
        if parsed is None:
            raise Refusal(401, "this is not a run token; send the one that `grantgate dispatch` gave the agent")
        _check(parsed.claims, subject)
        claim = Claim(subject=subject, operator=self._operator, token=token, token_only=True)
        identity = await to_thread.run_sync(self._identify, claim, limiter=self._verifiers)
        if identity.refusal:
            # One text for all, or anyone could learn which agents exist.
            raise Refusal(401, f"the run token is not signed with an active key of {subject}; see `grantgate key list`")
        own = [it for it, run in self._runs.items() if run.claims.sub == subject]
        if len(own) >= MOST_AGENT_RUNS and not await self._forget(own, time.monotonic()):
            raise Refusal(429, f"{subject} has {MOST_AGENT_RUNS} runs with requests open; wait for answers")
        if token not in self._runs:
            open_gate = partial(
                Gate, environ=self._location.environ, claim=claim, location=self._location, recorder=self._recorder
            )
            self._runs[token] = VerifiedRun(parsed, open_gate)
        return self._runs[token]

    def _identify(self, claim: Claim) -> Identity:
        try:
            with closing(EntityTable(self._location)) as table:
                return identify(claim, self._location.home, table)
        except (GrantgateError, OSError) as error:
            log.error("%s", error)
            raise Refusal(503, "the gateway cannot read its keys; an operator should see its log") from None

    async def expire(self) -> None:
        await self._forget(list(self._runs), time.monotonic() - _KEPT_SECONDS)

    async def _forget(self, tokens: list[str], unused_since: float) -> bool:
        """Whether any of them was idle."""
        idle = [it for it in tokens if not self._runs[it].requests and self._runs[it].used_at <= unused_since]
        for run in [self._runs.pop(token) for token in idle]:
            await to_thread.run_sync(run.close)
        return bool(idle)

    async def close(self) -> None:
        await self._forget(list(self._runs), time.monotonic())
        await to_thread.run_sync(self._recorder.close)


def _check(claims: RunClaims, subject: str) -> None:
    if claims.sub != subject:
        raise Refusal(403, "the run token is another agent's; use the path that names the token's own agent")
    if time.time() >= claims.exp:
        raise Refusal(401, "the run token has expired; dispatch the agent again")


def refusal_of(decider: Decider, server: str | None = None) -> Decision | None:
    """Why the caller may not start on anything, or on this server."""
    subject = decider.policy.identity.subject
    if decider.blocked:
        return decider.blocked
    # Elsewhere such an agent is permissive. Here a key alone would open every server.
    if not decider.live:
        return decider.deny(
            "not_granted", f"the store has no grant for `{subject}`; write one with `grantgate grant apply`"
        )
    if server is None or decider.reaches(server):
        return None
    reason = f"nothing on {server} is granted to {subject}; an operator can add `tool:{server}:<tool>` to its grant"
    return decider.deny("not_granted", reason)


def as_http(denial: Decision, decider: Decider) -> Refusal:
    """An outage may pass, so it gets a status after which a run goes on."""
    status = 503 if decider.policy.unavailable else 401 if decider.policy.identity.refusal else 403
    return Refusal(status, denial.reason, DENIED)
