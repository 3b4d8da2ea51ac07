"""Turns plain functions into routes. No route is made here without a check of who calls it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from daemon_runtime.admin.acl import NoSuchRow
from daemon_runtime.admin.history.author import acting_as
from daemon_runtime.admin.operators import Operator
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.consent.prompt import AlreadyAnswered, MayNotAnswer, NoSuchPrompt
from daemon_runtime.policy.acl import is_glob, matches
from mcp_gateway.services import Services

# A subject may hold slashes.
AGENT = "/agents/{agent_id:path}"
_MOST_BODY_BYTES = 64 * 1024
_LONGEST_AGENT = 1024
_STATUSES = {NoSuchPrompt: 404, NoSuchRow: 404, AlreadyAnswered: 409, MayNotAnswer: 403, InputError: 400}

_HandlerResult = Response | Awaitable[Response]
_Model = TypeVar("_Model", bound=Struct)


class SubjectRoute(Route):
    """An encoded slash is a part of a subject, so the agent `a/mcp/servers/x` is not taken for a server of `a`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is not Match.NONE and not self.path_regex.match(scope["raw_path"].decode("latin-1")):
            return Match.NONE, {}
        return match, found


class RequestModel(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt filter must not quietly select everything."""


class ApiCall(Struct, frozen=True):
    services: Services
    operator: Operator
    request: Request
    content: bytes

    @property
    def agent(self) -> str:
        """The path's subject or, on an admin's route, a glob of subjects."""
        return str(self.request.path_params.get("agent_id", "*")).strip()

    def own_agent(self) -> str:
        """The path's subject, taken as it is spelt even if it looks like a glob. The caller must be its admin."""
        if not self.operator.administers(self.agent):
            raise not_admin(self.operator, self.agent)
        return self.agent

    def reads(self, agent: str) -> bool:
        """Whether the path names that agent, and the caller is its admin."""
        return self.operator.administers(agent) and (self.agent == "*" or matches(agent, self.agent))

    def body(self, model: type[_Model]) -> _Model:
        try:
            return msgspec.json.decode(self.content.decode("utf-8-sig"), type=model)
        except exact_json.DECODE_ERRORS as error:
            raise _misfit("body", error, "a JSON object with", model) from error

    def query(self, model: type[_Model]) -> _Model:
        given = {name: value.strip() for name, value in self.request.query_params.items() if value.strip()}
        if "\0" in "".join(given.values()):
            raise InputError("the query holds a NUL character; remove it")
        try:
            return msgspec.convert(given, model, strict=False)
        except msgspec.ValidationError as error:
            raise _misfit("query", error, "any of", model) from error


def _misfit(part: str, error: BaseException, wanted: str, model: type[Struct]) -> InputError:
    return InputError(
        f"the {part} does not fit ({str(error)[:200]}); send {wanted} {', '.join(model.__struct_fields__)}"
    )


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(exact_json.encode(value), status, headers, "application/json")


def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply({"error": error.detail}, error.status_code, error.headers)
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    return reply({"error": str(error)}, status)


def bearer(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def not_admin(operator: Operator, agent: str) -> HTTPException:
    whose = f" of {agent}" if operator.admin_of else ""
    return HTTPException(403, f"{operator.name} is not an admin{whose}; ask one, or see `grantgate operator add`")


async def _content(request: Request, most_bytes: int) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > most_bytes:
            raise HTTPException(413, f"the body is too large; send at most {most_bytes} bytes")
    return bytes(content)


def route(
    method: str,
    path: str,
    handler: Callable[[ApiCall], _HandlerResult],
    who: Literal["operator", "admin"],
    most_bytes: int = _MOST_BODY_BYTES,
) -> Route:
    """A `handler` that is not async runs on a thread. Given a glob, it must keep an admin to its own agents."""

    def run(request: Request, content: bytes) -> _HandlerResult:
        services: Services = request.app.state.services
        operator = services.operators.authenticate(bearer(request))
        if operator is None:
            raise unauthorized("this needs an operator's token; get one from `grantgate operator add`")
        call = ApiCall(services, operator, request, content)
        if who == "admin" and not (operator.admin_of if is_glob(call.agent) else operator.administers(call.agent)):
            raise not_admin(operator, call.agent)
        if len(call.agent) > _LONGEST_AGENT or "\0" in call.agent:
            raise InputError("the path names no agent; give a subject or a glob")
        with acting_as(operator.name):
            return handler(call)

    async def endpoint(request: Request) -> Response:
        response = await run_in_threadpool(run, request, await _content(request, most_bytes))
        return response if isinstance(response, Response) else await response

    return SubjectRoute(path, endpoint, methods=[method])
