"""Lists, streams, shows and answers prompts, and lists and ends what earlier answers still allow."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, suppress
from typing import Any, Literal

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from daemon_runtime.admin.operators import Operator
from daemon_runtime.admin.prompts import answering, display
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.prompt import AlreadyAnswered, NoSuchPrompt, Prompt
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, bearer, reply, route
from mcp_gateway.feed import Feed

# In a path, for a caller that has no subject.
_NO_AGENT = "-"


class _AnswerBody(RequestModel, frozen=True):
    decision: str


class _FormatQuery(RequestModel, frozen=True):
    format: Literal["json", "text"] = "json"


def _visible(operator: Operator, prompts: Iterable[Prompt]) -> list[Prompt]:
    return [prompt for prompt in prompts if answering.may_see(operator, prompt)]


def _listing(call: ApiCall, operator: Operator, prompts: list[Prompt], previews: dict[str, str]) -> dict[str, Any]:
    """`previews` are those of the listing before, and become this one's."""
    for ended in previews.keys() - {prompt.consent_id for prompt in prompts}:
        del previews[ended]
    for prompt in (it for it in prompts if it.consent_id not in previews):
        with suppress(GrantgateError):
            arguments = display.arguments_of(call.services.broker, prompt)
            previews[prompt.consent_id] = display.preview(prompt, arguments or {})
    fields = [display.prompt_fields(it, operator) | {"preview": previews.get(it.consent_id, "")} for it in prompts]
    return {"now": format_time(time.time()), "prompts": fields}


def pending(call: ApiCall) -> Response:
    return reply(_listing(call, call.operator, _visible(call.operator, call.services.broker.pending()), {}))


async def _events(call: ApiCall) -> AsyncIterator[bytes]:
    feed: Feed = call.request.app.state.feed
    sent = None
    previews: dict[str, str] = {}
    async with aclosing(feed.follow()) as states:
        async for prompts, error in states:
            # A stream outlives its request's check, and must not outlive the token.
            operator = await asyncio.to_thread(call.services.operators.authenticate, bearer(call.request))
            if operator is None:
                return
            visible = _visible(operator, prompts)
            if (visible, error) == sent:
                yield b":\n\n"
                continue
            sent = visible, error
            listing = await asyncio.to_thread(_listing, call, operator, visible, previews)
            yield b"event: prompts\ndata: %b\n\n" % exact_json.encode(listing | {"error": error})


def stream(call: ApiCall) -> Response:
    return StreamingResponse(_events(call), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


def _id(call: ApiCall) -> str:
    return str(call.request.path_params["consent_id"])


def _check(call: ApiCall, prompt: Prompt) -> None:
    if "agent_id" in call.request.path_params and call.agent != (prompt.agent_sub or _NO_AGENT):
        raise NoSuchPrompt
    answering.check_access(call.operator, prompt)


def _prompt(call: ApiCall) -> Prompt:
    try:
        prompt = call.services.broker.find(_id(call))
    except AlreadyAnswered as answered:
        _check(call, answered.prompt)
        raise
    _check(call, prompt)
    return prompt


def _detail(call: ApiCall) -> dict[str, Any]:
    as_text, prompt = call.query(_FormatQuery).format == "text", _prompt(call)
    arguments = display.arguments_of(call.services.broker, prompt)
    if arguments is None:
        raise NoSuchPrompt
    return (
        display.prompt_fields(prompt, call.operator)
        | display.detail_fields(prompt, arguments, call.services.location)
        | {"arguments": display.shortest_first(arguments) if as_text else arguments}
    )


def show_pending(call: ApiCall) -> Response:
    return reply(_detail(call))


def show(call: ApiCall) -> Response:
    """Also says how a prompt has ended."""
    try:
        detail = _detail(call)
    except (NoSuchPrompt, AlreadyAnswered):
        detail = {}
    status = call.services.broker.status(_id(call))
    if status is None and not detail:
        raise NoSuchPrompt
    if status is None:
        return reply(detail | {"state": "pending"})
    _check(call, status.prompt)
    return reply(display.status_fields(status) | (detail if status.state == "pending" else {}))


def answer(call: ApiCall) -> Response:
    choice, prompt = answering.parse_choice(call.body(_AnswerBody).decision), _prompt(call)
    row = answering.answer_prompt(call.services.broker, call.services.location, prompt, choice, call.operator)
    status = answering.await_outcome(call.services.broker, prompt.consent_id)
    taken = {"consent_id": prompt.consent_id, "decision": choice, "by": call.operator.name, "acl_row": row}
    return reply((display.status_fields(status) if status else {}) | taken)


def end(call: ApiCall) -> Response:
    was = answering.end_answer(call.services.broker, _id(call), call.operator)
    return reply({"consent_id": was.prompt.consent_id, "was": was.state})


def allowances(call: ApiCall) -> Response:
    broker, operator = call.services.broker, call.operator
    given = (it for it in broker.allowances() if operator.may_answer(it.operator, it.agent_sub))
    standing = (it for it in broker.lasting() if it.state in ("approved", "denied"))
    answered = [display.status_fields(it) for it in standing if answering.may_see(operator, it.prompt)]
    return reply({"allowances": list(map(display.allowance_fields, given)), "answered": answered})


def end_allowance(call: ApiCall) -> Response:
    if not answering.end_allowance(call.services.broker, _id(call), call.operator):
        raise HTTPException(404, "no such allowance is in force; see GET /allowances")
    return reply({"consent_id": _id(call)})


ROUTES = [
    route("GET", "/consent", pending, "operator"),
    route("GET", "/consent/stream", stream, "operator"),
    route("GET", "/consent/{consent_id}", show, "operator"),
    route("POST", "/consent/{consent_id}", answer, "operator"),
    route("DELETE", "/consent/{consent_id}", end, "operator"),
    route("GET", AGENT + "/mcp/consent/{consent_id}", show_pending, "operator"),
    route("POST", AGENT + "/mcp/consent/{consent_id}", answer, "operator"),
    route("GET", "/allowances", allowances, "operator"),
    route("DELETE", "/allowances/{consent_id}", end_allowance, "operator"),
]
