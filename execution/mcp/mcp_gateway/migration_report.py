"""The fleet's migration status. Replaying a week of calls can take seconds of CPU, so another process does it."""

import asyncio
import os
import sys
import time
from contextlib import closing
from subprocess import PIPE, Popen

import msgspec

from daemon_runtime.admin.migration.status import fleet_status
from daemon_runtime.base.errors import GrantgateError, StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.location import StoreLocation

_WINDOW_SECONDS = 7 * 86400
_KEPT_SECONDS = 60


class MigrationReport:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._lock = asyncio.Lock()
        self._process: Popen[bytes] | None = None
        self._closed = False
        self._version: object = None
        self._kept_until = 0.0
        self._report = b""

    async def read(self, policy_version: object) -> bytes:
        """A JSON list of `AgentStatus`. One replay runs at a time, and serves all who ask for a while."""
        async with self._lock:
            if policy_version != self._version or time.monotonic() > self._kept_until:
                self._report = await self._replay()
                self._version, self._kept_until = policy_version, time.monotonic() + _KEPT_SECONDS
            return self._report

    async def _replay(self) -> bytes:
        # uvloop's subprocesses make their pipes inheritable for a moment, in which an MCP server could take them along.
        self._process = process = Popen(
            [sys.executable, "-P", "-m", __name__], env=self._location.environ, stdout=PIPE, stderr=PIPE
        )
        if self._closed:
            self.close()
        report, errors = await asyncio.to_thread(process.communicate)
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise StoreError(f"the migration status cannot be read: {cause or 'it was stopped; try again'}")
        return report

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.terminate()


def main() -> None:
    os.nice(10)
    try:
        with closing(open_store()) as store:
            statuses = fleet_status(store, format_time(time.time() - _WINDOW_SECONDS))
    except GrantgateError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(statuses))


if __name__ == "__main__":
    main()
