"""Lists, streams, shows and answers prompts."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any, Literal

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from daemon_runtime.admin.operators import Operator
from daemon_runtime.admin.prompts.answering import answer_prompt, parse_choice
from daemon_runtime.admin.prompts.display import arguments_of, prompt_fields, shortest_first
from daemon_runtime.base import exact_json
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.broker import AlreadyAnswered, NoSuchPrompt, Prompt
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, bearer, reply, route
from mcp_gateway.feed import Feed

# In a path, for a caller that has no subject.
_NO_AGENT = "-"


class _AnswerBody(RequestModel, frozen=True):
    decision: str


class _FormatQuery(RequestModel, frozen=True):
    format: Literal["json", "text"] = "json"


def _visible(operator: Operator, prompts: Iterable[Prompt]) -> list[Prompt]:
    return [prompt for prompt in prompts if operator.may_answer(prompt.operator, prompt.agent_sub)]


def _listing(prompts: Iterable[Prompt]) -> dict[str, Any]:
    return {"now": format_time(time.time()), "prompts": [prompt_fields(prompt) for prompt in prompts]}


def pending(call: ApiCall) -> Response:
    return reply(_listing(_visible(call.operator, call.services.broker.pending())))


async def _events(call: ApiCall) -> AsyncIterator[bytes]:
    feed: Feed = call.request.app.state.feed
    sent = None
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
            yield b"event: prompts\ndata: %b\n\n" % exact_json.encode(_listing(visible) | {"error": error})


def stream(call: ApiCall) -> Response:
    return StreamingResponse(_events(call), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


def _check(call: ApiCall, operator: str, agent: str) -> None:
    if call.agent != (agent or _NO_AGENT):
        raise NoSuchPrompt
    if not call.operator.may_answer(operator, agent):
        raise HTTPException(403, "this prompt is another operator's; ask that operator, or an admin of the agent")


def _prompt(call: ApiCall) -> Prompt:
    try:
        prompt = call.services.broker.find(call.request.path_params["consent_id"])
    except AlreadyAnswered as answered:
        _check(call, answered.operator, answered.agent_sub)
        raise
    _check(call, prompt.operator, prompt.agent_sub)
    return prompt


def show(call: ApiCall) -> Response:
    as_text, prompt = call.query(_FormatQuery).format == "text", _prompt(call)
    arguments = arguments_of(call.services.broker, prompt)
    if arguments is None:
        raise NoSuchPrompt
    return reply(prompt_fields(prompt) | {"arguments": shortest_first(arguments) if as_text else arguments})


def answer(call: ApiCall) -> Response:
    choice, prompt = parse_choice(call.body(_AnswerBody).decision), _prompt(call)
    row = answer_prompt(call.services.broker, call.services.location, prompt, choice, call.operator.name)
    return reply({"consent_id": prompt.consent_id, "decision": choice, "by": call.operator.name, "acl_row": row})


ROUTES = [
    route("GET", "/consent", pending, "operator"),
    route("GET", "/consent/stream", stream, "operator"),
    route("GET", AGENT + "/mcp/consent/{consent_id}", show, "operator"),
    route("POST", AGENT + "/mcp/consent/{consent_id}", answer, "operator"),
]
