"""Makes agents' keys, or takes existing ones, and binds them to their subjects."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from daemon_runtime.admin.history.writing import changing, commit_policy
from daemon_runtime.admin.keys.registry import list_keys, sign_statements
from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.identity.key_files import PrivateKey, key_paths, save_key
from daemon_runtime.identity.key_states import Key
from daemon_runtime.identity.statements import Binding
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.subject import checked_subject
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation, followed
from daemon_runtime.store.protocol import GRANT, KEY, Change, EntityStore
from daemon_runtime.store.schemas import register_schemas


def new_key(subject: str) -> PrivateKey:
    return _private_key(subject, ECKey.generate_key("P-256"), None)


def _private_key(subject: str, key: ECKey, kid: object) -> PrivateKey:
    fields = {**key.as_dict(private=True), "sub": checked_subject(subject), "kid": str(kid or key.thumbprint())}
    return msgspec.convert(fields, PrivateKey)


def read_key_file(path: str | Path) -> PrivateKey:
    """A JWK with a `sub`, or an object with `sub`, `algorithm` and the key as PEM. No message quotes the file."""
    values = Document.read(path).values
    fields = values[0] if len(values) == 1 and isinstance(values[0], dict) else {}
    if not fields.keys() & {"d", "private_key_pem"}:
        raise InputError(f"{path} holds no private key; give a JSON file with `d` or with `private_key_pem`")
    if not isinstance(fields.get("sub"), str):
        raise InputError(f"{path} does not say whose key it is; add the agent's subject as `sub`")
    try:
        key = _private_key(fields["sub"], _parse(fields), fields.get("kid") or fields.get("key_id"))
        stated = ECKey.import_key(fields["public_key_pem"]).thumbprint() if fields.get("public_key_pem") else None
        if stated in (None, key.public.thumbprint) and key.public.belongs_to(key.d):
            return key
    except (JoseError, ValueError, TypeError, KeyError):
        pass
    raise InputError(
        f"{path} does not hold a matching, unencrypted ES256 (P-256) key pair; make one with `grantgate key mint`"
    )


def _parse(fields: Mapping[str, Any]) -> ECKey:
    if str(fields.get("algorithm") or fields.get("alg") or "ES256").upper() != "ES256":
        raise ValueError("another algorithm")
    if "private_key_pem" in fields:
        return ECKey.import_key(str(fields["private_key_pem"]))
    # Through PEM, so that numbers which were written without their leading zeros come out whole.
    return ECKey.import_key(
        ECKey.import_key({name: fields[name] for name in ("kty", "crv", "x", "y", "d")}).as_pem(True)
    )


def install(location: StoreLocation, key: PrivateKey) -> Path:
    """Puts the file in the home, and binds nothing. Needs no store."""
    path = save_key(location.home, key)
    if followed(location.home):
        with closing(EntityTable(location)) as table:
            table.touch()
    return path


def bind(store: EntityStore, key: PrivateKey, sign_with: str, issuer: str | None = None) -> tuple[Binding, Path]:
    """Signs and stores the binding, and keeps the key in the home. The subject's other keys go on working."""
    home, thumbprint = store.location.home, key.public.thumbprint
    known = list_keys(store).keys
    for other in (it for it in known if it.thumbprint == thumbprint):
        if other.state == "revoked":
            raise InputError(f"the key {thumbprint} is revoked, and that is final; run `grantgate key mint`")
        if other.signer and other.subject != key.sub:
            raise InputError(f"the key {thumbprint} belongs to {other.subject}; run `grantgate key mint {key.sub}`")
    binding = Binding(
        agent_sub=key.sub,
        thumbprint=thumbprint,
        public_key=key.public,
        issuer=_usual_issuer(store.location, key.sub, known) if issuer is None else issuer.strip() or None,
        created_at=format_time(time.time()),
    )
    [signed] = sign_statements(home, [binding], sign_with)
    register_schemas(store, KEY)
    was_here = thumbprint in key_paths(home, key.sub)
    path = save_key(home, key)
    with changing(store):
        try:
            commit_policy(store, [Change(KEY, signed.fields())], "key mint")
        except GrantgateError:
            # A file without a binding would deny its subject.
            if not was_here:
                path.unlink()
            raise
    return binding, path


def _usual_issuer(location: StoreLocation, subject: str, known: list[Key]) -> str | None:
    """That of the subject's grants, so that they go on counting; else that of its newest key."""
    with closing(EntityTable(location)) as table:
        grants = map(AgentGrant.from_entity, table.held_by(GRANT, subject))
    issuers = sorted({grant.match_iss for grant in grants if grant.match_iss and grant.status != "revoked"})
    if len(issuers) > 1:
        raise InputError(f"the grants of {subject} name several issuers ({', '.join(issuers)}); choose with --issuer")
    earlier = (key.binding.issuer for key in known if key.subject == subject and key.signer and key.binding)
    return issuers[0] if issuers else next(earlier, None)
