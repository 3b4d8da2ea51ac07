"""Has gpg check each new statement once, away from calls, and writes the verdicts in the key book."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from msgspec.structs import replace

from daemon_runtime.home import Home
from daemon_runtime.identity.key_book import LOCK, KeyBook, Seen
from daemon_runtime.identity.key_files import key_paths
from daemon_runtime.identity.statements import UNTRUSTED, Refused, Signed
from daemon_runtime.identity.survey import first_sight
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import KEY, REVOCATION

_STAMP = "keys_stamp"
_BATCH = 32


def absorb_statements(home: Home, table: EntityTable) -> None:
    with closing(KeyBook(home)) as book, home.locked(LOCK):
        state = table.state()
        version = state["policy_version"]
        # The random part tells a store that was rolled back, and has reached the same version again.
        if book.stamp() == f"{state.get(_STAMP)}:{version}":
            return
        unchecked = _collect(book, table)
        # Gates may have read verdicts that a run which then died had not announced.
        touches = int(not book.stamp())
        if touches:
            table.touch()
        complete = True
        for verdicts in _check(book, unchecked):
            complete = complete and all(it.verdict != "unchecked" for it in verdicts)
            if changed := [it for it in verdicts if it != unchecked[it.digest]]:
                book.note(changed)
                table.touch()
                touches += 1
        if complete:
            table.set_state(_STAMP, mark := os.urandom(8).hex())
            book.set_stamp(f"{mark}:{version + touches}")
        else:
            book.set_stamp("incomplete")


def _collect(book: KeyBook, table: EntityTable) -> dict[str, Seen]:
    """Writes down what is new, forgets the junk that has left the store, and returns all that lacks a verdict."""
    stored = {}
    for entity in (*table.of_type(REVOCATION), *table.of_type(KEY)):
        with suppress(Refused):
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
    if new or gone:
        book.set_stamp("")
        book.note(new, gone)
    for digest in gone:
        del known[digest]
    return {seen.digest: seen for seen in (*known.values(), *new) if seen.verdict == "unchecked"}


def _check(book: KeyBook, unchecked: dict[str, Seen]) -> Iterator[Sequence[Seen]]:
    """Verdicts, in batches. A new host with thousands to check takes its own agents' first."""
    if not unchecked:
        return
    from daemon_runtime.identity.openpgp import GpgUnavailable, open_keyring

    roots = book.roots()
    if not roots:
        yield [replace(seen, verdict="refused", detail=UNTRUSTED) for seen in unchecked.values()]
        return

    def judge(seen: Seen) -> Seen:
        try:
            return replace(seen, verdict="signed", detail=keyring.signer_of(seen.text, seen.signature))
        except Refused as refusal:
            return replace(seen, verdict="refused", detail=str(refusal))
        except GpgUnavailable as error:
            return replace(seen, detail=str(error))

    waiting = sorted(unchecked.values(), key=lambda seen: not key_paths(book.home, seen.subject))
    try:
        with open_keyring(roots.values()) as keyring, ThreadPoolExecutor(os.cpu_count()) as pool:
            while waiting:
                yield list(pool.map(judge, waiting[:_BATCH]))
                del waiting[:_BATCH]
    except (GpgUnavailable, OSError) as error:
        yield [replace(seen, detail=str(error)) for seen in waiting]
