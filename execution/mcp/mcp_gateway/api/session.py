"""How a browser signs in and out. A session is a bearer token too: with no cookie, no other site can ride on it."""

from contextlib import suppress

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from daemon_runtime.base.errors import GrantgateError
from mcp_gateway.api.routing import ApiCall, bearer, reply, route, unauthorized
from mcp_gateway.services import Services


def sign_in(request: Request) -> Response:
    services: Services = request.app.state.services
    session = services.operators.sign_in(bearer(request))
    if session is None:
        raise unauthorized("this link or token is used up, expired or wrong; get a link from `grantgate operator link`")
    return reply({"token": session}, 201)


def who(call: ApiCall) -> Response:
    response = reply({"name": call.operator.name, "admin_of": call.operator.admin_of})
    if call.operator.admin_of:
        response.background = BackgroundTask(_prepare_fleet, call.services)
    return response


def _prepare_fleet(services: Services) -> None:
    """A large fleet is parsed by the time that the admin turns to it. A failure is told on that page."""
    with suppress(GrantgateError):
        services.roster.agents()


def sign_out(call: ApiCall) -> Response:
    call.services.operators.end(bearer(call.request), "session")
    return Response(status_code=204)


ROUTES = [
    Route("/session", sign_in, methods=["POST"]),
    route("GET", "/session", who, "operator"),
    route("DELETE", "/session", sign_out, "operator"),
]
