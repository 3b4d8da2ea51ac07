"""What the environment says of the caller, before anything is proved."""

import os
import pwd
from collections.abc import Mapping

from msgspec import Struct

from daemon_runtime.base import environment


class Claim(Struct, frozen=True, kw_only=True):
    subject: str | None
    operator: str
    grant_id: str | None = None
    run_id: str | None = None
    token: str | None = None
    only: str | None = None
    """The JSON of `--only`."""
    by_hand: bool = False
    """A client started this proxy or hook and named no run, so it shares its marks with that client's others."""
    conflict: str = ""
    """Set where two names for one variable disagree."""
    token_only: bool = False
    """The caller is not on this host, so the key files in the home prove nothing about it."""
    assumed: bool = False
    """Nobody is calling: an operator asks what would happen, so the subject's key is taken as proved."""

    def __repr__(self) -> str:
        return f"Claim({self.subject!r})"

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], *, of_client: bool = False) -> "Claim":
        """`of_client` is for a process that an agent's client starts: a proxy, or the hook."""

        def values(*names: str) -> list[str]:
            return list(dict.fromkeys(value for name in names if (value := _text(environ.get(name, "")))))

        def first(*names: str) -> str | None:
            return next(iter(values(*names)), None)

        # A line break is kept, so that the gate denies and names it, as it does for a subject from anywhere else.
        subject = next((_text(it, " ") for name in environment.SUBJECT if (it := environ.get(name, "")).strip()), None)
        conflicts = [names for names in (environment.SUBJECT, environment.GRANT_ID) if len(values(*names)) > 1]
        return cls(
            subject=subject,
            operator=operator_name(environ),
            grant_id=first(*environment.GRANT_ID),
            run_id=first(environment.RUN_ID),
            token=first(environment.RUN_TOKEN),
            only=first(environment.ONLY),
            by_hand=of_client and not first(environment.RUN_ID, environment.RUN_TOKEN),
            conflict=f"{' and '.join(conflicts[0])} disagree; set both to one value" if conflicts else "",
        )


def _text(value: str, trimmed: str | None = None) -> str:
    return os.fsencode(value).decode(errors="replace").strip(trimmed)


def operator_name(environ: Mapping[str, str] = os.environ) -> str:
    if name := _text(environ.get(environment.OPERATOR, "")):
        return name
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid-{os.getuid()}"


def new_run_id() -> str:
    return f"run-{os.urandom(8).hex()}"
