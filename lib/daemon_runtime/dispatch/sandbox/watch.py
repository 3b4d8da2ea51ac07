"""Watches a running sandbox for what its mounts cannot prevent."""

import os
import re
import threading
import time
from collections.abc import Mapping

from msgspec.structs import replace

from daemon_runtime.dispatch.sandbox.repositories import WrittenFolders

_SEARCH_SECONDS = 0.5
# A large tree is searched less often, so that searching takes one part in this many of the time.
_SEARCH_SHARE = 20
_MOST_DISARMED = 20


class SandboxWatch:
    """`guards` are the mounts that close something, each with whether it hides it. Findings go into `notes`."""

    def __init__(self, guards: Mapping[str, bool], written: WrittenFolders, notes: list[str]) -> None:
        self._guards, self._written, self._notes = guards, written, notes
        self._table: int | None = None
        self._last_table, self._missing = b"", set[str]()
        self._reading, self._ended, self._disarmed = threading.Lock(), threading.Event(), 0
        self._searcher = threading.Thread(target=self._search, name="grantgate-repositories", daemon=True)

    def start(self, mount_table: int) -> None:
        """Takes over the sandbox's open /proc/self/mountinfo."""
        self._table = mount_table
        if self._written.roots:
            self._searcher.start()

    def _search(self) -> None:
        pause = _SEARCH_SECONDS
        while not self._ended.wait(pause):
            started = time.monotonic()
            self._notes += (found := self._written.disarm())
            self._disarmed += len(found)
            pause = max(_SEARCH_SECONDS, (time.monotonic() - started) * _SEARCH_SHARE)

    def _lifted(self) -> set[str]:
        """Linux drops a mount when another namespace replaces or removes the file under it."""
        with self._reading:
            if self._table is None:
                return self._missing
            with open(self._table, "rb", closefd=False) as file:
                file.seek(0)
                table = file.read()
            if table != self._last_table:
                points = {_unescaped(line.split(b" ")[4]) for line in table.split(b"\n") if line}
                self._last_table, self._missing = table, self._guards.keys() - points
            return self._missing

    def breach(self) -> str | None:
        """Why the sandbox can no longer be relied on."""
        if opened := [path for path in self._lifted() if not self._guards[path] or os.path.lexists(path)]:
            return (
                f"{min(opened)} was replaced or removed from outside the sandbox, which opened it to the agent;"
                " check that file, and start the agent again"
            )
        if self._disarmed > _MOST_DISARMED:
            return "the agent keeps giving git repositories commands to run; have it make such repositories in /tmp"
        return None

    def stop(self) -> WrittenFolders:
        """Returns where the sandbox turned out to be able to write."""
        self._ended.set()
        if self._searcher.is_alive():
            self._searcher.join()
        lifted = self._lifted()
        with self._reading:
            if self._table is not None:
                os.close(self._table)
            self._table = None
        return replace(self._written, closed=self._written.closed - lifted)


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))
