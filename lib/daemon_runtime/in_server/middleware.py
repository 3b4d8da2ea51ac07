"""Takes each request of an SDK server through the gate.

A call that came from our proxy is checked again, but it is the proxy that asks, spends and records.
"""

import atexit
import logging
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.gate.gate import POLL_SECONDS, Gate, Outcome, Ticket
from daemon_runtime.identity.claim import Claim
from daemon_runtime.in_server.listing import OwnTools, as_message
from daemon_runtime.in_server.proxy_stream import ProxyStream, watch_for_proxy
from daemon_runtime.mcp.requests import CALLS, LISTS, read_call, refusal
from daemon_runtime.mcp.results import DENIED, Continuations, denial_result, filtered, outcome_of
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.decision import Decision

Context = ServerRequestContext[Any, Any]
Ask = Callable[[], Awaitable[bool]]

log = logging.getLogger(__name__)
# Holds how to ask while a call runs. It is emptied when the call ends, also for tasks that the call left behind.
_asking: ContextVar[list[Ask]] = ContextVar("grantgate_asking")


def protect(app: MCPServer[Any] | Server[Any], name: str | None = None, *, subject: str | None = None) -> None:
    """Puts the gate before every request that `app` gets, on any transport.

    `name` is the <server> of `tool:<server>:<tool>`: by default the app's own, and behind our proxy the proxy's.
    `subject` is the caller: by default AGENT_SUB.
    """
    server = app._lowlevel_server if isinstance(app, MCPServer) else app
    if any(isinstance(middleware, _Middleware) for middleware in server.middleware):
        raise InputError("this server is protected already; call `protect` once")
    server.middleware.append(_Middleware(name or server.name, subject))
    watch_for_proxy(server)


async def ask_consent() -> bool:
    """Whether a person agrees to the call that is running. False for a denial, a timeout, or nobody to ask."""
    if not (asking := _asking.get(None)):
        log.warning("no consent can be asked for here; call `protect(app)`, and ask while a tool is running")
        return False
    return await asking[0]()


class _Middleware:
    def __init__(self, name: str, subject: str | None) -> None:
        self._name, self._subject = name, subject
        self._own_tools = OwnTools()
        self._continuations = Continuations()

    @cached_property
    def _gate(self) -> Gate:
        """Made at the first request, so that importing a server touches no home."""
        try:
            gate = Gate(self._subject)
        except GrantgateError as error:
            raise MCPError(INTERNAL_ERROR, f"grantgate: {error}") from error
        atexit.register(gate.close)
        return gate

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        proxy = ctx.request if isinstance(ctx.request, ProxyStream) else None
        if proxy:
            ctx = replace(ctx, request=None)
        server = (proxy and proxy.server_name) or self._name
        if ctx.method in CALLS:
            call, fault = read_call(server, ctx.method, ctx.params)
            if ctx.request_id is None:
                fault = "the call has no `id`; send it as a request"
            if fault:
                self._gate.refuse(call, "malformed", fault)
                raise MCPError(INVALID_PARAMS, f"grantgate: {fault}")
            return await (self._recheck(proxy, call, ctx, call_next) if proxy else self._run(call, ctx, call_next))
        notifies = ctx.request_id is None and ctx.method.startswith("notifications/")
        if notifies or (proxy and self._is_for_many):
            return await call_next(ctx)
        if reason := refusal(self._gate.decider(), server, ctx.method, ctx.params):
            raise MCPError(DENIED, f"grantgate: {reason}")
        result = await call_next(ctx)
        if ctx.method in LISTS:
            page = filtered(ctx.method, as_message(result), self._gate.decider(), server, ToolInfo.from_definition)
            return page or result
        return result

    @cached_property
    def _is_for_many(self) -> bool:
        """The gateway knows each caller by its token and names none to the server, which then has no grant to check."""
        return not (self._subject or Claim.from_environment(os.environ).subject)

    async def _describe(self, call: Call, ctx: Context, call_next: CallNext) -> None:
        if self._gate.decider().route(call.kind, call.server, call.name).needs_tool:
            call.tool = await self._own_tools.tool(call.name, ctx, call_next)

    async def _recheck(self, proxy: ProxyStream, call: Call, ctx: Context, call_next: CallNext) -> HandlerResult:
        if not self._is_for_many:
            await self._describe(call, ctx, call_next)
            if not (decision := self._gate.decider().decide(call)).allowed:
                return _denial(call, decision, None)
        assert ctx.request_id is not None
        return await _call(ctx, call_next, partial(proxy.ask, ctx.request_id, call))

    async def _run(self, call: Call, ctx: Context, call_next: CallNext) -> HandlerResult:
        gate = self._gate
        try:
            await self._describe(call, ctx, call_next)
        except BaseException:
            gate.refuse(call, "no_schema", "the server did not list its tools, so this call cannot be checked")
            raise
        ticket = gate.begin(call, continues=self._continuations.take(call, dict(ctx.params or {})))
        await self._wait(ticket)
        if not ticket.allowed:
            return _denial(call, ticket.decision, ticket.call_id)
        outcome: Outcome = "error"
        try:
            result = as_message(await _call(ctx, call_next, partial(self._confirm, ticket)))
            outcome = outcome_of(result.get("resultType"), result.get("isError"), "task" in result)
            if result.get("resultType") == "input_required":
                self._continuations.expect(ticket, result.get("requestState"))
            return result
        except anyio.get_cancelled_exc_class():
            outcome = "cancelled"
            raise
        finally:
            gate.finish(ticket, outcome)

    async def _confirm(self, ticket: Ticket) -> bool:
        if ticket.question is None:
            self._gate.confirm(ticket)
        await self._wait(ticket)
        return ticket.confirmed

    async def _wait(self, ticket: Ticket) -> None:
        """Other requests flow meanwhile, and a cancellation withdraws the prompt."""
        try:
            while not self._gate.poll(ticket):
                await anyio.sleep(POLL_SECONDS)
        finally:
            self._gate.withdraw(ticket)


async def _call(ctx: Context, call_next: CallNext, ask: Ask) -> HandlerResult:
    asking = [ask]
    token = _asking.set(asking)
    try:
        return await call_next(ctx)
    finally:
        asking.clear()
        _asking.reset(token)


def _denial(call: Call, decision: Decision, call_id: str | None) -> HandlerResult:
    if call.kind != "tool":
        raise MCPError(DENIED, f"grantgate: {decision.reason}")
    return denial_result(decision.code, decision.reason, call_id)
