"""The marks that gateways share through a remote store, since a run's requests may reach any of them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from daemon_runtime.base import environment
from daemon_runtime.database import Database
from daemon_runtime.policy.limits import LONGEST_WINDOW
from daemon_runtime.store.backends import open_shared
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.schemas import name_digest

_TOPICS_AT_ONCE = 500


class RunNotes(Protocol):
    """Named texts under a topic, which are only ever added."""

    def add(self, topic: str, notes: Mapping[str, str]) -> None: ...
    def read(self, topics: Sequence[str]) -> dict[str, str]: ...
    def close(self) -> None: ...


class _SqlRunNotes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, topic: str, notes: Mapping[str, str]) -> None:
        now, query = time.time(), self._database.query
        for name, note in notes.items():
            query("INSERT INTO run_notes VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", (topic, name, note, now))
        query("DELETE FROM run_notes WHERE noted_at < ?", (now - LONGEST_WINDOW,))

    def read(self, topics: Sequence[str]) -> dict[str, str]:
        sql = f"SELECT name, note FROM run_notes WHERE topic IN ({', '.join('?' * len(topics))})"
        return dict(self._database.query(sql, topics))

    def close(self) -> None:
        self._database.close()


class SharedMarks:
    """Each method raises StoreError where the store cannot be reached."""

    def __init__(self, notes: RunNotes) -> None:
        self._notes = notes
        self._added: set[tuple[str, str]] = set()

    @classmethod
    def open(cls, location: StoreLocation) -> "SharedMarks | None":
        """None where there is no other gateway to tell."""
        if database := open_shared(location):
            return cls(_SqlRunNotes(database))
        if not location.is_neotoma or environment.is_on(location.environ, environment.SINGLE_HOME):
            return None
        from daemon_runtime.store.neotoma.run_notes import NeotomaRunNotes

        return cls(NeotomaRunNotes(location))

    def add(self, run: str, marks: Mapping[str, str]) -> None:
        if new := {name: by for name, by in marks.items() if (run, name) not in self._added}:
            # A call's label is the agent's text, and PostgreSQL holds no NUL.
            self._notes.add(run, {name: by.replace("\0", "?") for name, by in new.items()})
            self._added.update((run, name) for name in new)

    def of_run(self, run: str) -> dict[str, str]:
        return self._notes.read([run])

    def join(self, run: str, conversation: str) -> None:
        self.add(_runs_of(conversation), {run: "joined"})

    def of_conversation(self, conversation: str) -> dict[str, str]:
        runs = list(self._notes.read([_runs_of(conversation)]))
        marks: dict[str, str] = {}
        for start in range(0, len(runs), _TOPICS_AT_ONCE):
            marks |= self._notes.read(runs[start : start + _TOPICS_AT_ONCE])
        return marks

    def close(self) -> None:
        self._notes.close()


def _runs_of(conversation: str) -> str:
    return name_digest("runs of", conversation)


class LazyMarks(Mapping[str, str]):
    """Read only if the decision looks at them, so that other calls do not wait for the store."""

    def __init__(self, read: Callable[[], dict[str, str]]) -> None:
        self._read = read

    @cached_property
    def _marks(self) -> dict[str, str]:
        return self._read()

    def __getitem__(self, name: str) -> str:
        return self._marks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._marks)

    def __len__(self) -> int:
        return len(self._marks)
