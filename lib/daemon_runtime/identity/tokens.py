"""Run tokens: JWTs, signed with an agent's key, that speak for one run of that agent."""

import time
from contextlib import closing, suppress
from math import ceil
from typing import Literal

import msgspec
from msgspec import Struct

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home
from daemon_runtime.identity.jwk import Bytes32, decode_base64url
from daemon_runtime.identity.key_files import key_paths, load_key
from daemon_runtime.identity.key_states import preferred, read_key_states
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import locate

_LONGEST_TOKEN = 16384


class _Header(Struct, frozen=True, forbid_unknown_fields=True):
    """The type keeps out what the same key signs for others, such as its requests to Neotoma.

    A token with `only` has a type of its own, so that a gate which does not know the claim refuses it.
    """

    alg: Literal["ES256"]
    typ: Literal["grantgate-run+jwt", "grantgate-narrowed-run+jwt"]
    kid: Bytes32


class RunClaims(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sub: str
    run_id: str
    exp: float
    iat: float | None = None
    grant_id: str | None = None
    operator: str | None = None
    only: str | None = None


class RunToken(Struct, frozen=True):
    """Nothing in it is to be believed until `PublicKey.signed` accepts its text."""

    thumbprint: str
    claims: RunClaims
    text: str

    def __repr__(self) -> str:
        return f"RunToken({self.claims!r})"

    @property
    def message(self) -> bytes:
        """The part that is signed."""
        return self.text.rpartition(".")[0].encode()

    @classmethod
    def parse(cls, token: str) -> "RunToken | None":
        if len(token) > _LONGEST_TOKEN:
            return None
        try:
            header, claims, _ = map(decode_base64url, token.split("."))
            return cls(
                msgspec.json.decode(header, type=_Header).kid, msgspec.json.decode(claims, type=RunClaims), token
            )
        except (ValueError, RecursionError):
            return None


def issue_run_token(
    home: Home,
    subject: str,
    *,
    grant_id: str | None,
    run_id: str,
    lifetime: float,
    operator: str | None = None,
    only: str | None = None,
) -> str | None:
    """A token that lasts `lifetime` seconds, or None if the home has no key file for the subject. Needs no store."""
    paths = key_paths(home, subject)
    if not paths:
        return None
    from joserfc import jwt
    from joserfc.jwk import ECKey

    thumbprint = _choose(home, subject, grant_id, list(paths))
    key = load_key(paths[thumbprint])
    now = time.time()
    claims = RunClaims(
        sub=subject,
        run_id=run_id,
        exp=ceil(now + lifetime),
        iat=int(now),
        grant_id=grant_id,
        operator=operator,
        only=only,
    )
    header = _Header("ES256", "grantgate-narrowed-run+jwt" if only else "grantgate-run+jwt", thumbprint)
    signer = ECKey.import_key(msgspec.to_builtins(key))
    return jwt.encode(msgspec.to_builtins(header), msgspec.to_builtins(claims), signer)


def _choose(home: Home, subject: str, grant_id: str | None, thumbprints: list[str]) -> str:
    """The key that a gate would take, where this home can tell; else the newest file."""
    if len(thumbprints) > 1:
        with suppress(GrantgateError), closing(EntityTable(locate({}, home))) as table:
            keys = [key for key in read_key_states(home, table, subject).keys if key.thumbprint in thumbprints]
            if keys and (key := preferred(keys, table, grant_id)).state != "revoked":
                return key.thumbprint
    return thumbprints[0]
