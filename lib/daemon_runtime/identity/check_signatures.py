"""Has gpg check each new statement once, away from calls, and writes the verdicts in the trust database."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from msgspec.structs import replace

from daemon_runtime.home import Home
from daemon_runtime.identity.key_files import key_paths
from daemon_runtime.identity.key_states import unchecked_statement
from daemon_runtime.identity.statements import UNTRUSTED, BadStatement, Signed
from daemon_runtime.identity.trust_database import LOCK, CheckedStatement, TrustDatabase
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import KEY, REVOCATION, Entity

_BATCH = 32
_INCOMPLETE = "?"


def check_new_statements(home: Home, table: EntityTable) -> None:
    with closing(TrustDatabase(home)) as database, home.locked(LOCK):
        with table.database.snapshot():
            stamp, last = table.digest_of(KEY, REVOCATION) or "none", database.stamp()
            if stamp == last:
                return
            entities = [*table.of_type(REVOCATION), *table.of_type(KEY)]
        database.set_stamp("")
        unchecked, complete = _collect(database, entities), True
        # Not when only gpg is tried again: the worker checks after each touch, and would never rest.
        if last != stamp + _INCOMPLETE:
            table.touch()
        for verdicts in _check(database, unchecked):
            complete = complete and all(it.verdict != "unchecked" for it in verdicts)
            if changed := [it for it in verdicts if it != unchecked[it.digest]]:
                database.save(changed)
                table.touch()
        database.set_stamp(stamp if complete else stamp + _INCOMPLETE)


def _collect(database: TrustDatabase, entities: Sequence[Entity]) -> dict[str, CheckedStatement]:
    """Writes down what is new, forgets the junk that has left the store, and returns all that lacks a verdict."""
    stored = {}
    for entity in entities:
        with suppress(BadStatement):
            statement = unchecked_statement(Signed.from_fields(entity.entity_type, entity.snapshot))
            stored[statement.digest] = statement
    known = {it.digest: it for it in database.statements()}
    new = [it for digest, it in stored.items() if digest not in known]
    # A revocation that may yet prove good is kept: removing it quickly must not undo it.
    gone = [
        digest
        for digest, statement in known.items()
        if digest not in stored
        and (statement.verdict == "refused" or (statement.verdict, statement.entity_type) == ("unchecked", KEY))
    ]
    database.save(new, gone)
    for digest in gone:
        del known[digest]
    return {it.digest: it for it in (*known.values(), *new) if it.verdict == "unchecked"}


def _check(database: TrustDatabase, unchecked: dict[str, CheckedStatement]) -> Iterator[Sequence[CheckedStatement]]:
    """Verdicts, in batches. A new host with thousands to check takes its own agents' first."""
    if not unchecked:
        return
    from daemon_runtime.identity.openpgp import GpgUnavailable, open_keyring

    roots = database.roots()
    if not roots:
        yield [replace(it, verdict="refused", detail=UNTRUSTED) for it in unchecked.values()]
        return

    def judge(statement: CheckedStatement) -> CheckedStatement:
        try:
            return replace(statement, verdict="signed", detail=keyring.signer_of(statement.text, statement.signature))
        except BadStatement as refusal:
            return replace(statement, verdict="refused", detail=str(refusal))
        except GpgUnavailable as error:
            return replace(statement, detail=str(error))

    waiting = sorted(unchecked.values(), key=lambda it: not key_paths(database.home, it.subject))
    try:
        with open_keyring(roots.values()) as keyring, ThreadPoolExecutor(os.cpu_count()) as pool:
            while waiting:
                yield list(pool.map(judge, waiting[:_BATCH]))
                del waiting[:_BATCH]
    except GpgUnavailable as error:
        yield [replace(it, detail=str(error)) for it in waiting]
    except OSError as error:
        # Without the file's name, which is a new one each time.
        detail = f"gpg's temporary files cannot be written ({error.strerror}); make room for them"
        yield [replace(it, detail=detail) for it in waiting]
