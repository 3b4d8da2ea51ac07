"""Runs a process on the standard streams that an asker has lent, for as long as that asker stays."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from daemon_runtime.dispatch.control_socket import ControlRequest


def attach(request: ControlRequest, start: Callable[..., AbstractContextManager[Any]], log: Path) -> int:
    """Returns the exit status. Standard error goes to `log` and is not lent: a server may print its secrets there."""
    stdin, stdout = request.descriptors
    with (
        open(log, "ab") as stderr,
        start(stdin=stdin, stdout=stdout, stderr=stderr) as process,
        request.on_leaving(process.terminate),
    ):
        return exit_status(process.wait())


def exit_status(returncode: int) -> int:
    """As a shell tells it: 128 + N after signal N."""
    return returncode if returncode >= 0 else 128 - returncode
