"""A run that waits for a person leaves no process, only a note of how to go on with it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.arguments import chooses_session
from daemon_runtime.dispatch.hook import PENDING
from daemon_runtime.home import Home, is_open_as, try_lock, write_atomically
from daemon_runtime.store.protocol import Record


class ParkedRun(Struct, frozen=True, kw_only=True):
    """It holds no secret and no call's arguments."""

    subject: str
    grant_id: str | None
    only: str | None
    session_id: str
    cwd: str
    claude: str
    claude_args: Sequence[str]
    mcp_config: str | None
    needs_config: bool
    """Its config was a dictionary, which may hold secrets and so is not kept."""
    gateway: str | None
    timeout: float | None
    no_sandbox: bool
    to_repeat: Sequence[str]
    """The tools whose calls the client could not put off, so that the model must send them again."""
    call_ids: Sequence[str]

    @property
    def prompt(self) -> str:
        """Empty where the client goes on by itself, with the call that it put off."""
        tools = ", ".join(self.to_repeat)
        return tools and f"A call of {tools} was waiting for approval. Send it again, exactly as before, and go on."

    @property
    def arguments(self) -> list[str]:
        # The conversation is ours to choose on a resume.
        kept = (word for word in self.claude_args if not chooses_session(word))
        return [*kept, f"--resume={self.session_id}"]


def waiting_calls(records: Iterable[Record]) -> list[Record]:
    """The last record of each prompt whose answer the run has not had."""
    last = {record["consent_id"]: record for record in records if record.get("consent_id")}
    return sorted((it for it in last.values() if it.get("decision") == PENDING), key=lambda it: it["observed_at"])


def _path(home: Home, run_id: str) -> Path:
    if not re.fullmatch(r"[\w-][\w.-]{0,99}", run_id, re.ASCII):
        raise InputError("this is not a run's id; give the one that `dispatch` printed when it parked the run")
    return home.path / "parked" / f"{run_id}.json"


def park(home: Home, run_id: str, parked: ParkedRun) -> None:
    home.folder("parked")
    write_atomically(_path(home, run_id), msgspec.json.encode(parked))


def forget(home: Home, run_id: str) -> None:
    _path(home, run_id).unlink(missing_ok=True)


@contextmanager
def resuming(home: Home, run_id: str) -> Iterator[ParkedRun]:
    """Only one process at a time goes on with a run."""
    path = _path(home, run_id)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        remedy = "it may have been resumed already, which `grantgate audit` shows"
        raise InputError(f"no run {run_id} is parked in {home.path}; {remedy}") from None
    with open(descriptor, "rb") as file:
        if not try_lock(descriptor) or not is_open_as(path, descriptor):
            raise InputError(f"{run_id} is being resumed already; wait for that to end")
        try:
            parked = msgspec.json.decode(file.read(), type=ParkedRun)
        except msgspec.DecodeError:
            raise InputError(f"{path} is damaged; delete it, and dispatch the agent again") from None
        yield parked
