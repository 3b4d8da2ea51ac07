"""What `doctor` says of keys. A home that uses none gets no line, and needs no GnuPG."""

import time
from collections import Counter
from collections.abc import Iterator

from daemon_runtime.admin.keys.registry import local_keys
from daemon_runtime.admin.keys.trust import trusted
from daemon_runtime.base.findings import Finding
from daemon_runtime.base.timestamps import format_duration
from daemon_runtime.identity.key_files import FOLDER, SUFFIX
from daemon_runtime.identity.key_states import KeyStates
from daemon_runtime.identity.openpgp import GpgUnavailable, find_gpg
from daemon_runtime.store.location import StoreLocation

_CHECK = "keys"
_NOTICE_SECONDS = 30 * 86400


def examine_keys(location: StoreLocation) -> Iterator[Finding]:
    found, operators = local_keys(location), trusted(location)
    yield from _files(location, found)
    if not (found.keys or found.faults or operators):
        return
    try:
        find_gpg()
    except GpgUnavailable as error:
        yield Finding(_CHECK, "fail", str(error))
    counts = Counter(key.state for key in found.keys)
    summary = f"{counts['active']} active, {counts['revoked']} revoked, {len(operators)} trusted operator keys"
    yield Finding(_CHECK, "ok", summary)
    for fault in found.faults:
        yield Finding(_CHECK, "fail", f"{fault.entity.entity_type} of {fault.subject or 'nobody'}: {fault.advice}")
    yield from _subjects(found)
    if found.lost:
        detail = f"the store lost {len(found.lost)} revocations, so new hosts miss them; run `grantgate key publish`"
        yield Finding(_CHECK, "fail", detail)
    now = time.time()
    for signer in {key.signer for key in found.keys if key.signer and key.state == "active"}:
        if (left := signer.expires_at - now) < _NOTICE_SECONDS:
            detail = (
                f"{signer.fingerprint} expires in {format_duration(left)}, and the agent keys that it signed stop then"
            )
            yield Finding(_CHECK, "warn", f"{detail}; extend it, and run `grantgate key trust` again")


def _subjects(found: KeyStates) -> Iterator[Finding]:
    """Those that are left without a working key."""
    settled = {key.subject for key in found.keys if key.state == "active"}
    for key in sorted(found.keys, key=lambda key: key.state == "revoked"):
        if key.subject not in settled:
            settled.add(key.subject)
            detail = f"{key.subject} is denied, as its key {key.thumbprint} is not accepted: {key.problem}"
            yield Finding(_CHECK, "warn" if key.state == "revoked" else "fail", detail)


def _files(location: StoreLocation, found: KeyStates) -> Iterator[Finding]:
    known = {key.thumbprint for key in found.keys}
    for path in sorted((location.home.path / FOLDER).glob(f"*/*{SUFFIX}")):
        if path.stat().st_mode & 0o077:
            yield Finding(_CHECK, "fail", f"other users may read {path}; run `chmod 600` on it")
        if path.name.removesuffix(SUFFIX) not in known:
            remedy = "run `grantgate key import` on it with --sign-with, or remove it"
            yield Finding(_CHECK, "warn", f"the store does not bind the key in {path}; {remedy}")
