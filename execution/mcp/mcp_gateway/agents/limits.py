"""How much of the gateway an agent may take, and how it is told no."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.settings import seconds_setting
from mcp_tool_grant_proxy import messages

SESSIONS = "GRANTGATE_GATEWAY_SESSIONS"
AGENT_SESSIONS = "GRANTGATE_GATEWAY_AGENT_SESSIONS"
RUN_SESSIONS = "GRANTGATE_GATEWAY_RUN_SESSIONS"
IDLE = "GRANTGATE_GATEWAY_IDLE"
DRAIN = "GRANTGATE_GATEWAY_DRAIN"
STALL = "GRANTGATE_GATEWAY_STALL"

MOST_AGENT_RUNS = 256
MOST_AGENT_REQUESTS = 1024
MOST_AGENT_BYTES = 256 << 20
MOST_REQUEST_BYTES = 1 << 30
MOST_BATCH = 1000

_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": 'Bearer realm="grantgate"'}, 405: {"allow": "POST"}, 429: _RETRY, 503: _RETRY}


class Refusal(Exception):
    """An HTTP request that is not served. The text ends in the remedy; `code` is for those who speak JSON-RPC."""

    def __init__(self, status: int, text: str, code: int = messages.INVALID_REQUEST) -> None:
        super().__init__(text)
        self.status, self.code = status, code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})


def _count(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or not 0 < len(text.lstrip("0")) < 7:
        raise InputError(f"{name} cannot be {text!r}; set it to a whole number from 1 to 999999, such as {default}")
    return int(text)


class Limits(Struct, frozen=True):
    sessions: int
    agent_sessions: int
    run_sessions: int
    idle_seconds: float
    drain_seconds: float
    stall_seconds: float

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        return cls(
            sessions=_count(environ, SESSIONS, 512),
            agent_sessions=_count(environ, AGENT_SESSIONS, 128),
            run_sessions=_count(environ, RUN_SESSIONS, 32),
            idle_seconds=seconds_setting(environ, IDLE, 30 * 60),
            drain_seconds=seconds_setting(environ, DRAIN, 10),
            stall_seconds=seconds_setting(environ, STALL, 60),
        )
