"""Shows a protected server that a message came from our proxy, where `docker run -i` or `ssh` hides the proxy's pipe.

The proxy makes a key for each start of its server, and hands it over in a variable, where no client has a say. The key
never travels in a message, and a stamp fits one request, so a server that passes `_meta` on vouches for no other.
"""

import hmac
from hashlib import sha256
from typing import Any

import msgspec

from daemon_runtime.base import exact_json
from daemon_runtime.mcp.requests import CALLS, Message, member
from daemon_runtime.policy.decision import Decision

_STAMP = "grantgate/proxy"


class Stamp(msgspec.Struct, frozen=True):
    server: str
    """The name that the proxy's grants know the server by."""
    terms: str = ""
    """For a call, `terms_of` the proxy's decision."""


def terms_of(decision: Decision) -> str:
    """A server on another host may follow other grants, and leaves to the proxy only terms that are its own too."""
    terms = [decision.mode, decision.asks, decision.bill]
    return sha256(msgspec.json.encode(terms, enc_hook=repr, order="sorted")).hexdigest()


def _signature(key: str, stamp: Stamp, id: Any, method: str, params: Message) -> str:
    target = params.get(CALLS[method][1]) if method in CALLS else None
    return hmac.new(key.encode(errors="replace"), exact_json.encode([stamp, id, method, target]), "sha256").hexdigest()


def stamped(message: Message, key: str, stamp: Stamp) -> Message:
    if "method" not in message or type(params := message.get("params") or {}) is not dict:
        return message
    meta = params["_meta"] if type(params.get("_meta")) is dict else {}
    signature = _signature(key, stamp, message.get("id"), message["method"], params)
    return message | {"params": params | {"_meta": meta | {_STAMP: [msgspec.to_builtins(stamp), signature]}}}


def take_stamp(key: str, id: Any, method: str, params: Any) -> Stamp | None:
    """Removes the stamp from `params`, and returns it if it is the proxy's."""
    if member(params, "_meta", _STAMP) is None:
        return None
    try:
        stamp, signature = msgspec.convert(params["_meta"].pop(_STAMP), tuple[Stamp, str])
    except msgspec.ValidationError:
        return None
    is_right = signature.isascii() and hmac.compare_digest(signature, _signature(key, stamp, id, method, params))
    return stamp if is_right else None
