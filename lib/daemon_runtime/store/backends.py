"""Finds back ends by entry point. An entry point's name is the scheme of the URLs that it opens."""

import os
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.database import Database
from daemon_runtime.store.location import StoreLocation, locate
from daemon_runtime.store.protocol import EntityStore

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def open_store(environ: Mapping[str, str] = os.environ) -> EntityStore:
    """The store that the environment selects. Close it when done."""
    return open_location(locate(environ))


def open_location(location: StoreLocation) -> EntityStore:
    opener = _plugin("grantgate.stores", location)
    if opener is None:
        raise InputError(f"no back end opens `{location.scheme}:` stores; correct {environment.STORE}, or install one")
    store: EntityStore = opener(location)
    return store


def open_shared(location: StoreLocation) -> Database | None:
    """The database for budgets and prompts, if the store shares them between hosts."""
    opener = _plugin("grantgate.shared", location) if location.is_remote else None
    return None if opener is None else opener(location)


@cache
def _entry_point(group: str, scheme: str) -> "EntryPoint | None":
    from importlib.metadata import entry_points  # slow to import; most proxies never come here

    return next(iter(entry_points(group=group, name=scheme)), None)


def _plugin(group: str, location: StoreLocation) -> Any:
    found = _entry_point(group, location.scheme)
    if found is None:
        return None
    location.require_credentials()
    try:
        return found.load()
    except ImportError as error:
        extra = found.module.rpartition(".")[2]
        raise StoreError(
            f"this store needs the package {error.name}; install grantgate with its `{extra}` extra"
        ) from error
