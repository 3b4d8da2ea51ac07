"""Has gpg check each new statement once, away from calls, and writes the verdicts in the key book."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from msgspec.structs import replace

from daemon_runtime.home import Home
from daemon_runtime.identity.key_files import key_paths
from daemon_runtime.identity.key_states import first_sight
from daemon_runtime.identity.statements import UNTRUSTED, BadStatement, Signed
from daemon_runtime.identity.trust_database import LOCK, CheckedStatement, TrustDatabase
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import KEY, REVOCATION, Entity

_BATCH = 32
_INCOMPLETE = "?"


def check_new_statements(home: Home, table: EntityTable) -> None:
    with closing(TrustDatabase(home)) as book, home.locked(LOCK):
        with table.database.snapshot():
            stamp, last = table.digest_of(KEY, REVOCATION) or "none", book.stamp()
            if stamp == last:
                return
            entities = [*table.of_type(REVOCATION), *table.of_type(KEY)]
        book.set_stamp("")
        unchecked, complete = _collect(book, entities), True
        # Not when only gpg is tried again: the worker absorbs after each touch, and would never rest.
        if last != stamp + _INCOMPLETE:
            table.touch()
        for verdicts in _check(book, unchecked):
            complete = complete and all(it.verdict != "unchecked" for it in verdicts)
            if changed := [it for it in verdicts if it != unchecked[it.digest]]:
                book.note(changed)
                table.touch()
        book.set_stamp(stamp if complete else stamp + _INCOMPLETE)


def _collect(book: TrustDatabase, entities: Sequence[Entity]) -> dict[str, CheckedStatement]:
    """Writes down what is new, forgets the junk that has left the store, and returns all that lacks a verdict."""
    stored = {}
    for entity in entities:
        with suppress(BadStatement):
            seen = first_sight(Signed.from_fields(entity.entity_type, entity.snapshot))
            stored[seen.digest] = seen
    known = {seen.digest: seen for seen in book.statements()}
    new = [seen for digest, seen in stored.items() if digest not in known]
    # A revocation that may yet prove good is kept: removing it quickly must not undo it.
    gone = [
        digest
        for digest, seen in known.items()
        if digest not in stored
        and (seen.verdict == "refused" or (seen.verdict, seen.entity_type) == ("unchecked", KEY))
    ]
    book.note(new, gone)
    for digest in gone:
        del known[digest]
    return {seen.digest: seen for seen in (*known.values(), *new) if seen.verdict == "unchecked"}


def _check(book: TrustDatabase, unchecked: dict[str, CheckedStatement]) -> Iterator[Sequence[CheckedStatement]]:
    """Verdicts, in batches. A new host with thousands to check takes its own agents' first."""
    if not unchecked:
        return
    from daemon_runtime.identity.openpgp import GpgUnavailable, open_keyring

    roots = book.roots()
    if not roots:
        yield [replace(seen, verdict="refused", detail=UNTRUSTED) for seen in unchecked.values()]
        return

    def judge(seen: CheckedStatement) -> CheckedStatement:
        try:
            return replace(seen, verdict="signed", detail=keyring.signer_of(seen.text, seen.signature))
        except BadStatement as refusal:
            return replace(seen, verdict="refused", detail=str(refusal))
        except GpgUnavailable as error:
            return replace(seen, detail=str(error))

    waiting = sorted(unchecked.values(), key=lambda seen: not key_paths(book.home, seen.subject))
    try:
        with open_keyring(roots.values()) as keyring, ThreadPoolExecutor(os.cpu_count()) as pool:
            while waiting:
                yield list(pool.map(judge, waiting[:_BATCH]))
                del waiting[:_BATCH]
    except GpgUnavailable as error:
        yield [replace(seen, detail=str(error)) for seen in waiting]
    except OSError as error:
        # Without the file's name, which is a new one each time.
        detail = f"gpg's temporary files cannot be written ({error.strerror}); make room for them"
        yield [replace(seen, detail=detail) for seen in waiting]
