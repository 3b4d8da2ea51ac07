"""How a browser signs in and out. A session is a bearer token too: with no cookie, no other site can ride on it."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mcp_gateway.api.routing import ApiCall, bearer, reply, route, unauthorized
from mcp_gateway.services import Services


def sign_in(request: Request) -> Response:
    services: Services = request.app.state.services
    session = services.operators.sign_in(bearer(request))
    if session is None:
        raise unauthorized("this link or token is used up, expired or wrong; get a link from `grantgate operator link`")
    return reply({"token": session}, 201)


def who(call: ApiCall) -> Response:
    return reply({"name": call.operator.name, "admin_of": call.operator.admin_of})


def sign_out(call: ApiCall) -> Response:
    call.services.operators.end(bearer(call.request), "session")
    return Response(status_code=204)


ROUTES = [
    Route("/session", sign_in, methods=["POST"]),
    route("GET", "/session", who, "operator"),
    route("DELETE", "/session", sign_out, "operator"),
]
