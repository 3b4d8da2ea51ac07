"""Tells the client, in its own protocol revision, when the policy changes what its lists hold."""

from typing import Any

from daemon_runtime.policy.decider import Decider
from mcp_tool_grant_proxy import messages
from mcp_tool_grant_proxy.messages import Id, Message

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
_FAMILIES = ("tools", "prompts", "resources")


class ListChanges:
    def __init__(self, server: str) -> None:
        self._server = server
        self._outline: object = None
        self._offered: list[str] = []
        self._initialized = False
        self._asked: dict[Id, list[str]] = {}
        self._listeners: dict[Id, list[str]] = {}

    def declare_changes(self, method: str, result: Message) -> Message | None:
        """The server's opening, amended to say that its lists can change, which clients need to hear."""
        capabilities = result.get("capabilities")
        if type(capabilities) is not dict:
            return None
        offered = [family for family in _FAMILIES if type(capabilities.get(family)) is dict]
        if method == "initialize":
            self._offered = offered
        return result | {
            "capabilities": capabilities | {it: capabilities[it] | {"listChanged": True} for it in offered}
        }

    def initialized(self) -> None:
        self._initialized = True

    def listen(self, id: Id, wanted: Any) -> None:
        self._asked[id] = [family for family in _FAMILIES if messages.member(wanted, f"{family}ListChanged") is True]

    def acknowledge(self, params: Message) -> bytes | None:
        """The server's acknowledgement, amended with the notices that we send ourselves."""
        id = messages.member(params, "_meta", messages.SUBSCRIPTION_ID)
        if not messages.is_id(id) or id not in self._asked:
            return None
        families = self._listeners[id] = self._asked.pop(id)
        agreed = params.get("notifications")
        agreed = (agreed if type(agreed) is dict else {}) | {f"{family}ListChanged": True for family in families}
        return messages.notification(ACKNOWLEDGED, params | {"notifications": agreed})

    def stop_listening(self, id: Id) -> None:
        self._asked.pop(id, None)
        self._listeners.pop(id, None)

    def notices(self, decider: Decider) -> list[bytes]:
        before, self._outline = self._outline, decider.outline(self._server)
        if before is None or before == self._outline:
            return []
        targets: list[tuple[str, Message | None]] = [(it, None) for it in self._offered if self._initialized]
        for id, families in self._listeners.items():
            targets += [(it, {"_meta": {messages.SUBSCRIPTION_ID: id}}) for it in families]
        return [messages.notification(f"notifications/{family}/list_changed", params) for family, params in targets]
