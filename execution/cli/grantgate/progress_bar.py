"""Shows on a terminal how far a long command is, until the command prints anything."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from daemon_runtime.base.progress import reporting_to
from daemon_runtime.base.terminal import printable

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.2


class _Bar:
    def __init__(self) -> None:
        self._latest: tuple[str, float | None] = "", None
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def update(self, doing: str, share: float | None) -> None:
        self._latest = doing, share
        # Not sooner, since `audit verify` forks before its first report.
        if self._thread is None:
            self._thread = threading.Thread(target=self._draw, daemon=True)
            self._thread.start()

    def _draw(self) -> None:
        if self._ended.wait(_QUIET_SECONDS):
            return
        from rich.console import Console  # slow to import
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        with Progress(
            TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(),
            console=Console(stderr=True), auto_refresh=False, transient=True,
            redirect_stdout=False, redirect_stderr=False,
        ) as bar:  # fmt: skip
            while not self._ended.is_set():
                doing, share = self._latest
                # A task cannot go back to an unknown total, so each state is a task of its own.
                task = bar.add_task(
                    printable(doing), total=None if share is None else 100, completed=int(100 * (share or 0))
                )
                self._ended.wait(_REDRAW_SECONDS)
                bar.remove_task(task)

    def clear(self) -> None:
        if self._thread and not self._ended.is_set():
            self._ended.set()
            self._thread.join()


_bar = _Bar()
clear_progress = _bar.clear


@contextmanager
def showing_progress() -> Iterator[None]:
    """Also a decorator. A command that ends soon draws nothing."""
    with reporting_to(_bar.update if sys.stderr.isatty() else None):
        try:
            yield
        finally:
            clear_progress()
