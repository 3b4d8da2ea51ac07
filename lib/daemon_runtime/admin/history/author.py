"""Who is making a change."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import operator_name

_authenticated: ContextVar[str | None] = ContextVar("authenticated", default=None)


class Author(Struct, frozen=True):
    operator: str | None = None
    """Proved by a token."""
    system_user: str | None = None
    system_host: str | None = None
    claimed_name: str | None = None

    def __str__(self) -> str:
        if self.operator:
            return self.operator
        who = f"{self.system_user}@{self.system_host}" if self.system_user else "unknown"
        return f"{who} (claims {self.claimed_name})" if self.claimed_name else who


@contextmanager
def acting_as(operator: str) -> Iterator[None]:
    """For a server that has authenticated this operator: what is changed inside is theirs."""
    token = _authenticated.set(operator)
    try:
        yield
    finally:
        _authenticated.reset(token)


def system_author(environ: Mapping[str, str]) -> Author:
    claimed = operator_name(environ) if environ.get(environment.OPERATOR, "").strip() else None
    return Author(None, operator_name({}), os.uname().nodename, claimed)


def current_author(home: Home, environ: Mapping[str, str]) -> Author:
    if operator := _authenticated.get():
        return replace(system_author({}), operator=operator)
    token = environ.get(environment.OPERATOR_TOKEN, "").strip()
    return replace(system_author(environ), operator=_holder_of(token, home) if token else None)


def _holder_of(token: str, home: Home) -> str:
    from daemon_runtime.admin.operators import Operators  # which itself records its changes

    with closing(Operators(home)) as operators:
        if (operator := operators.authenticate(token)) is None:
            raise InputError(
                f"{environment.OPERATOR_TOKEN} is no operator's token here; unset it, or see `grantgate operator add`"
            )
    return operator.name
