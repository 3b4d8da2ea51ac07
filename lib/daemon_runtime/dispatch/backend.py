"""Who decides and records for one run: a gate in the dispatcher's own process, or a gateway (see gateway.py)."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.trail import read_journals
from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.settings import consent_timeout
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.admission import LaunchPolicy, admit, identity_variables
from daemon_runtime.dispatch.variables import without_identity
from daemon_runtime.gate.gate import Gate, Outcome, Ticket
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim, new_run_id, operator_name
from daemon_runtime.identity.tokens import issue_run_token
from daemon_runtime.mcp.config import PROXY_MODULE, HttpServer, Server
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.protocol import Record, RecordQuery

# -E and -P: no module in the agent's working folder, or on a PYTHONPATH of its making, is imported in place of ours.
PROXY_COMMAND = (sys.executable, "-E", "-P", "-m", PROXY_MODULE)
# A slow store does not hold up a result. The home's worker ships what is left.
_DRAIN_SECONDS = 10


class LocalBackend:
    check_seconds = 0.05
    """How often to ask `stop_reason`."""

    def __init__(
        self,
        subject: str,
        grant_id: str | None,
        servers: Mapping[str, Server],
        lifetime: float,
        environ: Mapping[str, str],
    ) -> None:
        home, run_id, operator = Home.from_environment(environ), new_run_id(), operator_name(environ)
        # Without the run's marks: the home's worker inherits this, and outlives the run.
        self._environ = without_identity(environ) | {environment.HOME: str(home.path)}
        self._since = format_time(time.time())
        self.consent_seconds = consent_timeout(environ)
        self.policy = admit(subject, grant_id, servers, environ)
        grant_id = self.policy.grant_id
        token = issue_run_token(home, subject, grant_id=grant_id, run_id=run_id, lifetime=lifetime, operator=operator)
        self.claim = Claim(subject=subject, operator=operator, grant_id=grant_id, run_id=run_id, token=token)
        self._literals = identity_variables(self.claim) | {environment.HOME: str(home.path)}
        self._servers = {name: _checked(servers[name], self._environ | self._literals) for name in self.policy.servers}
        self._tickets: dict[str, Server] = {}
        self._running: dict[str, Ticket] = {}
        # It also keeps the home's worker running for as long as the run lasts.
        self._gate = Gate(environ=self._environ, claim=self.claim)

    def server_entry(self, name: str, control_socket: str) -> tuple[str, dict[str, Any]]:
        server, ticket = self._servers[name], os.urandom(16).hex()
        self._tickets[ticket] = server
        python, *flags = PROXY_COMMAND
        return server.alias or name, {
            "command": python,
            "args": [*flags, f"--server-name={name}", f"--control-socket={control_socket}"],
            "env": self._literals | {environment.TICKET: ticket},
            **{key: server.client_options[key] for key in ("timeout", "alwaysLoad") if key in server.client_options},
        }

    def hand_over(self, ticket: str) -> Mapping[str, Any] | None:
        """All that the proxy with this ticket needs."""
        if (server := self._tickets.get(ticket)) is None:
            return None
        shared = {"environ": self._environ, "identity": self._literals, "token": self.claim.token or ""}
        if isinstance(server, HttpServer):
            return shared | {"url": server.url, "headers": server.headers}
        return shared | {"command": [server.command, *server.args], "env": server.env}

    def answer(self, event: hook.HookEvent, has_left: Callable[[], bool]) -> Mapping[str, Any] | None:
        if (ticket := hook.settle(self._gate, event, has_left)) is None:
            return None
        if ticket.allowed:
            self._running[str(event.get("tool_use_id"))] = ticket
        return hook.verdict(self._gate, ticket)

    def ended(self, use_id: str, outcome: Outcome) -> None:
        if ticket := self._running.pop(use_id, None):
            self._gate.finish(ticket, outcome)

    def policy_now(self) -> LaunchPolicy:
        return LaunchPolicy.of(self._gate.decider(), ())

    def stop_reason(self) -> str | None:
        decider = self._gate.decider()
        if decider.blocked:
            return hook.final_reason(decider)
        return None if decider.live else f"the grants of {self.claim.subject} were deleted; write a new one"

    def calls(self) -> list[Record]:
        query = RecordQuery(agent=self.claim.subject, since=self._since)
        records = read_journals(self._gate.location.home, query, new_only=True)
        return [record for record in records if record.get("run_id") == self.claim.run_id]

    def _ship(self) -> None:
        with suppress(GrantgateError, OSError), closing(open_location(self._gate.location)) as store:
            ship(store)

    def close(self) -> None:
        shipping = threading.Thread(target=self._ship, name="grantgate-drain", daemon=True)
        shipping.start()
        shipping.join(_DRAIN_SECONDS)
        self._gate.close()


def _checked(server: Server, environ: Mapping[str, str]) -> Server:
    server = server.expanded(environ)
    if isinstance(server, HttpServer) and not server.url.lower().startswith(("http://", "https://")):
        remedy = "set the variables that it names, or correct it"
        raise InputError(f"the `url` of server `{server.name}` does not start with http:// or https://; {remedy}")
    return server
