"""The operators whose signatures this host accepts. They are pinned in the home, never in the store."""

import codecs
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from daemon_runtime.admin.history.author import current_author
from daemon_runtime.admin.history.changes import TRUSTED_KEY, Revision
from daemon_runtime.admin.operators import Operators
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.identity.trust_database import LOCK, Signer, TrustDatabase
from daemon_runtime.identity.verification import check_statements
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation

_MOST_BYTES = 1 << 20


def trusted(location: StoreLocation) -> list[Signer]:
    """The primary keys."""
    if not TrustDatabase.exists(location.home):
        return []
    with closing(TrustDatabase(location.home)) as database:
        return [signer for signer in database.signers().values() if signer.fingerprint == signer.root]


def trust(location: StoreLocation, path: str | Path) -> None:
    """Pins the public keys in a file, or updates pinned ones with its new dates, subkeys and revocations."""
    from daemon_runtime.identity.openpgp import open_keyring

    try:
        with open(0 if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); give a file from `gpg --armor --export`") from error
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is larger than 1 MiB; export one key, with `--export-options export-clean`")
    with _changing(location, "key trust") as database, open_keyring(database.roots().values()) as keyring:
        keyring.add(data.removeprefix(codecs.BOM_UTF8), str(path))
        signers = list(keyring.signers())
        database.pin({root: keyring.export(root) for root in dict.fromkeys(it.root for it in signers)}, signers)


def distrust(location: StoreLocation, fingerprint: str) -> None:
    """The keys that it vouched for stop working. Its revocations that this host has accepted stand."""
    with _changing(location, "key distrust") as database:
        roots = database.roots()
        if roots.pop("".join(fingerprint.split()).upper(), None) is None:
            raise InputError(f"`{fingerprint}` is not trusted here; take a fingerprint from `grantgate key operators`")
        database.pin(roots, [])


@contextmanager
def _changing(location: StoreLocation, action: str) -> Iterator[TrustDatabase]:
    home = location.home
    author = current_author(home, location.environ)
    with closing(EntityTable(location)) as table:
        with closing(TrustDatabase(home)) as database, home.locked(LOCK):
            before = _pinned(database)
            yield database
            after = _pinned(database)
            revisions = [Revision(TRUSTED_KEY, before.get(root), after.get(root)) for root in before | after]
            with closing(Operators(home)) as operators:
                operators.record([it for it in revisions if it.before != it.after], action, "", author)
        check_statements(home, table)


def _pinned(database: TrustDatabase) -> dict[str, dict[str, str]]:
    return {root: {"fingerprint": root, "digest": exact_json.digest(key)} for root, key in database.roots().items()}
