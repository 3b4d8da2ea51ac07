"""Watches one running `claude`, and sees that nothing of it is left when it is over."""

import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import IO, Literal

from daemon_runtime.dispatch.hook import json_object
from daemon_runtime.dispatch.launch import Launch
from daemon_runtime.dispatch.transcript import StreamEvent, Transcript

Ending = Literal["finished", "timeout", "cancelled", "revoked", "ungated", "parked"]

_TICK_SECONDS = 0.05


def interruption(started: float, timeout: float | None, cancel: threading.Event) -> tuple[Ending, str] | None:
    if cancel.is_set():
        return "cancelled", "the run was cancelled"
    if timeout and time.monotonic() - started >= timeout:
        return "timeout", f"the run took more than {timeout:g} s; raise its timeout"
    return None


class Supervisor:
    """Events are read on one thread and the policy is watched on another, so a slow reader delays no revocation."""

    def __init__(
        self,
        launch: Launch,
        process: "subprocess.Popen[bytes]",
        on_event: Callable[[StreamEvent], object] | None,
        on_line: Callable[[bytes], object] | None = None,
    ) -> None:
        self._launch, self._process, self._on_event = launch, process, on_event
        self._on_line = on_line
        self.transcript = Transcript(launch)
        self._wake = threading.Event()
        self._all_ended = False
        self._error: BaseException | None = None

    def supervise(self, timeout: float | None, cancel: threading.Event) -> tuple[Ending, str | None]:
        reader = threading.Thread(target=self._read, name="grantgate-events", daemon=True)
        from daemon_runtime.dispatch.processes import end_run  # psutil is slow, so it loads while `claude` starts

        try:
            reader.start()
            threading.Thread(target=self._await_exit, daemon=True).start()
            if self._launch.run.sandbox:
                # For the first connection. It is slow too.
                import_module("daemon_runtime.dispatch.egress.handlers")
            ending = self._watch(timeout, cancel)
        finally:
            end_run(self._launch.run.id if self._launch.starts_once else None, self._process.pid)
            self._process.wait()
            self._all_ended = True
            reader.join()
        if self._error:
            raise self._error
        if ending[0] == "finished" and (late := self._fault()):
            return late
        return ending

    def _await_exit(self) -> None:
        self._process.wait()
        self._wake.set()

    def _fault(self) -> tuple[Ending, str] | None:
        if self.transcript.breach:
            return "ungated", self.transcript.breach
        reason = self._launch.run.stop_reason()
        return ("revoked", reason) if reason else None

    def _watch(self, timeout: float | None, cancel: threading.Event) -> tuple[Ending, str | None]:
        started = checked = time.monotonic()
        while not self._wake.wait(_TICK_SECONDS):
            if ending := interruption(started, timeout, cancel):
                return ending
            if (now := time.monotonic()) - checked >= self._launch.run.backend.check_seconds:
                checked = now
                if fault := self._fault():
                    return fault
        return "finished", None

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stdout:
            for line in self._lines(stdout):
                try:
                    self._take(line)
                except BaseException as error:
                    # The rest is still read, for the record.
                    self._error, self._on_event, self._on_line = self._error or error, None, None
                    self._wake.set()

    def _take(self, line: bytes) -> None:
        if (event := json_object(line)) is not None:
            self.transcript.take(event)
            if self.transcript.breach:
                self._process.kill()
            if self._on_event:
                self._on_event(event)
        if self._on_line and line:
            self._on_line(line)

    def _lines(self, stdout: IO[bytes]) -> Iterator[bytes]:
        """Does not wait for the pipe's end, which a process that got away could put off for ever."""
        poller, pieces = select.poll(), list[bytes]()
        poller.register(stdout, select.POLLIN)
        while True:
            last_look = self._all_ended
            if not poller.poll(_TICK_SECONDS * 1000):
                if last_look:
                    break
            elif chunk := os.read(stdout.fileno(), 1 << 16):
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    yield b"".join([*pieces, end])
                    pieces = []
                pieces.append(rest)
            else:
                break
        yield b"".join(pieces)
