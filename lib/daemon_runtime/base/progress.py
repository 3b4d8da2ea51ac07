"""Long work says here how far it is. Nobody listens unless a command shows that on a terminal."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

# Told what is being done, and what share of it is done, if that is known.
ProgressListener = Callable[[str, float | None], object]

_Item = TypeVar("_Item")
_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(listener: ProgressListener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(doing: str, share: float | None = None) -> None:
    if listener := _listener.get():
        listener(doing, share)


def tracked(items: Collection[_Item], doing: str) -> Iterator[_Item]:
    for done, item in enumerate(items):
        report_progress(doing, done / len(items))
        yield item
