"""One caller's policy, read from the home and read again the moment that it changes."""

import sqlite3
import threading
import time
from math import inf

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.folders import walk
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.settings import policy_max_age
from daemon_runtime.base.timestamps import format_duration
from daemon_runtime.gate.agents import read_policy
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.verification import identify
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation

# How often a gate looks for what SQLite cannot tell it: a replaced file, a clock that was set back.
RECHECK_SECONDS = 0.5
_CLOCK_SLACK_SECONDS = 60


class LivePolicy:
    """Never raises for a broken store: the decider that it returns then denies, and says why."""

    def __init__(self, location: StoreLocation, claim: Claim, *, creates: bool = True) -> None:
        """Without `creates`, a home that has no store yet reads as empty, and is left as it is."""
        self._creates = creates
        self.location = location
        self._claim = claim
        self._max_age = policy_max_age(location.environ)
        self._lock = threading.Lock()
        self._table: EntityTable | None = None
        self._probe: sqlite3.Cursor | None = None
        self._seen: object = None
        self._policy_key: object = None
        self._decider: Decider | None = None
        self._checked_at = self._good_until = -inf

    def current(self, now: float) -> Decider:
        with self._lock:
            if self._checked_at <= now < self._good_until and (probe := self._probe) and (decider := self._decider):
                try:
                    # Differs as soon as any other connection has committed anything.
                    if probe.execute("PRAGMA data_version").fetchone() == self._seen:
                        return decider
                except sqlite3.Error:
                    pass
            return self._recheck(now)

    def _recheck(self, now: float) -> Decider:
        try:
            decider, fresh_until = self._read(now)
        except (GrantgateError, OSError) as error:
            self._close()
            decider, fresh_until = self._denying(str(error), now), now
        self._decider, self._checked_at = decider, now
        self._good_until = min(now + RECHECK_SECONDS, fresh_until, decider.valid_until)
        return decider

    def _denying(self, reason: str, now: float) -> Decider:
        if self._decider and self._decider.policy.unavailable == reason:
            return self._decider
        claim, self._policy_key = self._claim, None
        identity = Identity(subject=claim.subject, operator=claim.operator, run_id=claim.run_id or "")
        return Decider(SubjectPolicy(identity=identity, was_enforced=True, unavailable=reason), now, resolve_path)

    def table(self) -> EntityTable:
        if self._table is None:
            self._table = EntityTable(self.location)
            if self._creates:
                self._table.create()
        return self._table

    def _read(self, now: float) -> tuple[Decider, float]:
        table = self.table()
        # Taken first: a change that lands while we read is then seen by the next call.
        self._seen = table.database.query("PRAGMA data_version")[0]
        self._probe = table.database.connection.cursor() if table.database.exists else None
        state = table.state()
        fresh_until = inf
        if self.location.is_remote:
            refreshed_at = state.get("refreshed_at")
            if refreshed_at is None or not -_CLOCK_SLACK_SECONDS < now - refreshed_at < self._max_age:
                return self._denying(self._why_stale(state.get("error"), refreshed_at), now), inf
            fresh_until = refreshed_at + self._max_age
        decider = self._decider
        set_back = now < self._checked_at - RECHECK_SECONDS
        if decider is None or self._policy_key != state["policy_version"] or now >= decider.valid_until or set_back:
            identity = identify(self._claim, self.location.home, table)
            with table.database.snapshot():
                decider = Decider(read_policy(table, identity), now, resolve_path, walk)
            self._policy_key = state["policy_version"]
        return decider, fresh_until

    def _why_stale(self, error: str | None, refreshed_at: float | None) -> str:
        url = self.location.url
        state = (
            f"this home has never read its policy from {url}"
            if refreshed_at is None
            else f"the policy from {url} is older than {format_duration(self._max_age)}"
        )
        return f"{state}: {error}" if error else f"{state}; run `grantgate sync` with the store's credentials"

    def await_refresh(self, since: float, patience: float) -> None:
        """Waits until the worker has tried to refresh the copy at or after `since`."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with self._lock:
                if (self.table().state().get("attempted_at") or 0) >= since:
                    return
            time.sleep(0.01)

    def _close(self) -> None:
        if self._table:
            self._table.close()
        self._table = self._probe = self._policy_key = None

    def close(self) -> None:
        with self._lock:
            self._close()
