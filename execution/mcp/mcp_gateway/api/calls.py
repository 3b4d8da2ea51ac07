"""A call's story without the policy of its time, which takes long to read in a large fleet."""

from contextlib import suppress
from functools import partial

from starlette.exceptions import HTTPException
from starlette.responses import Response

from daemon_runtime.admin.story import NoSuchCall, find_call, tell_story
from daemon_runtime.audit.trail import read_trail
from mcp_gateway.api.routing import ApiCall, reply, route


def brief(call: ApiCall) -> Response:
    with call.services.store() as store, suppress(NoSuchCall):
        record = find_call(partial(read_trail, store), call.request.path_params["call_id"].replace("\0", "?"))
        if call.operator.administers(str(record.get("agent_sub", ""))):
            return reply(tell_story(None, record))
    raise HTTPException(404, str(NoSuchCall()))


ROUTES = [route("GET", "/calls/{call_id}/brief", brief, "admin")]
