"""Shows on a terminal how far a long command is."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import TYPE_CHECKING

from daemon_runtime.base.progress import reporting_to
from daemon_runtime.base.terminal import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.4
_REDRAW_SECONDS = 0.1


class _Bar:
    """It is drawn by whoever reports, and not by a thread, since `audit verify` forks."""

    def __init__(self) -> None:
        self.due = inf
        self._shown: Progress | None = None

    def draw(self, doing: str, share: float | None) -> None:
        if time.monotonic() < self.due:
            return
        if self._shown is None:
            from rich.console import Console  # slow to import
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            self._shown = Progress(
                TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(),
                console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False,
            )  # fmt: skip
            self._shown.start()
        for task in self._shown.task_ids:
            self._shown.remove_task(task)
        self._shown.add_task(printable(doing), total=None if share is None else 100, completed=int(100 * (share or 0)))
        self.due = time.monotonic() + _REDRAW_SECONDS

    def clear(self) -> None:
        if self._shown:
            self._shown.stop()
            self._shown, self.due = None, time.monotonic() + _QUIET_SECONDS


_bar = _Bar()
clear_progress = _bar.clear


@contextmanager
def showing_progress() -> Iterator[None]:
    """Also a decorator. A command that ends soon draws nothing."""
    _bar.due = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else inf
    try:
        with reporting_to(_bar.draw):
            yield
    finally:
        clear_progress()
