"""Run tokens: JWTs, signed with an agent's key, that speak for one run of that agent."""

import time
from contextlib import closing, suppress
from math import ceil
from typing import Literal

import msgspec
from msgspec import Struct

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home
from daemon_runtime.identity.jwk import Bytes32, PublicKey, decode_base64url
from daemon_runtime.identity.key_files import key_paths, load_key
from daemon_runtime.identity.key_states import preferred, read_survey
from daemon_runtime.identity.trust_database import TrustDatabase
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import locate

_LONGEST_TOKEN = 8192


class _Header(Struct, frozen=True, forbid_unknown_fields=True):
    """The type keeps out what the same key signs for others, such as its requests to Neotoma."""

    alg: Literal["ES256"]
    typ: Literal["grantgate-run+jwt"]
    kid: Bytes32


class RunClaims(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sub: str
    run_id: str
    exp: float
    iat: float | None = None
    grant_id: str | None = None
    operator: str | None = None


class RunToken(Struct, frozen=True):
    """Nothing in it is to be believed before `is_signed_by`."""

    thumbprint: str
    claims: RunClaims
    message: bytes
    signature: bytes

    def __repr__(self) -> str:
        return f"RunToken({self.claims!r})"

    @classmethod
    def parse(cls, token: str) -> "RunToken | None":
        if len(token) > _LONGEST_TOKEN:
            return None
        try:
            header, claims, signature = map(decode_base64url, token.split("."))
            return cls(
                msgspec.json.decode(header, type=_Header).kid,
                msgspec.json.decode(claims, type=RunClaims),
                token.rpartition(".")[0].encode(),
                signature,
            )
        except (ValueError, RecursionError):
            return None

    def is_signed_by(self, key: PublicKey, book: TrustDatabase) -> bool:
        proof = b"token %b %b %b" % (key.thumbprint.encode(), self.message, self.signature.hex().encode())
        return book.holds(proof, lambda: key.signed(self.message, self.signature), self.claims.exp)


def issue_run_token(
    home: Home, subject: str, *, grant_id: str | None, run_id: str, lifetime: float, operator: str | None = None
) -> str | None:
    """A token that lasts `lifetime` seconds, or None if the home has no key file for the subject. Needs no store."""
    paths = key_paths(home, subject)
    if not paths:
        return None
    from joserfc import jwt
    from joserfc.jwk import ECKey

    thumbprint = _choose(home, subject, grant_id, list(paths))
    key = load_key(home, paths[thumbprint])
    now = time.time()
    claims = RunClaims(
        sub=subject, run_id=run_id, exp=ceil(now + lifetime), iat=int(now), grant_id=grant_id, operator=operator
    )
    header = _Header("ES256", "grantgate-run+jwt", thumbprint)
    token = jwt.encode(
        msgspec.to_builtins(header), msgspec.to_builtins(claims), ECKey.import_key(msgspec.to_builtins(key))
    )
    # Checked once here, so that none of the run's proxies has to.
    with closing(TrustDatabase(home)) as book:
        if parsed := RunToken.parse(token):
            parsed.is_signed_by(key.public, book)
    return token


def _choose(home: Home, subject: str, grant_id: str | None, thumbprints: list[str]) -> str:
    """The key that a gate would take, where this home can tell; else the newest file."""
    if len(thumbprints) > 1:
        with (
            suppress(GrantgateError),
            closing(TrustDatabase(home)) as book,
            closing(EntityTable(locate({}, home))) as table,
        ):
            keys = [key for key in read_survey(book, table, time.time(), subject).keys if key.thumbprint in thumbprints]
            if keys and (key := preferred(keys, table, grant_id)).state != "revoked":
                return key.thumbprint
    return thumbprints[0]
