"""What a client's request asks of the gate, by its method."""

from typing import Any

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.calls import Call, Kind
from daemon_runtime.policy.decider import Decider

Message = dict[str, Any]

META_PREFIX = "io.modelcontextprotocol/"
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602

# method: (kind, the result's list, the member that names an item)
LISTS: dict[str, tuple[Kind, str, str]] = {
    "tools/list": ("tool", "tools", "name"),
    "prompts/list": ("prompt", "prompts", "name"),
    "resources/list": ("resource", "resources", "uri"),
    "resources/templates/list": ("resource", "resourceTemplates", "uriTemplate"),
}
OPENINGS = ("initialize", "server/discover")
LISTEN = "subscriptions/listen"
# The requests that are decided and recorded: (kind, the member that names the target).
CALLS: dict[str, tuple[Kind, str]] = {
    "tools/call": ("tool", "name"),
    "prompts/get": ("prompt", "name"),
    "resources/read": ("resource", "uri"),
}
# These pass even for a suspended agent, so that it can connect, be told why it is denied, and later be restored.
_ALWAYS = frozenset([*OPENINGS, *LISTS, "ping", "resources/unsubscribe", "tasks/cancel"])
# These only follow up on calls that were allowed.
_WHILE_LIVE = frozenset(["logging/setLevel", "tasks/get", "tasks/result", "tasks/list", "tasks/update"])


def member(holder: Any, *path: str) -> Any:
    """The value at `path` in nested objects, or None."""
    for key in path:
        holder = holder.get(key) if type(holder) is dict else None
    return holder


def protocol_meta(params: Any) -> Message:
    """What a request of our own must repeat of the client's: a server may refuse any other protocol revision."""
    if member(params, "_meta", META_PREFIX + "protocolVersion") is None:
        return {}
    return {"_meta": {key: value for key, value in params["_meta"].items() if key.startswith(META_PREFIX)}}


def read_call(server: str, method: str, params: Any) -> tuple[Call, str]:
    """The call, as far as it can be made out, and what is wrong with its form."""
    kind, name_key = CALLS[method]
    if type(params) is not dict:
        return Call(server, "", {}, None, kind), "send `params` as an object"
    name, arguments = params.get(name_key), params.get("arguments")
    if type(name) is not str:
        return Call(server, "", {}, None, kind), f"send `{name_key}` as a string"
    call = Call(server, name, {}, None, kind, subagents=None)
    if type(meta := params.get("_meta")) is dict:
        use_id, call.traceparent = meta.get("claudecode/toolUseId"), meta.get("traceparent")
        call.use_id = use_id if type(use_id) is str else None
    if type(arguments) is not dict:
        return call, "" if arguments is None else "send `arguments` as an object"
    call.arguments = arguments
    return call, ""


def checked_params(params: Message, call: Call) -> Message:
    """What the server gets: the arguments as they were decided on, with any defaults that the decision filled in."""
    is_same = not call.arguments or call.arguments is params.get("arguments")
    return params if is_same else params | {"arguments": call.arguments}


def refusal(decider: Decider, server: str, method: str, params: Any) -> str | None:
    """Why a request that is not a call may not reach the server."""
    if method in _ALWAYS:
        return None
    targets = _targets(method, params)
    if decider.blocked and targets != []:
        return decider.blocked.reason
    if method in _WHILE_LIVE:
        return None
    if targets is None:
        if decider.opens(server):
            return None
        return f"the method {shorten(method, 100)} is not granted; only `tool:{server}:*` without terms opens it"
    for kind, name in targets:
        # In every mode, since a deny binds a permissive agent too.
        if type(name) is not str or not decider.shows(kind, server, name):
            return f"this {kind} is not granted, or is denied; an operator can review the `{kind}:{server}:` entries"
    return None


def _targets(method: str, params: Any) -> list[tuple[Kind, Any]] | None:
    """The resources and prompts that a request touches. None for a method that we do not know."""
    if method == "resources/subscribe":
        return [("resource", member(params, "uri"))]
    if method == "completion/complete":
        if member(params, "ref", "type") == "ref/prompt":
            return [("prompt", member(params, "ref", "name"))]
        return [("resource", member(params, "ref", "uri"))]
    if method == LISTEN:
        uris = member(params, "notifications", "resourceSubscriptions") or []
        return [("resource", uri) for uri in (uris if type(uris) is list else [None])]
    return None
