"""Takes each request of an SDK server through the gate.

A call that came from our proxy is checked again, but it is the proxy that asks, spends and records.
"""

import atexit
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.gate.gate import POLL_SECONDS, Gate, Outcome, Ticket, own_workspace
from daemon_runtime.identity.claim import Claim
from daemon_runtime.in_server.listing import OwnTools, as_message
from daemon_runtime.in_server.proxy_stream import FromProxy, watch_for_proxy
from daemon_runtime.mcp import results, tasks
from daemon_runtime.mcp.requests import (
    CALLS,
    LISTS,
    Message,
    checked_params,
    member,
    read_call,
    refusal,
)
from daemon_runtime.mcp.results import DENIED, NOT_CACHEABLE, Continuations
from daemon_runtime.mcp.roots import Roots, is_about_roots
from daemon_runtime.mcp.stamps import terms_of
from daemon_runtime.mcp.tool_pages import RECHECK_SECONDS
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

    @cached_property
    def _tasks(self) -> tasks.Tasks:
        return tasks.Tasks(self._gate, self._name)

    @cached_property
    def _pin_watch(self) -> results.PinWatch:
        return results.PinWatch(self._gate)

    def _roots(self, ctx: Context) -> Roots:
        """Over HTTP the client's paths may be another machine's."""
        return Roots(own_workspace(os.environ) if ctx.request is None else None, sys.argv)

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        proxy = ctx.request if isinstance(ctx.request, FromProxy) else None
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
        if proxy and self._is_for_many:
            return await call_next(ctx)
        if not proxy:  # Which has done this, and alone knows where the agent works.
            self._withhold(ctx)
        if ctx.request_id is None and ctx.method.startswith("notifications/"):
            is_withheld = is_about_roots(ctx.method) and self._roots(ctx).are_withheld(self._gate.decider())
            return None if is_withheld else await call_next(ctx)
        if reason := refusal(self._gate.decider(), server, ctx.method, ctx.params):
            raise MCPError(DENIED, f"grantgate: {reason}")
        # The proxy sees the tasks that its calls start, and we do not note those.
        result = await (call_next(ctx) if proxy else self._with_own_tasks(ctx, call_next))
        if ctx.method in LISTS:
            self._pin_watch.listed(self._gate.decider(), server, as_message(result))
            return results.filtered(ctx.method, as_message(result), self._gate.decider(), server) or result
        return result

    async def _with_own_tasks(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if reason := self._tasks.refusal(ctx.method, ctx.params):
            raise MCPError(INVALID_PARAMS, f"grantgate: {reason}")
        result = await call_next(ctx)
        if ctx.method == tasks.LIST:
            return self._tasks.filtered(as_message(result))
        if not ctx.method.startswith("tasks/"):
            self._tasks.note(as_message(result), None)
        return result

    def _withhold(self, ctx: Context) -> None:
        """Takes out others' tasks, and roots beyond the agent's files. In place: the SDK reads the request again."""
        if type(ctx.params) is dict:
            self._roots(ctx).narrow_request(ctx.params, self._gate.decider())
        for meta in (member(ctx.params, "_meta"), ctx.meta):
            if type(meta) is dict:
                self._tasks.withhold_related(cast(Message, meta))
        send = ctx.session.send_request

        async def send_request(request: Any, *arguments: Any, **options: Any) -> Any:
            if not is_about_roots(request.method) or (decider := self._gate.decider()).mode != "enforced":
                return await send(request, *arguments, **options)
            if (roots := self._roots(ctx)).are_withheld(decider):
                raise MCPError(METHOD_NOT_FOUND, "grantgate: an enforced agent offers no roots")
            offered = await send(request, *arguments, **options)
            return offered.model_validate({"roots": roots.inside(as_message(offered).get("roots"), decider)})

        ctx.session.send_request = send_request  # type: ignore[method-assign]

    @cached_property
    def _is_for_many(self) -> bool:
        """The gateway knows each caller by its token and names none to the server, which then has no grant to check."""
        return not (self._subject or Claim.from_environment(os.environ).subject)

    async def _describe(self, call: Call, ctx: Context, call_next: CallNext) -> bool:
        """False if the decision needs the tool's definition, and the server gave none."""
        if not self._gate.decider().route(call.kind, call.server, call.name).needs_tool:
            return True
        call.tool = await self._own_tools.tool(call.name, ctx, call_next)
        return call.tool is not None

    async def _recheck(self, proxy: FromProxy, call: Call, ctx: Context, call_next: CallNext) -> HandlerResult:
        if not self._is_for_many:
            is_described, decider = await self._describe(call, ctx, call_next), self._gate.decider()
            if not is_described and results.needs_schema(decider, call):
                return self._denial(call, ctx, decider.deny("no_schema", results.NO_SCHEMA), None)
            if not (decision := decider.decide(call)).allowed:
                return self._denial(call, ctx, decision, None)
            if (decision.asks or decision.bill) and proxy.terms not in (None, terms_of(decision)):
                return await self._run(call, ctx, call_next)
        assert ctx.request_id is not None
        return await _call(ctx, call_next, partial(proxy.stream.ask, ctx.request_id, call))

    async def _run(self, call: Call, ctx: Context, call_next: CallNext) -> HandlerResult:
        gate, params = self._gate, cast(Message, ctx.params)
        ticket = await self._admit(call, ctx, call_next)
        if not ticket.allowed:
            return self._denial(call, ctx, ticket.decision, ticket.call_id)
        outcome: Outcome = "error"
        result: Message | None = None
        try:
            checked = replace(ctx, params=checked_params(params, ticket.call))
            result = as_message(await _call(checked, call_next, partial(self._confirm, ticket)))
            outcome = results.outcome_of(result.get("resultType"), result.get("isError"), "task" in result)
            if result.get("resultType") == "input_required":
                self._continuations.expect(ticket, params, result.get("requestState"))
            self._tasks.note(result, call)
            # A read from the client's cache would be neither decided nor recorded.
            return result | NOT_CACHEABLE if result.keys() & NOT_CACHEABLE else result
        except anyio.get_cancelled_exc_class():
            outcome = "cancelled"
            raise
        finally:
            gate.finish(ticket, outcome, result)

    async def _admit(self, call: Call, ctx: Context, call_next: CallNext) -> Ticket:
        """However this ends, the call is on record."""
        gate, ticket = self._gate, None
        try:
            self._withhold(ctx)
            if not await self._describe(call, ctx, call_next) and results.needs_schema(gate.decider(), call):
                return gate.refuse(call, "no_schema", results.NO_SCHEMA)
            ticket = gate.begin(call, continues=self._continuations.take(call, cast(Message, ctx.params)))
            recheck_due = 0.0
            while not gate.poll(ticket):
                await anyio.sleep(POLL_SECONDS)
                if time.monotonic() >= recheck_due and results.is_pinned(gate.decider(), call):
                    # An approval is decided on again, and a tool that is not listed fits no pin.
                    ticket.call.tool = await self._own_tools.tool(call.name, ctx, call_next) or ToolInfo()
                    recheck_due = time.monotonic() + RECHECK_SECONDS
            return ticket
        except anyio.get_cancelled_exc_class():
            if ticket is None:
                gate.refuse(call, "withdrawn", results.WITHDRAWN)
            else:
                gate.withdraw(ticket)
            raise
        except Exception as error:
            log.exception("a call could not be decided")
            results.record_crash(gate, call, ticket, has_run=False)
            raise MCPError(INTERNAL_ERROR, f"grantgate: {results.CRASHED}") from error

    def _denial(self, call: Call, ctx: Context, decision: Decision, call_id: str | None) -> HandlerResult:
        decision = self._pin_watch.explained(decision, call, partial(self._own_tools.definition, ctx.protocol_version))
        denial = results.denial(call, cast(Message, ctx.params), decision, call_id)
        if "error" in denial:
            raise MCPError(**denial["error"])
        return cast(Message, denial["result"])

    async def _confirm(self, ticket: Ticket) -> bool:
        """Other requests flow meanwhile, and a cancellation withdraws the prompt."""
        if ticket.question is None:
            self._gate.confirm(ticket)
        try:
            while not self._gate.poll(ticket):
                await anyio.sleep(POLL_SECONDS)
        finally:
            self._gate.withdraw(ticket)
        return ticket.confirmed


async def _call(ctx: Context, call_next: CallNext, ask: Ask) -> HandlerResult:
    asking = [ask]
    token = _asking.set(asking)
    try:
        return await call_next(ctx)
    finally:
        asking.clear()
        _asking.reset(token)
