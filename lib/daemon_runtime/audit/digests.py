"""The digests in a record. Those of what may hold a secret are keyed, so that a reader cannot test guesses."""

import os
from contextlib import suppress
from hashlib import blake2b, sha256

import msgspec

from daemon_runtime.base import exact_json
from daemon_runtime.home import SETUP_LOCK, Home, write_atomically
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import POLICY_FIELDS, Role
from daemon_runtime.policy.subject import SubjectPolicy

KEY_FILE = "digest.key"
KEYED = "keyed:"
_KEY_BYTES = 32
_GRANT_FIELDS = ("match_sub", "match_iss", "match_thumbprint", "status", "enforcement", "expires_at", "roles")

Bytes = bytes | bytearray | memoryview | msgspec.Raw


class DigestKey:
    """A home's secret. It never leaves the home but in a backup."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = blake2b(key=secret, digest_size=32)
        self._prefix = f"{KEYED}{sha256(secret).hexdigest()[:8]}:"

    @classmethod
    def read(cls, home: Home) -> "DigestKey | None":
        with suppress(FileNotFoundError):
            if len(secret := (home.path / KEY_FILE).read_bytes()) == _KEY_BYTES:
                return cls(secret)
        return None

    @classmethod
    def read_or_make(cls, home: Home) -> "DigestKey":
        if key := cls.read(home):
            return key
        with home.locked(SETUP_LOCK):
            if key := cls.read(home):
                return key
            write_atomically(home.path / KEY_FILE, secret := os.urandom(_KEY_BYTES))
            return cls(secret)

    def digest(self, call_id: str, data: Bytes) -> str:
        """The call's id is part of it. Otherwise a reader who can also make calls could send each guess as one."""
        keyed = self._keyed.copy()
        keyed.update(call_id.encode() + sha256(data).digest())
        return self._prefix + keyed.hexdigest()

    def made(self, digest: str) -> bool:
        return digest.startswith(self._prefix)


def policy_digest(policy: SubjectPolicy) -> str:
    """Of all that is stored and bears on one caller's calls. Ids, labels and a store's own layout are left out."""
    grants = [[_terms(it), *(getattr(it, name) for name in _GRANT_FIELDS)] for it in policy.grants]
    return exact_json.digest(
        {
            "grants": sorted(map(exact_json.digest, grants)),
            "roles": {name: _terms(role) for name, role in policy.roles.items()},
            "acl": sorted([row.operator, row.agent, row.tool, row.effect] for row in policy.acl),
            "pins": policy.pins,
            "was_enforced": policy.was_enforced,
            "default_ended": policy.default_ended,
        }
    )


def _terms(holder: AgentGrant | Role) -> dict[str, object]:
    stated = {name: holder.fields.get(name) for name in (*POLICY_FIELDS, "temporary")}
    # Some stores keep our capabilities apart from their own.
    ours = [it.entry for it in holder.permissions.capabilities if it.kind]
    return stated | {"capabilities": ours, "is_unreadable": bool(holder.problem)}
