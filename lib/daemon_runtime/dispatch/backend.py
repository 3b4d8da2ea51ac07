"""Who decides and records for one run: a gate in the dispatcher's own process, or a gateway (see gateway.py)."""

import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress

from msgspec.structs import replace

from daemon_runtime.audit.trail import read_journals
from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.settings import consent_timeout
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.admission import LaunchPolicy, admit, signed
from daemon_runtime.dispatch.sandbox.bubblewrap import trusted_path
from daemon_runtime.dispatch.variables import without_identity
from daemon_runtime.gate.gate import Gate, Outcome
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.decider import Decider
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.protocol import Record, RecordQuery

# A slow store does not hold up a result. The home's worker ships what is left.
_DRAIN_SECONDS = 10


class LocalBackend:
    check_seconds = 0.05
    """How often to ask `stop_reason`."""

    def __init__(
        self, wanted: Claim, servers: Iterable[str], lifetime: float, workspace: Workspace, environ: Mapping[str, str]
    ) -> None:
        home, subject = Home.from_environment(environ), wanted.subject or ""
        # Without the run's marks: the home's worker inherits this, and outlives the run.
        self.environ = without_identity(environ) | {environment.HOME: str(home.path)}
        self._since, self._workspace = format_time(time.time()), workspace
        self.consent_seconds = consent_timeout(environ)
        self.policy = self.latest = admit(subject, wanted.grant_id, servers, environ, workspace, wanted.only)
        """As it was when the run was admitted, and when `stop_reason` last looked."""
        if self.policy.enforced and (view := self.policy.view) and view.write:
            # The worker and the proxies run programs, such as gpg, outside the sandbox.
            searched = (name for name in ("PATH", "PYTHONPATH") if name in environ)
            self.environ |= {name: trusted_path(environ, view.write, name) for name in searched}
        self.claim = signed(home, replace(wanted, grant_id=self.policy.grant_id), lifetime)
        self._seen: Decider | None = None
        self._opened = ExitStack()

    def open(self, *, unconfined: bool) -> None:
        """`unconfined` is for an enforced run that has no sandbox."""
        if unconfined:
            self.environ[environment.SANDBOX] = "off"
        # It also keeps the home's worker running for as long as the run lasts.
        self._gate = self._opened.enter_context(Gate(environ=self.environ, claim=self.claim))
        if self._gate.location.is_remote:
            # This host may go away with the run. The embedded store would go with it, so that can wait for the worker.
            self._opened.callback(self._drain)
        self.answer = hook.HookGate(self._gate).answer

    def ended(self, use_id: str, outcome: Outcome, result: object) -> None:
        self.answer(hook.ended(use_id, outcome, result))

    def stop_reason(self) -> str | None:
        decider = self._gate.decider()
        if decider.blocked:
            return hook.final_reason(decider)
        if not decider.live:
            return f"the grants of {self.claim.subject} were deleted; write a new one"
        if decider is not self._seen:
            self._seen, self.latest = decider, LaunchPolicy.of(decider, (), self._workspace)
        return None

    def calls(self) -> list[Record]:
        query = RecordQuery(agent=self.claim.subject, since=self._since)
        records = read_journals(self._gate.location.home, query, new_only=True)
        return [record for record in records if record.get("run_id") == self.claim.run_id]

    def _ship(self) -> None:
        from daemon_runtime.audit.shipper import ship

        with suppress(GrantgateError, OSError), closing(open_location(self._gate.location)) as store:
            ship(store)

    def _drain(self) -> None:
        shipping = threading.Thread(target=self._ship, name="grantgate-drain", daemon=True)
        shipping.start()
        shipping.join(_DRAIN_SECONDS)

    def close(self) -> None:
        self._opened.close()
