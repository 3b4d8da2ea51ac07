"""The fleet's migration status. Replaying a month of calls can take seconds of CPU, so another process does it."""

import asyncio
import os
import sys
import time
from contextlib import closing, suppress
from subprocess import PIPE, Popen

import msgspec
from msgspec import Struct

from daemon_runtime.admin.migration.status import RECENT, AgentStatus, fleet_status
from daemon_runtime.base.errors import GrantgateError, StoreError
from daemon_runtime.base.timestamps import parse_moment
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.location import StoreLocation

# A page that stays open has the replay run for at most a tenth of the time.
_KEPT_SECONDS = 10
_KEPT_TIMES_ITS_COST = 10


class Count(Struct, frozen=True):
    """What one replay found."""

    policy_version: object
    started_at: float
    statuses: dict[str | None, AgentStatus]


class MigrationReport:
    def __init__(self, location: StoreLocation) -> None:
        self.error: str | None = None
        """Why the last replay failed."""
        self._location = location
        self._lock = asyncio.Lock()
        self._process: Popen[bytes] | None = None
        self._closed = False
        self._count: Count | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._kept_until = self._retry_at = 0.0

    async def read(self, policy_version: object) -> bytes:
        """A JSON list of `AgentStatus`, under that policy."""
        return msgspec.json.encode(list((await self._current(policy_version)).statuses.values()))

    def latest(self, policy_version: object) -> Count | None:
        """Never waits. It may be of an older policy, and is then being renewed."""
        if (self._renewal is None or self._renewal.done()) and time.monotonic() > self._retry_at:
            self._renewal = asyncio.create_task(self._renew(policy_version))
        return self._count

    async def _renew(self, policy_version: object) -> None:
        with suppress(StoreError):
            await self._current(policy_version)

    async def _current(self, policy_version: object) -> Count:
        """One replay runs at a time, and serves all who ask for a while."""
        async with self._lock:
            count = self._count
            if count is None or count.policy_version != policy_version or time.monotonic() > self._kept_until:
                started_at = time.time()
                statuses = await asyncio.to_thread(self._replay)
                count = self._count = Count(policy_version, started_at, statuses)
                cost = time.time() - started_at
                self._kept_until = time.monotonic() + max(_KEPT_SECONDS, _KEPT_TIMES_ITS_COST * cost)
            return count

    def _replay(self) -> dict[str | None, AgentStatus]:
        # uvloop's subprocesses make their pipes inheritable for a moment, in which an MCP server could take them along.
        self._process = process = Popen(
            [sys.executable, "-P", "-m", __name__], env=self._location.environ, stdout=PIPE, stderr=PIPE
        )
        if self._closed:
            self.close()
        report, errors = process.communicate()
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            self.error = f"the migration status cannot be read: {cause or 'it was stopped; try again'}"
            self._retry_at = time.monotonic() + _KEPT_SECONDS
            raise StoreError(self.error)
        self.error = None
        return {status.agent_sub: status for status in msgspec.json.decode(report, type=list[AgentStatus])}

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.terminate()


def main() -> None:
    os.nice(10)
    try:
        with closing(open_store()) as store:
            statuses = fleet_status(store, parse_moment(RECENT, time.time()))
    except GrantgateError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(statuses))


if __name__ == "__main__":
    main()
